"""A LoRA adapter, apart from its base model."""

from dataclasses import dataclass
from pathlib import Path

from gpt2port.adapters.lora_layers import LoraLayer
from gpt2port.adapters.peft_config import PeftConfig
from gpt2port.formats.container import Container
from gpt2port.tensors import Tensor


@dataclass(frozen=True, kw_only=True)
class Adapter:
    container: Container  # of the source
    layers: dict[str, LoraLayer]  # by module name
    saved_tensors: dict[str, Tensor]  # the source's other tensors, such as PEFT's modules_to_save
    config: PeftConfig | None  # without one, the options give the base and the scale
    has_base_weights: bool  # true for a full state dict
    is_from_hub: bool
    headers_only: bool

    @property
    def path(self) -> Path:
        return self.container.path

    @property
    def local_base_name(self) -> str:
        """The base_model_name_or_path if it may be opened as a local path, or else an empty string."""
        return self.config.base_model_name_or_path if self.config and not self.is_from_hub else ""

    @property
    def is_transformers_model(self) -> bool:
        """Whether transformers loaded the adapted model. PEFT takes base_model_name_or_path from such a model."""
        return bool(self.config and self.config.base_model_name_or_path and not self.config.has_linear_layers)

    def is_adjacent_to(self, path: Path) -> bool:
        """Return whether `path` is a file in the directory of a PEFT adapter."""
        return self.config is not None and path.parent.resolve() == self.path.parent.resolve()
