"""Calibrated quantizing: runs some text through the model, and rounds the weights so that its predictions stay."""

from pathlib import Path

from gpt2port.errors import InvalidOptionError
from gpt2port.export.planner import Plan
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import Source
from gpt2port.quantization.text_file import ids_in
from gpt2port.utils.arguments import option
from gpt2port.utils.display import progress_bar

_REARRANGED = (
    "calibrating reordered, shifted and scaled the channels: compare this file with its source by its probabilities, "
    "not weight by weight"
)


class Calibration:
    """Making one reads and checks the user's text, if there is one. `run` does the work."""

    def __init__(self, model: Checkpoint, text: Source | None) -> None:
        self._model, self._text = model, text
        self._ids = [] if text is None else ids_in(Path(text).expanduser(), model.working_tokenizer)

    @classmethod
    def asked_for(cls, model: Checkpoint, plan: Plan, calibrate: Source | None) -> Calibration | None:
        if calibrate == "none":
            return None
        if plan.block_types:
            return cls(model, calibrate)
        if calibrate is not None:
            raise InvalidOptionError(
                f"{option('calibrate')} is a part of quantizing.",
                f"Add {option('dtype', 'q8_0')} or {option('dtype', 'q4')}, or leave it out.",
            )
        return None

    @property
    def dry_run_note(self) -> str:
        return f"will be calibrated on {self._text or 'text that the model samples'}"

    def run(self, plan: Plan, progress: bool) -> list[str]:
        """Replaces the plan's plainly rounded values, and gives the notes for the report."""
        import torch

        from gpt2port.quantization import texts
        from gpt2port.quantization.layers import quantize
        from gpt2port.tensors.torch_bridge import plain_cpu

        model = self._model
        windows, length = texts.window_shape(model)
        ids = texts.selection(self._ids, windows * length)
        origins = [f"{len(ids):,} tokens of {self._text}"] if ids else []
        with plain_cpu(), torch.no_grad():
            if missing := windows * length - len(ids):
                with progress_bar("Sampling text to calibrate on", missing, progress, unit="tokens") as advance:
                    ids += texts.sampled_ids(model, missing, advance)
                origins.append(f"{missing:,} tokens that the model sampled")
            with progress_bar("Calibrating", 2 * model.config.n_layer, progress, unit="steps") as advance:
                plan.replace_values(quantize(model, torch.tensor(ids).view(windows, length), plan.block_types, advance))
        return [f"calibrated on {' and '.join(origins)}", _REARRANGED]
