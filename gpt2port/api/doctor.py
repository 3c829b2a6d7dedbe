"""doctor: check whether a model computes what the source's weights need, and report where and why it does not."""

from typing import Unpack

from torch import nn

from gpt2port.introspection.base_model_view import BaseModelView
from gpt2port.introspection.diagnosis import Diagnoser, Diagnosis
from gpt2port.introspection.effective_weights import create_effective_view
from gpt2port.introspection.load_source import open_model_source
from gpt2port.introspection.user_model import UserModel
from gpt2port.mapping import Layout
from gpt2port.options import Source, SourceOptions, public
from gpt2port.tensors.torch_bridge import Device, resolve_device


@public
def doctor(
    model: nn.Module,
    source: Source = "124M",
    *,
    layout: Layout | None = None,
    device: Device | None = None,
    **options: Unpack[SourceOptions],
) -> Diagnosis:
    """Run `model` with a copy of the weights of `source`, and compare it with the reference. It is not modified.

    It runs in eval mode and float32 on the CPU, and again on `device`: by default its own.
    """
    user_model = BaseModelView(create_effective_view(UserModel(model)))
    device = resolve_device(device or user_model.device)
    model_source = open_model_source(source, options, user_model, layout)  # which probes the model
    if model_source.probe_result.run_error:
        raise model_source.probe_result.run_error

    diagnoser = Diagnoser(user_model, model_source)
    diagnoser.select_weights()
    diagnoser.compare_logits()
    diagnoser.check_long_sequences()
    diagnoser.check_device(device)
    diagnoser.check_dtype(device)
    diagnoser.check_own_weights()
    return diagnoser.build_report()
