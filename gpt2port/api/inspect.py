"""inspect: describes a file from its headers alone, even if it cannot be converted."""

import pprint
from dataclasses import asdict, dataclass, field
from typing import Any, Unpack

from gpt2port.adapters.lora_layers import has_adapter
from gpt2port.adapters.split_adapter import split_adapter
from gpt2port.errors import Gpt2PortError
from gpt2port.loading.build_checkpoint import get_skip_patterns
from gpt2port.loading.detect_layout import find_custom_table, find_nearest_match
from gpt2port.loading.locate import locate_source
from gpt2port.mapping import TableMatch
from gpt2port.mapping.names import collapse_names
from gpt2port.mapping.shapes import format_shape
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import get_default_values
from gpt2port.model.schema import LM_HEAD_WEIGHT, drop_tied_lm_head, has_qkv_bias
from gpt2port.options import Source, SourceOptions, public
from gpt2port.source_loader import build_merged_checkpoint
from gpt2port.tensors.dtypes import FLOAT_DTYPES
from gpt2port.utils.display import Report, format_columns, join_lines
from gpt2port.utils.notes import Note


@dataclass(repr=False)
class Inspection(Report):
    """A field is None if the headers do not determine it."""

    source: str
    format: str
    layout: str | None = None
    dtype: str | None = None
    parameters: int | None = None  # without an LM head that may be a copy of the embedding
    release: str | None = None
    config: dict[str, Any] = field(default_factory=dict)  # under the names of OpenAI's hparams
    model_config: dict[str, Any] | None = None  # for GPTModel
    tied: bool | None = None
    tokenizer: str | None = None
    missing: list[str] = field(default_factory=list)
    unexpected: list[str] = field(default_factory=list)
    misshapen: dict[str, str] = field(default_factory=dict)
    extra_heads: list[str] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)  # what would stop a conversion
    notes: list[Note] = field(default_factory=list)
    tensors: dict[str, dict[str, Any]] | None = None

    def __str__(self) -> str:
        config = ", ".join(f"{key} {'undetermined' if v is None else v}" for key, v in self.config.items())
        head = {True: "tied", False: "its own", None: "stored; whether it is tied is undetermined"}[self.tied]
        rows = [
            ("source", self.source),
            ("format", self.format),
            ("layout", self.layout or "unknown"),
            ("dtype", self.dtype),
            ("parameters", self.parameters and f"{self.parameters:,}"),
            ("release", f"OpenAI's {self.release}" if self.release else "none, or the headers cannot tell"),
            ("config", config),
            ("head", self.model_config and head),
            ("tokenizer", self.tokenizer),
            *(("extra head", name) for name in collapse_names(self.extra_heads)),
            *(("skipped", name) for name in collapse_names(self.skipped)),
            *((getattr(note, "label", "note"), note) for note in self.notes),
        ]
        parts = [join_lines(*(f"{label:<11} {value}" for label, value in rows if value))]
        if self.model_config:
            parts.append("GPT_CONFIG = {\n " + pprint.pformat(self.model_config, 4, 1, sort_dicts=False)[1:-1] + ",\n}")
        if self.tensors:
            tensor_rows = [[name, f"{t['dtype']:<8}", format_shape(t["shape"])] for name, t in self.tensors.items()]
            parts.append(join_lines(*format_columns(tensor_rows)))
        return "\n\n".join(parts + [f"Cannot be converted: {problem}" for problem in self.problems])


@public
def inspect(source: Source, *, tensors: bool = False, **options: Unpack[SourceOptions]) -> Inspection:
    """Describe a model without reading its weights. `tensors` lists them all."""
    container = locate_source(source, options, headers_only=True)
    report = Inspection(str(container.path), container.format.name, notes=container.notes)
    if container.read_error:
        report.problems.append(str(container.read_error))
    report.dtype = ", ".join(sorted({t.dtype for t in container.tensors.values()} & FLOAT_DTYPES.keys())) or None
    if tensors:
        report.tensors = {name: {"dtype": t.dtype, "shape": list(t.shape)} for name, t in container.tensors.items()}
    try:
        checkpoint = build_merged_checkpoint(*split_adapter(source, container, options, headers_only=True), options)
    except Gpt2PortError as error:
        report.problems.append(str(error))
        if options["model_class"] or has_adapter(container) or find_custom_table(container, options["from_layout"]):
            return report
        if match := find_nearest_match(container, options["from_layout"], get_skip_patterns(options)):
            _add_nearest_layout(match, report)
    else:
        _add_checkpoint(checkpoint, report)
        if options["model_class"] is not None:
            report.layout = f"that of {options['model_class']}"
    return report


def _add_nearest_layout(match: TableMatch, report: Inspection) -> None:
    report.layout, report.skipped = match.table.name, match.skipped
    report.missing, report.unexpected, report.misshapen = match.missing, match.unexpected, match.shape_errors
    report.config = {key: match.sizes.get(key) for key in ("n_vocab", "n_ctx", "n_embd", "n_head", "n_layer")}
    report.parameters = sum(tensor.size for name, tensor in match.variables.items() if name != LM_HEAD_WEIGHT)


def _add_checkpoint(checkpoint: Checkpoint, report: Inspection) -> None:
    variables = drop_tied_lm_head(checkpoint.variables) if checkpoint.is_in_memory else checkpoint.variables
    report.layout, report.skipped = checkpoint.table.name, list(checkpoint.skipped_tensors)
    report.config = dict(checkpoint.custom_sizes)
    if config := checkpoint.model_config:
        defaults = get_default_values(config.n_vocab, config.n_embd)
        report.config = {key: value for key, value in asdict(config).items() if (key, value) not in defaults.items()}
        report.model_config = config.to_gptmodel_cfg(qkv_bias=has_qkv_bias(variables))
        # Otherwise only the values of the LM head could tell.
        if LM_HEAD_WEIGHT not in variables or config.is_classifier or checkpoint.is_in_memory:
            report.tied = LM_HEAD_WEIGHT not in variables
    report.problems += [f"{fact.name} is unknown. {fact.advice}" for fact in checkpoint.all_missing_facts]
    report.extra_heads = list(checkpoint.extra_heads)
    report.dtype, report.notes = checkpoint.dtype, checkpoint.notes
    report.release = checkpoint.release.name if checkpoint.release else None
    report.parameters = sum(t.size for name, t in variables.items() if name != LM_HEAD_WEIGHT or report.tied is False)
    if tokenizer := checkpoint.own_tokenizer:
        name = "GPT-2's" if tokenizer.identity == "gpt2" else "its own"
        problem = checkpoint.tokenizer_error
        report.tokenizer = problem.splitlines()[0] if problem else f"{name}, {tokenizer.size:,} tokens"
    else:
        report.tokenizer = "none; it may get GPT-2's" if checkpoint.may_use_gpt2_tokenizer else "none"
