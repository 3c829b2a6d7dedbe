"""The options that select greedy search, sampling or beam search, and their presets.

`gpt2port generate --help` lists the presets, so this module imports neither torch nor NumPy.
"""

import dataclasses
import math
from typing import Any, Self

from gpt2port.errors import InvalidOptionError, LimitExceededError
from gpt2port.utils import limits
from gpt2port.utils.arguments import format_option, format_option_name, validate_float, validate_integer


@dataclasses.dataclass(frozen=True)
class DecodingStrategy:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float | None = None
    repetition_penalty: float = 1.0
    no_repeat_ngram_size: int = 0
    num_beams: int = 1
    num_samples: int = 1

    @property
    def penalizes_repetition(self) -> bool:
        return self.repetition_penalty != 1 or self.no_repeat_ngram_size > 0

    @classmethod
    def from_options(cls, preset: str | None = None, **options: Any) -> Self:
        """Validate `options`, which override `preset`. With neither, the search is greedy."""
        if preset is not None and preset not in PRESETS:
            raise InvalidOptionError(f"Unknown preset {preset!r}.", f"Choose from {', '.join(PRESETS)}.")
        explicit = {name: value for name, value in options.items() if value is not None}
        merged = dataclasses.replace(PRESETS[preset] if preset else cls(), **explicit)

        num_beams = _validate_count("num_beams", merged.num_beams, limits.MAX_BEAMS)
        num_samples = _validate_count("num_samples", merged.num_samples, limits.MAX_SAMPLES)
        temperature = validate_float("temperature", merged.temperature, lambda t: 0 <= t < math.inf, "of 0 or more")
        implies_sampling = "top_k" in explicit or "top_p" in explicit or (num_samples > 1 and num_beams == 1)
        if implies_sampling and not preset and "temperature" not in explicit:
            temperature = 1.0
        top_k = 0 if merged.top_k is None else validate_integer("top_k", merged.top_k, minimum=0)
        top_p = (
            1 if merged.top_p is None else validate_float("top_p", merged.top_p, lambda p: 0 <= p <= 1, "from 0 to 1")
        )
        penalty = validate_float(
            "repetition_penalty", merged.repetition_penalty, lambda r: 0.01 <= r <= 100, "from 0.01 to 100, such as 1.2"
        )
        ngram_size = validate_integer("no_repeat_ngram_size", merged.no_repeat_ngram_size, minimum=0)

        if num_beams > 1 and temperature > 0:
            sampling_options = ", ".join(map(format_option_name, ("temperature", "top_k", "top_p", "preset")))
            raise InvalidOptionError(
                "Beam search does not sample.", f"Omit {format_option_name('num_beams')}, or {sampling_options}."
            )
        if num_samples > num_beams > 1:
            raise InvalidOptionError(
                f"{num_beams} beams cannot return {num_samples} sequences.",
                f"Give {format_option('num_beams', num_samples)}.",
            )
        if num_samples > num_beams and temperature == 0:
            raise InvalidOptionError(
                f"At temperature 0, all {num_samples} samples would be identical.",
                f"Give {format_option('temperature', 0.8)}, "
                f"or {format_option('num_beams', num_samples)} for beam search.",
            )
        return cls(
            temperature, top_k or None, None if top_p == 1 else top_p, penalty, ngram_size, num_beams, num_samples
        )


def _validate_count(name: str, value: object, limit: int) -> int:
    count = validate_integer(name, value, minimum=1)
    if count > limit:
        raise LimitExceededError(
            f"{format_option_name(name)} is {count:,}; the limit is {limit:,}.", "Give fewer, such as 4."
        )
    return count


STRATEGY_OPTIONS = ("preset", *(field.name for field in dataclasses.fields(DecodingStrategy)))

PRESETS = {
    "qa": DecodingStrategy(0.2, top_k=10),
    "code": DecodingStrategy(0.4, top_k=30, top_p=0.9),
    "summary": DecodingStrategy(0.65, top_p=0.9),
    "news": DecodingStrategy(0.8, top_k=40, top_p=0.92),
    "story": DecodingStrategy(0.9, top_k=50, top_p=0.95),
    "poetry": DecodingStrategy(1.0, top_p=0.95),
    "chat": DecodingStrategy(0.85, top_k=50, top_p=0.92),
    "brainstorm": DecodingStrategy(1.3, top_k=100, top_p=0.97),
    "no-repeat": DecodingStrategy(0.9, top_k=100, top_p=0.95, no_repeat_ngram_size=3),
}
