"""Symbolic shapes, and inferring their sizes from actual shapes."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from fractions import Fraction
from typing import NamedTuple

_DIM = re.compile(r"(?:([1-9][0-9]{0,8}) *\* *)?([a-z_][a-z_0-9]*)")


class Dim(NamedTuple):
    """The axis length `factor * size / divisor / divisor_size`. With no `size`, it is a constant."""

    factor: int
    size: str = ""
    divisor: int = 1
    divisor_size: str = ""  # as in n_embd / n_head

    @classmethod
    def parse(cls, value: object) -> Dim:
        if type(value) is int and value > 0:
            return cls(value)
        if isinstance(value, str) and (match := _DIM.fullmatch(value.strip())):
            return cls(int(match[1] or 1), match[2])
        raise ValueError(f'{value!r} is not a length such as 1, "n_embd" or "3 * n_embd"')

    def scale_by(self, numerator: int, denominator: int) -> Dim:
        fraction = Fraction(self.factor * numerator, self.divisor * denominator)
        return self._replace(factor=fraction.numerator, divisor=fraction.denominator)

    def evaluate(self, sizes: Mapping[str, int]) -> int | None:
        """Return the length, or None if a size is unknown or the division has a remainder."""
        dividend = self.factor * (sizes.get(self.size, 0) if self.size else 1)
        divisor = self.divisor * (sizes.get(self.divisor_size, 0) if self.divisor_size else 1)
        return dividend // divisor if dividend and divisor and not dividend % divisor else None

    def __str__(self) -> str:
        text = self.size or str(self.factor)
        if self.size and self.factor > 1:
            text = f"{self.factor} * {text}"
        if self.divisor > 1:
            text = f"{text} / {self.divisor}"
        return f"{text} / {self.divisor_size}" if self.divisor_size else text


def infer_sizes(shape_pairs: Iterable[tuple[Sequence[Dim], Sequence[int]]]) -> dict[str, int]:
    """Infer sizes from pairs of a symbolic and an actual shape: `["3 * n_embd"]` and `[96]` give n_embd=32.

    Each size is a majority vote, so that an error names the one tensor with a wrong shape, and not all the others.
    """
    votes: dict[str, Counter[int]] = defaultdict(Counter)
    for dims, shape in shape_pairs:
        if len(dims) != len(shape):
            continue
        length_by_dim = dict(zip(dims, shape, strict=True))
        for dim, length in zip(dims, shape, strict=True):
            if dim.divisor_size:  # that size is another axis of the same tensor
                length *= length_by_dim[Dim(1, dim.divisor_size)]
            if dim.size and length and not length * dim.divisor % dim.factor:
                votes[dim.size][length * dim.divisor // dim.factor] += 1
    return {size: counter.most_common(1)[0][0] for size, counter in votes.items()}


def evaluate_shape(dims: Sequence[Dim], sizes: Mapping[str, int]) -> tuple[int, ...]:
    """Evaluate `dims` at `sizes`. An axis that cannot be evaluated gets -1, which matches no tensor."""
    return tuple(dim.evaluate(sizes) or -1 for dim in dims)


def format_shape(dims: Iterable[object]) -> str:
    """Format a shape as in `[n_ctx, 768]`."""
    return "[" + ", ".join("?" if dim == -1 else str(dim) for dim in dims) + "]"
