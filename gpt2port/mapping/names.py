"""Tensor name patterns: expanding `h{layer}/w` into names, and collapsing names into `h{0-11}/w` for reports."""

import itertools
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase

_PLACEHOLDER = re.compile(r"\{([a-z]+)\}")

type Index = dict[str, int]


def list_placeholders(pattern: str) -> list[str]:
    return _PLACEHOLDER.findall(pattern)


def get_count_name(placeholder: str) -> str:
    """Return the size that `placeholder` counts up to: `n_layer` for `{layer}`."""
    return f"n_{placeholder}"


def format_pattern(pattern: str, index: Index) -> str:
    """Return `h3/w` for `h{layer}/w` and `{"layer": 3}`."""
    return _PLACEHOLDER.sub(lambda match: str(index[match[1]]), pattern)


def iter_indices(placeholder_names: list[str], sizes: Mapping[str, int]) -> Iterator[Index]:
    for numbers in itertools.product(*(range(sizes[get_count_name(name)]) for name in placeholder_names)):
        yield dict(zip(placeholder_names, numbers, strict=True))


def expand_pattern(pattern: str, sizes: Mapping[str, int]) -> Iterator[tuple[str, Index]]:
    """Yield each name that `pattern` expands to, with its index."""
    return ((format_pattern(pattern, index), index) for index in iter_indices(list_placeholders(pattern), sizes))


def compile_pattern(pattern: str) -> re.Pattern[str]:
    """Return a regex that matches the expansions of `pattern`, with a group for each placeholder."""
    return re.compile("([0-9]{1,18})".join(map(re.escape, _PLACEHOLDER.split(pattern)[::2])))


def matches_any_glob(name: str, globs: Iterable[str]) -> bool:
    return any(fnmatchcase(name, glob) for glob in globs)


def split_at_first_number(name: str) -> tuple[str, str, str]:
    """Partition `name` at its first number, which is the layer index if it has one."""
    match = re.search(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])", name)
    return (name[: match.start()], match[0], name[match.end() :]) if match else (name, "", "")


def collapse_names(names: Iterable[str]) -> list[str]:
    """Collapse `h0/w`, `h1/w` and `h3/w` into `h{0-1,3}/w`."""
    groups: dict[tuple[str, str], list[int]] = {}
    for name in names:
        prefix, number, suffix = split_at_first_number(name)
        numbers = groups.setdefault((prefix, suffix), [])
        if number:
            numbers.append(int(number))
    return [prefix + _format_ranges(sorted(set(numbers))) + suffix for (prefix, suffix), numbers in groups.items()]


def summarize_names(names: Iterable[str], max_count: int = 4) -> str:
    """Return the collapsed `names` as one line, truncated to a few items."""
    items = collapse_names(names)
    return ", ".join(items[:max_count]) + (f" and {len(items) - max_count} more" if len(items) > max_count else "")


def _format_ranges(numbers: list[int]) -> str:
    if len(numbers) < 2:
        return "".join(map(str, numbers))
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][-1] == number - 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return "{" + ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs) + "}"
