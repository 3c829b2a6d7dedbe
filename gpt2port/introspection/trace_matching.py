"""Looks up computed values in a trace, up to rounding."""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from gpt2port.tensors.dtypes import Array

TOLERANCE = 3e-5  # relative to a row's norm; on probe weights, rounding stays near 1e-6 even at the size of 1558M
_SAMPLE_SIZE = 256  # elements of each value, which suffice to select the nearest


def compute_relative_error(value: Array, other: Array) -> float:
    """Return the largest difference between two rows, relative to the norm of `value`'s row. NaN counts as inf."""
    with np.errstate(all="ignore"):
        error = float((np.linalg.norm(value - other, axis=-1) / np.linalg.norm(value, axis=-1)).max())
    return math.inf if math.isnan(error) else error


def find_scale_factor(base: Array, value: Array, tolerance: float = TOLERANCE) -> float | None:
    """Return the nonzero factor with `factor * base == value`, if there is one."""
    base = base.astype(np.float64)
    with np.errstate(all="ignore"):
        factor = float(np.vdot(base, value) / np.vdot(base, base))
        return factor if compute_relative_error(factor * base, value) <= tolerance else None


def round_measurement(measured: float, *candidates: float) -> float:
    """Return the candidate that equals `measured` up to rounding, or else `measured` to 6 significant digits."""
    matches = (candidate for candidate in candidates if math.isclose(measured, candidate, rel_tol=2e-5))
    return next(matches, float(f"{measured:.6g}"))


class TracedValues:
    """The values in a trace. `value in traced` tests whether the model computed `value`, within `tolerance`."""

    def __init__(self, values: Sequence[Array], tolerance: float = TOLERANCE) -> None:
        self.tolerance = tolerance
        self.values = values
        self._samples = np.nan_to_num(np.array([_sample_elements(value) for value in values], np.float64), nan=1e30)

    def find_nearest(self, value: Array) -> Array:
        if not self.values:
            return np.zeros_like(value)
        return self.values[np.abs(self._samples - _sample_elements(value)).sum(-1).argmin()]

    def __contains__(self, value: Array) -> bool:
        return compute_relative_error(value, self.find_nearest(value)) <= self.tolerance

    def find_variant[V](
        self,
        compute: Callable[[V], Array],
        variants: Iterable[V],
        list_factories: Callable[[V], Iterable[Callable[[float], V]]] | None = None,
    ) -> tuple[V, Array] | None:
        """Return the first variant whose result was traced, and the traced result, so that errors do not accumulate.

        If none matches, a constant such as epsilon may be nonstandard. It is then fitted with the factories of the
        nearest variant and of the first two.
        """
        errors: dict[V, float] = {}
        for variant in variants:
            value = compute(variant)
            nearest = self.find_nearest(value)
            errors[variant] = compute_relative_error(value, nearest)
            if errors[variant] <= self.tolerance:
                return variant, nearest
        if list_factories is None:
            return None
        likeliest = dict.fromkeys([min(errors, key=errors.__getitem__), *list(errors)[:2]])
        factories = dict.fromkeys(factory for variant in likeliest for factory in list_factories(variant))
        return self.find_variant(compute, (factory(self._fit_constant(compute, factory)) for factory in factories))

    def _fit_constant[V](self, compute: Callable[[V], Array], factory: Callable[[float], V]) -> float:
        """Return the constant in [1e-9, 100] with the least error, by a grid search and then halving steps.

        It is rounded to the fewest digits that at most double the error.
        """

        def compute_error(exponent: float) -> float:
            value = compute(factory(10**exponent))
            return compute_relative_error(value, self.find_nearest(value))

        best = min((index / 2 for index in range(-18, 5)), key=compute_error)
        min_error, step = compute_error(best), 0.25
        while step > 1e-6:
            for exponent in (best - step, best + step):
                if (error := compute_error(exponent)) < min_error:
                    min_error, best = error, exponent
            step /= 2
        rounded = (float(f"{10**best:.{digits}g}") for digits in range(1, 7))
        accurate = (constant for constant in rounded if compute_error(math.log10(constant)) <= 2 * min_error)
        return next(accurate, 10**best)


def _sample_elements(value: Array) -> Array:
    stride = value.size // _SAMPLE_SIZE | 1  # odd, so that each row contributes different columns
    return value.ravel()[::stride]
