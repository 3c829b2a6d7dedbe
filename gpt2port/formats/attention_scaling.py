"""transformers' TensorFlow and Flax classes ignore two keys of config.json that its PyTorch classes apply."""

from pathlib import Path

from gpt2port.errors import InvalidConfigError
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import file_exists, read_json

_DEFAULTS = {"scale_attn_weights": True, "scale_attn_by_inverse_layer_idx": False}


def validate_attention_scaling(weights_path: Path, framework: str) -> None:
    """Raise for a non-default value: the correct logits would depend on whether `framework` trained the weights."""
    path = weights_path.with_name("config.json")
    config = read_json(path) if file_exists(path) else {}
    for key, default in _DEFAULTS.items():
        if config.get(key) not in (None, default):
            raise InvalidConfigError(
                f"{path} sets {key} to {config[key]!r:.60}, which PyTorch's classes apply and {framework}'s ignore.",
                f"Remove that key to get what {framework} computes. If the model was trained in PyTorch, "
                f"then convert it with {format_option('to', 'hf')}, and add the key to the new config.json.",
            )
