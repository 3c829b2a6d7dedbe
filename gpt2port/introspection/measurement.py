"""Measures what a bound model computes: traces it on probe weights, and replays the trace."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import torch

from gpt2port.introspection import faults
from gpt2port.introspection.attention_layout import resolve_attention_layout
from gpt2port.introspection.attention_variants import WRONG_HEAD_COUNT, AttentionVariant
from gpt2port.introspection.binding import MLP, Binding
from gpt2port.introspection.config_estimation import EPSILON_ATTRIBUTES, build_steps, derive_config
from gpt2port.introspection.embedding import (
    MeasuredEmbedding,
    match_standard_embedding,
    measure_embedding,
    trace_positions,
)
from gpt2port.introspection.execution import CannotRunError, run_model
from gpt2port.introspection.faults import UNKNOWN, Step
from gpt2port.introspection.findings import Finding, collect_findings
from gpt2port.introspection.probe_weights import build_probe_weights, get_probe_ids
from gpt2port.introspection.replay import Replay
from gpt2port.introspection.stage_variants import NormVariant
from gpt2port.introspection.trace import Trace
from gpt2port.introspection.trace_matching import TOLERANCE, TracedValues, compute_relative_error
from gpt2port.introspection.user_model import UserModel
from gpt2port.model import reference, schema
from gpt2port.model.config import ACTIVATIONS, ModelConfig
from gpt2port.model.reference import LogitDiff
from gpt2port.model.schema import build_layer_path, get_role

_SMALL_SCALE = 2.0**-8  # gives the residual stream a variance near epsilon
_MAX_GELU_ERROR = 0.01  # relative to a row of logits; values from another sequence change it much more


@dataclass
class ProbeResult:
    binding: Binding
    config: ModelConfig  # as measured; after a `run_error`, with the head count that its attributes declare, if any
    steps: list[Step] = field(default_factory=list)
    embedding: MeasuredEmbedding | None = None  # None if it could not be measured
    general_findings: list[Finding] = field(default_factory=list)  # those that belong to no single stage
    fused_gelu: Finding | None = None  # if torch's fused layers run another GELU than its code specifies
    needs_optional_mask: bool = False  # it is causal only with a mask that `forward` does not require
    run_error: CannotRunError | None = None

    @property
    def layout(self) -> str:
        """The layout's name. Among layouts with the same tensor names, it is the one with the model's activation."""
        if self.binding.is_inferred:
            return "inferred"
        tables = self.binding.tables
        matching = [table for table in tables if table.fixed.get("activation") in (None, self.config.activation)]
        return (matching or tables)[0].name

    @property
    def unknown_stage_count(self) -> int:
        return sum(step.implementation == UNKNOWN for step in self.steps)

    @property
    def attention_masks(self) -> set[str]:
        """Empty if no attention was explained. Then `config.n_head` is only a guess."""
        return {step.implementation.mask for step in self.steps if isinstance(step.implementation, AttentionVariant)}

    def find_output_fault(self) -> faults.Fault | None:
        """Return the last step if the model returns hidden states or a softmax, instead of logits."""
        candidates = (faults.NO_LM_HEAD, faults.SOFTMAX_OUTPUT)
        return next((fault for fault in candidates if Step(schema.LM_HEAD, fault) in self.steps), None)

    def find_faults(self) -> list[Finding]:
        """Return the differences from a GPT-2 with the model's own config."""
        return self.general_findings + collect_findings(self.steps, self.binding, self.config)

    def find_differences(self, expected: ModelConfig) -> list[Finding]:
        """Return the differences from a GPT-2 with the config `expected`."""
        findings = self.general_findings + collect_findings(self.steps, self.binding, expected)
        if self.fused_gelu and expected.activation != "exact":
            findings.append(replace(self.fused_gelu, is_tolerated=expected.activation == "tanh"))
        if self.needs_optional_mask:
            findings.append(Finding.from_fault(faults.OPTIONAL_MASK, ""))
        return findings


