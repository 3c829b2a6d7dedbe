"""Plans where a model's variables are stored in a file, a state dict or a module.

Each target is a set of slots. A slot for which the model has no variable gets zeros, or a copy of a tied variable.
The planner reads a value only to test whether it is zero.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field

from gpt2port.errors import IncompatibleTargetError
from gpt2port.export.block_types import choose_block_types
from gpt2port.mapping import Table, shapes
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.mapping.slots import Slot, build_buffers, build_slots
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.schema import LM_HEAD_BIAS
from gpt2port.model.settings import CLASS_KEY
from gpt2port.options import FLOAT_DTYPES, QUANTIZED_DTYPES, parse_dtype
from gpt2port.tensors import Tensor, dtypes, zeros
from gpt2port.tensors.quantized import BLOCK_SIZE, RoundToNearestTensor
from gpt2port.utils.arguments import format_option
from gpt2port.utils.notes import Note


@dataclass
class Plan:
    slots: dict[str, Slot]  # the filled slots, by variable
    dtype: str
    tensors: dict[str, Tensor] = field(default_factory=dict)  # as stored, under the target's names
    variables: dict[str, Tensor] = field(default_factory=dict)  # as read back: cast, zero-filled, without tied copies
    tied_copies: list[str] = field(default_factory=list)  # the variables that are stored as copies of a tied variable
    zero_filled: list[str] = field(default_factory=list)
    is_cast: bool = False  # whether any value was rounded
    block_types: dict[str, str] = field(default_factory=dict)  # of the quantized variables
    is_calibrated: bool = False
    notes: list[Note] = field(default_factory=list)

    def replace_values(self, values: Mapping[str, Tensor]) -> None:
        """Replace every variable by its calibrated value. Quantized `values` have their stored orientation."""
        self.is_calibrated = True
        for name, slot in self.slots.items():
            value = values[name]
            tensors = {slot.names[0]: value} if name in self.block_types else slot.to_stored_tensors(value)
            self.tensors |= tensors
            self.variables[name] = slot.from_stored_tensors(tensors)

    def map_tensors_to_variables(self) -> dict[str, str]:
        """Return the variable of each tensor name. A mask has none."""
        return {name: variable for variable, slot in self.slots.items() for name in slot.names}


def find_unmapped_nonzero_variables(checkpoint: Checkpoint, slots: Mapping[str, Slot]) -> list[str]:
    """Return the variables whose loss would change the logits. An all-zero bias can be omitted."""
    return [
        name
        for name in _list_unmapped_variables(checkpoint, slots)
        if not (matches_any_glob(name, checkpoint.table.zeros) and checkpoint.variables[name].is_zero())
    ]


def plan_slots(
    checkpoint: Checkpoint,
    slots: Mapping[str, Slot],
    dtype: str | None = None,
    float32_patterns: tuple[str, ...] = (),
    will_calibrate: bool = False,
) -> Plan:
    """Fill each slot with its value in `dtype`, or in float32 if the variable matches `float32_patterns`.

    A group of optional slots is omitted if the model has none of its variables.
    """
    variables, schema = checkpoint.variables, checkpoint.table
    groups = {slot.rule.optional for name, slot in slots.items() if name in variables}
    slots = {name: slot for name, slot in slots.items() if not slot.rule.optional or slot.rule.optional in groups}
    common_dtype = dtypes.promote_dtypes(tensor.dtype for tensor in variables.values())
    plan = Plan(slots, dtype or ("float32" if checkpoint.container.quantization else checkpoint.dtype))
    patterns = {name: pattern for pattern, name, _ in schema.iter_variables(checkpoint.sizes)}
    is_quantized = dtype in QUANTIZED_DTYPES
    if is_quantized:
        matrices = [name for name in slots if name in variables and not matches_any_glob(name, float32_patterns)]
        sizes = {name: variables[name].size for name in matrices}
        plan.block_types = choose_block_types(plan.dtype, sizes, will_calibrate)

    for name, slot in slots.items():
        if name in variables:
            value = variables[name]
        elif name in schema.tied:
            value = variables[schema.tied[name]]
            plan.tied_copies.append(name)
        else:
            value = zeros(shapes.evaluate_shape(schema.variables[patterns[name]], checkpoint.sizes), common_dtype)
            plan.zero_filled.append(name)

        stored_dtype = "float32" if is_quantized or matches_any_glob(name, float32_patterns) else dtype
        stored = _cast_tensor(value, stored_dtype, f"{checkpoint.path}: {name}")
        tensors = slot.to_stored_tensors(stored)
        plan.is_cast |= dtypes.promote_dtypes([value.dtype, stored.dtype]) != stored.dtype
        if block_type := plan.block_types.get(name):
            tensors = {target: _quantize_matrix(target, tensor, block_type) for target, tensor in tensors.items()}
            stored, plan.is_cast = slot.from_stored_tensors(tensors), True
        plan.tensors |= tensors
        if name not in plan.tied_copies:
            plan.variables[name] = stored
    return plan


def plan_layout(
    checkpoint: Checkpoint,
    table: Table,
    dtype: str | None = None,
    *,
    stores_tied_copies: bool = False,
    reads_values: bool = True,
    will_calibrate: bool = False,
) -> Plan:
    """Return the plan for `table`, with its masks and notes. A GPT-2 must come from `adapt_to_layout`.

    With `stores_tied_copies`, a tied LM head is stored even if it is optional, as in a module's state dict.
    """
    slots = build_slots(table, checkpoint.sizes)
    required = list(table.tied) if stores_tied_copies else []
    if checkpoint.is_classifier:
        required.append(LM_HEAD_BIAS)  # the book's classifier always has one
    for name in slots.keys() & required:
        slots[name] = slots[name].to_required()
    if reads_values and (unmapped := find_unmapped_nonzero_variables(checkpoint, slots)):
        raise IncompatibleTargetError(
            f"The {table.name} layout cannot represent {checkpoint.path}: "
            f"it has no rule for {summarize_names(unmapped)}.",
            "Add a rule for each.",
        )

    plan = plan_slots(checkpoint, slots, dtype, tuple(table.float32), will_calibrate)
    buffer_dtype = dtypes.promote_dtypes(tensor.dtype for tensor in plan.variables.values())
    plan.tensors |= build_buffers(table, checkpoint.sizes, buffer_dtype)
    for name, tensor in checkpoint.extra_heads.items():
        plan.tensors[name] = _cast_tensor(tensor, dtype, f"{checkpoint.path}: {name}")
    if checkpoint.extra_heads:
        plan.notes.append(Note("extra_head_kept", f"kept the extra head {summarize_names(checkpoint.extra_heads)}"))
    if omitted := _list_unmapped_variables(checkpoint, slots):
        outcome = "omitted as all zeros" if reads_values else "undetermined: omitted if all zeros, refused otherwise"
        plan.notes.append(Note("zeros_omitted", f"{outcome}: {summarize_names(omitted)}"))
    if plan.zero_filled:
        plan.notes.append(Note("zero_filled", f"filled with zeros: {summarize_names(plan.zero_filled)}"))
    plan.notes += _describe_ties(checkpoint, plan)
    if dtype and dtype != checkpoint.dtype:
        plan.notes.append(Note("dtype_cast", f"cast from {checkpoint.dtype} to {dtype}"))
    elif checkpoint.container.quantization and not dtype:
        plan.notes.append(Note("dequantized", f"dequantized {checkpoint.dtype} to float32"))
    return plan


def select_table(checkpoint: Checkpoint, table: Table) -> Table:
    """Return `table`, or for a classifier its classifier table, preferring the class that the settings name."""
    if not (checkpoint.is_classifier and table.classifiers):
        return table
    model_class = checkpoint.settings.entries.get(CLASS_KEY)
    matches = (other for other in table.classifiers if other.config.constants.get(CLASS_KEY) == model_class)
    return next(matches, table.classifiers[0]) if model_class else table.classifiers[0]


def parse_float_dtype(dtype: object) -> str | None:
    """Return the name of `dtype`, which must be None or a floating-point dtype."""
    return None if dtype is None else parse_dtype(dtype, FLOAT_DTYPES)


def _list_unmapped_variables(checkpoint: Checkpoint, slots: Mapping[str, Slot]) -> list[str]:
    """A slot that the target's program ties to another cannot store a value of its own."""
    return [name for name in checkpoint.variables if name not in slots or slots[name].rule.tied]


