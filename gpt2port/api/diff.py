"""diff: how two models differ, whatever their layouts."""

import html
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Unpack

from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import split_layer_index
from gpt2port.options import Source, SourceOptions, public
from gpt2port.source_loader import load_checkpoint_metadata_pair
from gpt2port.tensors import map_in_parallel
from gpt2port.utils.display import Report, escape_line, join_lines
from gpt2port.utils.notes import Note, RewriteNote, filter_notes, format_notes
from gpt2port.verification import comparison
from gpt2port.verification.file_checks import check_weights

# The roles of a layer's weights; each layer's label and cells; each other weight's role, cell and differing shapes.
type _Tables = tuple[list[str], list[tuple[str, list[str]]], list[tuple[str, str, str]]]

_LEGEND = "Relative change, |B - A| / |A|. A dot is no change; n/a, another shape."


@dataclass(repr=False)
class Difference(Report):
    sources: list[str]
    settings: dict[str, tuple[Any, Any]]
    changes: dict[str, float | None]  # |B - A| / |A| over the shared rows; None if there are none to compare
    shapes: dict[str, tuple[list[int] | None, list[int] | None]]  # where they differ
    notes: list[Note] = field(default_factory=list)

    @property
    def identical(self) -> bool:
        return not self.settings and not self.shapes and not any(self.changes.values())

    def __str__(self) -> str:
        lines = self._format_summary()
        if self._count_changed_weights():
            roles, layer_rows, global_rows = self._tabulate(lambda name: _format_change(self.changes[name]), "")
            titles = [["", *role.split("/")][-3:] for role in roles]  # on three lines
            rows = [("", [title[line] for title in titles]) for line in range(3)] + layer_rows
            table = [f"{label:<6}" + "".join(f"{cell:>8}" for cell in cells) for label, cells in rows]
            lines += ["", _LEGEND, "", *table, ""]
            lines += [f"{role:<6}{cell:>8}   {shapes}".rstrip() for role, cell, shapes in global_rows]
        return join_lines(*lines)

    def _format_heading(self) -> list[str]:
        summary_notes = filter_notes(self.notes, RewriteNote) if self.identical else []
        notes = [note for note in self.notes if note not in summary_notes]
        return [f"A: {self.sources[0]}", f"B: {self.sources[1]}", *format_notes(notes)]

    def _format_summary(self) -> list[str]:
        if self.identical:
            rewrite_lines = format_notes(filter_notes(self.notes, RewriteNote))
            return [f"Identical: all {len(self.changes)} weights are equal.", *rewrite_lines]
        summary = f"Different: {self._count_changed_weights()} of {len(self.changes)} weights changed."
        return [summary, *(f"  {key}: {a} and {b}" for key, (a, b) in self.settings.items())]

    def _count_changed_weights(self) -> int:
        return sum(change != 0 or name in self.shapes for name, change in self.changes.items())

    def _tabulate(self, format_cell: Callable[[str], str], empty_cell: str) -> _Tables:
        layers: dict[str, dict[str, str]] = {}
        global_rows = []
        for name in self.changes:
            layer, role = split_layer_index(name)
            if layer is None:
                shapes = "{} and {}".format(*self.shapes[name]) if name in self.shapes else ""
                global_rows.append((role, format_cell(name), shapes))
            else:
                layers.setdefault(f"h{layer}", {})[role] = format_cell(name)
        roles = list(dict.fromkeys(role for cells in layers.values() for role in cells))
        layer_rows = [(label, [cells.get(role, empty_cell) for role in roles]) for label, cells in layers.items()]
        return roles, layer_rows, global_rows

    def _repr_html_(self) -> str | None:
        """Return a heat map for notebooks, which show the text form if this is None."""
        if not self._count_changed_weights():
            return None
        max_change = max((change for change in self.changes.values() if change and math.isfinite(change)), default=1)
        roles, layer_rows, global_rows = self._tabulate(
            lambda name: _format_shaded_cell(name, self.changes[name], max_change), "<td></td>"
        )
        header = [_format_html_label(role.replace("/", "\n")) for role in ["", *roles]]
        layer_table = [header, *([_format_html_label(label), *cells] for label, cells in layer_rows)]
        global_table = [
            [_format_html_label(escape_line(role)), cell, _format_html_label(shapes)]
            for role, cell, shapes in global_rows
        ]
        text = join_lines(*self._format_heading(), *self._format_summary(), "", _LEGEND)
        return _format_html_text(text) + _format_html_table(layer_table) + _format_html_table(global_table)