def measure_model(model: UserModel, binding: Binding, guess: ModelConfig) -> ProbeResult:
    small = _ProbeRun(model, binding, guess, _SMALL_SCALE).analyze_trace()
    codes = {finding.code for finding in small.find_faults()}
    if not codes & {faults.NO_NORM.code, faults.POST_NORM.code, WRONG_HEAD_COUNT}:
        return small

    # Without a pre-norm, or beside a large constant addend, small values do not show the mask, the heads or the GELU.
    # Large values hide only epsilon.
    large = _ProbeRun(model, binding, guess, 1.0).analyze_trace()
    norms = {step.stage: step for step in small.steps if isinstance(step.implementation, NormVariant)}
    large.steps = [
        norms.get(step.stage, step) if isinstance(step.implementation, NormVariant) else step for step in large.steps
    ]
    large.config = derive_config(guess, large.steps)
    return large if large.unknown_stage_count <= small.unknown_stage_count else small


class _ProbeRun:
    """One traced forward pass on probe weights. `scale` is the magnitude of the residual stream."""

    def __init__(self, model: UserModel, binding: Binding, guess: ModelConfig, scale: float) -> None:
        self._model, self._guess = model, guess
        self._state_dict, weights = build_probe_weights(model, binding, guess, scale)
        self._ids = get_probe_ids(model, guess)
        self._trace = Trace(guess.n_embd)
        self._logits = run_model(model, self._state_dict, [self._ids], self._trace)
        self._traced = TracedValues(self._trace.values)

        if binding.is_inferred:
            binding = resolve_attention_layout(binding, weights, guess, self._trace, self._traced)
        self._binding = binding
        self._variables = binding.read_variables(weights)
        self._extra_norms = Binding(binding.extra_norms).read_variables(weights)

    def analyze_trace(self) -> ProbeResult:
        steps, embedding = self._replay_forward()
        steps, binding = self._add_structural_faults(steps), self._binding
        result = ProbeResult(binding, derive_config(self._guess, steps), steps, embedding)
        may_be_gpt2 = result.unknown_stage_count and not binding.structural_faults
        if may_be_gpt2 and (config := self._find_matching_config(result.config)):
            result.config, result.steps = config, build_steps(config)  # it computes GPT-2 through other intermediates

        # The remaining checks cover what a replay of one sequence cannot show.
        mlp_names = binding.list_parameter_names(build_layer_path(0, MLP))
        if result.unknown_stage_count and all(self._trace.use_counts[name] > 1 for name in mlp_names):
            module_name = binding.get_module_name(build_layer_path(0))
            result.general_findings.append(Finding.from_fault(faults.SHARED_LAYER_WEIGHTS, module_name))
        has_dropout = self._check_dropout(result)
        if binding.is_inferred and not result.find_faults():  # confirm the binding end to end
            expected = reference.compute_logits(self._variables, result.config, self._ids)
            if not LogitDiff.from_logits(self._logits, expected).is_within_tolerance:
                result.steps.append(Step(schema.LM_HEAD, UNKNOWN))
        if not result.unknown_stage_count and not has_dropout and result.attention_masks == {"causal"}:
            with suppress(CannotRunError):  # the model may accept only batch size 1
                self._check_batch(result)
        return result

    def _replay_forward(self) -> tuple[list[Step], MeasuredEmbedding | None]:
        variables, ids, pre_block_values = self._variables, self._ids, self._trace.pre_block_values
        embedding = match_standard_embedding(variables, self._guess, ids, pre_block_values, self._traced)
        if embedding is None:
            position_values = trace_positions(self._model, self._binding, self._state_dict, ids)
            embedding = measure_embedding(variables, ids, pre_block_values, position_values)
        uses = self._binding.find_first_uses(self._trace.uses)
        epsilons = self._model.get_numeric_attributes(*EPSILON_ATTRIBUTES)
        replay = Replay(variables, self._guess, self._traced, uses, epsilons=epsilons, extra_norms=self._extra_norms)
        if embedding is None:
            embedding_steps = (
                () if schema.POSITION_EMBEDDING in variables else (Step(schema.POSITION_EMBEDDING, UNKNOWN),)
            )
            return replay.explain_logits(ids, self._logits, None, embedding_steps), None
        steps = replay.explain_logits(ids, self._logits, pre_block_values[embedding.index], embedding.steps)
        if Step(schema.TOKEN_EMBEDDING, UNKNOWN) in steps:  # only a part of its embedding was measured
            return [step for step in steps if step not in embedding.steps], None
        return steps, embedding

    def _add_structural_faults(self, steps: list[Step]) -> list[Step]:
        """Return `steps` with the binding's faults, and without the unknown stages that those explain.

        One matrix that serves as both Q and K gives the same total size as grouped queries. So the latter count only
        if the replay confirms them, or if the matrices have unequal sizes.
        """
        structural = self._binding.structural_faults
        if not self._binding.slots[build_layer_path(0, schema.QKV, schema.WEIGHT)].rule.shares:
            unconfirmed = [Step(step.stage, faults.GROUPED_QUERIES) for step in steps if step.implementation == UNKNOWN]
            structural = [step for step in structural if step not in unconfirmed]
        inner_norms = [step for step in structural if step.implementation == faults.NORM_INSIDE_SUBLAYER]
        explained = [Step(step.stage, UNKNOWN) for step in inner_norms]
        return [*structural, *(step for step in steps if step not in explained)]

    def _find_matching_config(self, config: ModelConfig) -> ModelConfig | None:
        """Return `config` with the activation for which the reference gives the model's logits, if there is one."""
        norm_count = sum(get_role(variable).kind == schema.NORM_WEIGHT for variable in self._variables)
        if schema.POSITION_EMBEDDING not in self._variables or norm_count <= 2 * config.n_layer:
            return None
        for activation in dict.fromkeys([config.activation, *ACTIVATIONS]):
            candidate = replace(config, activation=activation)
            expected = reference.compute_logits(self._variables, candidate, self._ids)[-len(self._logits) :]
            if expected.shape == self._logits.shape and compute_relative_error(expected, self._logits) <= TOLERANCE:
                return candidate
        return None

    def _check_dropout(self, result: ProbeResult) -> bool:
        """Add a finding to `result` if dropout is active in eval mode, and return whether it is."""
        modules = [call.module for call in self._trace.dropout_calls if call.is_active]
        if not modules and self._trace.random_modules and result.unknown_stage_count:
            modules = self._trace.random_modules  # its random numbers explain the unknown stages
            result.steps = [step for step in result.steps if step.implementation != UNKNOWN]
        if modules:
            finding = Finding.from_fault(faults.EVAL_DROPOUT, modules[0], stage_count=len(set(modules)))
            result.general_findings.append(finding)
        return bool(modules)

    def _check_batch(self, result: ProbeResult) -> None:
        """Run a batch of two without a trace, which enables torch's fused layers, and add any finding to `result`."""
        batched_logits = run_model(self._model, self._state_dict, [self._ids, self._ids[::-1]])
        error = compute_relative_error(self._logits, batched_logits)
        fused_layers = [
            name
            for name, module in self._model.modules.items()
            if isinstance(module, torch.nn.TransformerEncoderLayer)
            and getattr(module.activation, "approximate", "") == "tanh"
        ]
        if error > _MAX_GELU_ERROR:
            result.general_findings.append(Finding.from_fault(faults.BATCH_LEAKAGE, ""))
        elif fused_layers and error > TOLERANCE:
            result.fused_gelu = Finding.from_fault(faults.FUSED_GELU, fused_layers[0], stage_count=len(fused_layers))
