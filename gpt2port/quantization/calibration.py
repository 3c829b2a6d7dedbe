"""The calibration step of a conversion. Importing this module does not import torch."""

from pathlib import Path

from gpt2port.errors import InvalidOptionError
from gpt2port.export.planner import Plan
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import Source
from gpt2port.quantization.text_file import read_calibration_ids
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import show_progress_bar
from gpt2port.utils.notes import Note

_EQUALIZATION_NOTE = Note(
    "channels_equalized",
    "calibration permuted, shifted and scaled the channels: compare this file with its source by its probabilities, "
    "not weight by weight",
)


class Calibration:
    """The constructor reads and validates the file at `text_path`, so that a dry run reports its errors too."""

    def __init__(self, checkpoint: Checkpoint, text_path: Source | None) -> None:
        self._checkpoint, self._text_path = checkpoint, text_path
        self._text_ids = (
            [] if text_path is None else read_calibration_ids(Path(text_path).expanduser(), checkpoint.valid_tokenizer)
        )

    @classmethod
    def from_options(cls, checkpoint: Checkpoint, plan: Plan, calibrate: Source | None) -> Calibration | None:
        """Return None if `plan` quantizes nothing, or if `calibrate` is "none"."""
        if calibrate == "none":
            return None
        if plan.block_types:
            return cls(checkpoint, calibrate)
        if calibrate is not None:
            raise InvalidOptionError(
                f"{format_option('calibrate')} requires a quantized dtype.",
                f"Add {format_option('dtype', 'q8_0')} or {format_option('dtype', 'q4')}, or omit it.",
            )
        return None

    @property
    def dry_run_note(self) -> Note:
        return Note("calibration_planned", f"will be calibrated on {self._text_path or 'text that the model samples'}")

    def quantize_plan(self, plan: Plan, progress: bool) -> list[Note]:
        """Replace the round-to-nearest values in `plan` with calibrated ones. Return the notes for the report."""
        import torch

        from gpt2port.quantization.calibration_data import get_batch_shape, sample_ids, select_ids
        from gpt2port.quantization.layerwise import quantize_model
        from gpt2port.tensors.torch_bridge import use_full_precision_cpu

        checkpoint = self._checkpoint
        batch_size, seq_len = get_batch_shape(checkpoint)
        ids = select_ids(self._text_ids, batch_size * seq_len)
        sources = [f"{len(ids):,} tokens of {self._text_path}"] if ids else []
        with use_full_precision_cpu(), torch.no_grad():
            if missing_count := batch_size * seq_len - len(ids):
                label = "Sampling text to calibrate on"
                with show_progress_bar(label, missing_count, progress, unit="tokens") as advance:
                    ids += sample_ids(checkpoint, missing_count, advance)
                sources.append(f"{missing_count:,} tokens that the model sampled")
            with show_progress_bar("Calibrating", 2 * checkpoint.config.n_layer, progress, unit="steps") as advance:
                batch = torch.tensor(ids).view(batch_size, seq_len)
                plan.replace_values(quantize_model(checkpoint, batch, plan.block_types, advance))
        return [Note("calibrated", f"calibrated on {' and '.join(sources)}"), _EQUALIZATION_NOTE]
