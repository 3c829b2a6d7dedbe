"""Unwrapping torch's model wrappers, and extracting the logits from a model's output."""

from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn

from gpt2port.runtime.model_utils import extract_logits, get_ddp_process_group, unwrap_model

LOSS, CLASSES, TOKENS = torch.zeros(()), torch.zeros(2, 3), torch.zeros(2, 5, 7)


def test_unwrap_removes_nested_wrappers():
    model = nn.Linear(2, 2)
    assert unwrap_model(model) is unwrap_model(nn.DataParallel(torch.compile(model, backend="eager"))) is model
    assert get_ddp_process_group(model) is None
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        wrapped = torch.compile(nn.parallel.DistributedDataParallel(model), backend="eager")
        assert unwrap_model(wrapped) is model
        assert get_ddp_process_group(wrapped) is dist.group.WORLD
    finally:
        dist.destroy_process_group()


@pytest.mark.quick
@pytest.mark.parametrize(
    ("output", "expected", "expected_for_decoding"),
    [
        (TOKENS, TOKENS, TOKENS),
        ((LOSS, TOKENS), TOKENS, TOKENS),
        ([CLASSES, TOKENS], CLASSES, TOKENS),
        ({"hidden": CLASSES, "logits": TOKENS}, TOKENS, TOKENS),
        ({"loss": LOSS, "scores": TOKENS}, TOKENS, None),
        (SimpleNamespace(logits=CLASSES), CLASSES, None),
        (LOSS, None, None),
    ],
)
def test_logits_are_extracted_from_each_output_type(output, expected, expected_for_decoding):
    assert extract_logits(output) is expected
    assert extract_logits(output, batch_size=2) is expected_for_decoding