def _describe_ties(checkpoint: Checkpoint, plan: Plan) -> list[Note]:
    if not checkpoint.has_builtin_schema:
        return [Note("tied_copy", f"copied: {summarize_names(plan.tied_copies)}")] if plan.tied_copies else []
    if plan.tied_copies:
        return [Note("tied_copy", "the LM head is tied to the embedding, and stored as a copy")]
    if checkpoint.is_tied and checkpoint.has_stored_lm_head:
        return [Note("tied_head_omitted", "the LM head is tied to the embedding, and omitted")]
    if checkpoint.is_tied or checkpoint.is_classifier:
        return []
    return [Note("head_untied", "the LM head differs from the embedding, and stays untied")]


def _cast_tensor(tensor: Tensor, dtype: str | None, label: str) -> Tensor:
    if dtype is None or dtype == tensor.dtype:
        return tensor
    advice = "Use bfloat16, which has float32's range." if dtype == "float16" else "Keep its dtype."
    return tensor.cast(dtype).require_finite(f"{label} has a value outside the range of {dtype}.", advice)


def _quantize_matrix(name: str, matrix: Tensor, block_type: str) -> Tensor:
    if matrix.shape[-1] % BLOCK_SIZE:
        raise IncompatibleTargetError(
            f"Quantization packs rows in blocks of {BLOCK_SIZE}, but {name} has rows of {matrix.shape[-1]}.",
            f"Use {format_option('dtype', 'float16')}.",
        )
    return RoundToNearestTensor(matrix, block_type)
