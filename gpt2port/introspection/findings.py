"""Locates faults in the user's submodules, and formats them for reports."""

from collections.abc import Iterable
from dataclasses import dataclass

from gpt2port.introspection.attention_variants import WRONG_HEAD_COUNT
from gpt2port.introspection.binding import ATTENTION, MLP, Binding
from gpt2port.introspection.faults import POST_NORM, UNKNOWN, Fault, Step
from gpt2port.introspection.stage_variants import RMS_NORM, WRONG_EPSILON, ActivationVariant
from gpt2port.model import schema
from gpt2port.model.config import ACTIVATIONS, ModelConfig
from gpt2port.model.schema import split_layer_index

_STAGE_LABELS = {  # by a stage outside the layers, or by its path within a layer
    schema.TOKEN_EMBEDDING: "embedding",
    schema.POSITION_EMBEDDING: "embedding",
    schema.FINAL_NORM: "final norm",
    schema.LM_HEAD: "head",
    schema.ATTENTION_NORM: "first norm",
    ATTENTION: "attention",
    schema.MLP_NORM: "second norm",
    MLP: "feed-forward",
    "": "block",
}
# By code, how a cause reads in a trained model, which is compared with its own first layer.
_FEATURE_TEMPLATES = {
    UNKNOWN.code: "arithmetic that gpt2port does not know",
    POST_NORM.code: "post-norm ({})",
    RMS_NORM.code: "RMSNorm ({})",
    WRONG_EPSILON: "another epsilon than in its first norm",
    WRONG_HEAD_COUNT: "another head count than in its first layer",
    **{ActivationVariant(name).code: "{}, unlike its first layer" for name in ACTIVATIONS},
}


@dataclass
class Finding:
    """A fault and its location. The public fields and properties are the keys of doctor's JSON."""

    code: str
    cause: str
    advice: str
    module: str  # the name of the first submodule that has it; empty for the model itself
    stage: str = ""  # a label, such as "layer 0's attention"
    places: int = 1  # the number of stages that have it
    is_tolerated: bool = False  # `load_into` only warns

    @classmethod
    def from_fault(cls, fault: Fault, module: str, stage: str = "", stage_count: int = 1) -> Finding:
        return cls(fault.code, fault.cause, fault.advice, module, stage, stage_count, fault.is_tolerated)

    @property
    def is_explained(self) -> bool:
        return self.code != UNKNOWN.code

    @property
    def place(self) -> str:
        module = self.module or "the model's own forward"
        return f"{module} ({self.stage})" if self.stage else module

    @property
    def as_feature(self) -> str:
        """The finding without its advice, which does not apply to a model that was trained with this code."""
        return f"{self._locations}: {_FEATURE_TEMPLATES.get(self.code, '{}').format(self.cause)}"

    @property
    def _locations(self) -> str:
        return f"{self.place} and {self.places - 1} more like it" if self.places > 1 else self.place

    def __str__(self) -> str:
        return f"{self._locations}: {self.cause if self.is_explained else 'the cause is unknown'}. {self.advice}"


def collect_findings(steps: Iterable[Step], binding: Binding, config: ModelConfig) -> list[Finding]:
    """Return how `steps` differ from a GPT-2 with `config`: one finding for each code, in the order of the steps."""
    groups: dict[tuple[str, str, bool], tuple[Fault, list[str]]] = {}
    for stage, implementation in steps:
        layer, component = split_layer_index(stage)
        for fault in implementation.find_faults(config, layer or 0):
            # Unknown faults in two components are two findings.
            key = (fault.code, component if fault == UNKNOWN else "", fault.is_tolerated)
            groups.setdefault(key, (fault, []))[1].append(stage)
    return [
        Finding.from_fault(fault, binding.get_module_name(stages[0]), _describe_stage(stages[0]), len(set(stages)))
        for fault, stages in groups.values()
    ]


def list_faults(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if not finding.is_tolerated]


def format_findings(findings: Iterable[Finding]) -> list[str]:
    return [f"  {finding}" for finding in findings]


def format_features(findings: Iterable[Finding]) -> list[str]:
    return [f"  {finding.as_feature}" for finding in findings]


def _describe_stage(stage: str) -> str:
    layer, component = split_layer_index(stage)
    return f"the {_STAGE_LABELS[stage]}" if layer is None else f"layer {layer}'s {_STAGE_LABELS[component]}"