def _format_html_text(text: str) -> str:
    """Escape `text`. Outside `pre`, a notebook would render text between two dollar signs as a formula."""
    return f'<pre style="margin: 0; padding: 0; background: none; white-space: pre-wrap">{html.escape(text)}</pre>'


def _format_html_table(rows: list[list[str]]) -> str:
    """Return an HTML table without a notebook's row stripes, which would change the shades."""
    body = "".join(f'<tr style="background: none">{"".join(cells)}</tr>' for cells in rows)
    return f'<table style="margin: 1em 0">{body}</table>'


def _format_html_label(text: str) -> str:
    return f'<td style="text-align: right; vertical-align: bottom; padding: 0.2em 0.5em">{_format_html_text(text)}</td>'


def _format_shaded_cell(name: str, change: float | None, max_change: float) -> str:
    """Return a cell with a translucent background, which is legible in light and dark themes."""
    opacity = 0.0
    if change:
        fraction = change / max_change if math.isfinite(change) else 1
        opacity = 0.08 + 0.62 * math.sqrt(fraction)  # the root keeps small changes distinguishable next to a large one
    style = f"text-align: right; padding: 0.2em 0.5em; background-color: rgba(235, 90, 20, {opacity:.2f})"
    title = html.escape(escape_line(name))
    return f'<td title="{title}" style="{style}">{_format_html_text(_format_change(change))}</td>'


def _format_change(change: float | None) -> str:
    if not change:
        return "n/a" if change is None else "."
    return f"{change:.2%}" if 1e-4 <= change < 10 else f"{change:.0e}"


@public
def diff(a: Source, b: Source, **options: Unpack[SourceOptions]) -> Difference:
    """Compare two models weight by weight. The report has `.identical`. `options` describe `b`."""
    checkpoints = load_checkpoint_metadata_pair(b, a, options)
    second, first = (complete_checkpoint_from_values(item, measure_hyperparameters=False) for item in checkpoints)

    # A conversion's exact rewrites are no difference. Models that differ in more are compared as they are stored.
    if rewritten := _rewrite_if_equal(first, second):
        return _build_difference(rewritten, second, equal_once_cast=not second.container.quantization)
    if rewritten := _rewrite_if_equal(second, first):
        return _build_difference(first, rewritten, equal_once_cast=not first.container.quantization)
    return _build_difference(first, second, equal_once_cast=False)


def _rewrite_if_equal(model: Checkpoint, other: Checkpoint) -> Checkpoint | None:
    """Return the rewritten `model` if it needs rewrites and then equals `other` up to a cast."""
    rewritten = comparison.apply_output_rewrites(model, other)
    return rewritten if rewritten is not model and check_weights(rewritten, other).status == "passed" else None


def _build_difference(first: Checkpoint, second: Checkpoint, equal_once_cast: bool) -> Difference:
    """Build the report. With `equal_once_cast`, only weights whose dtypes differ are read again."""

    def measure_change(pair: comparison.TensorPair) -> float | None:
        x, y = pair
        return 0.0 if equal_once_cast and x and y and x.dtype == y.dtype else comparison.compute_relative_change(pair)

    pairs = comparison.align_weights(first, second)
    shapes = {name: (x and list(x.shape), y and list(y.shape)) for name, (x, y) in pairs.items()}
    return Difference(
        sources=[first.title, second.title],
        settings=comparison.find_config_differences(first, second),
        changes=dict(zip(pairs, map_in_parallel(measure_change, pairs.values()), strict=True)),
        shapes={name: (x or None, y or None) for name, (x, y) in shapes.items() if x != y},
        notes=first.notes + second.notes + comparison.list_comparison_omissions(first, second),
    )
