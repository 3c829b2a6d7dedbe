"""Optimizer state in .pth files: torch writes what gpt2port reads, and reads what it writes."""

import numpy as np
import pytest
import torch

from assertions import expect_error
from gpt2port.formats import pth
from gpt2port.formats.container import Contents
from gpt2port.formats.conversion_metadata import ConversionMetadata
from gpt2port.tensors import InMemoryTensor

pytestmark = pytest.mark.quick


def ignore_progress(count):
    pass


@pytest.fixture
def checkpoint():
    torch.manual_seed(0)
    model = torch.nn.Sequential(*[torch.nn.Linear(6, 6) for _ in range(3)])
    optimizer = torch.optim.AdamW(model.parameters())
    model(torch.randn(2, 6)).square().sum().backward()
    optimizer.step()
    return {"model": dict(model.state_dict()), "optimizer": optimizer.state_dict(), "iter_num": 5}


def test_optimizers_are_found_at_any_depth(checkpoint, tmp_path):
    torch.save({"state_dict": checkpoint["model"], "optimizer_states": [checkpoint["optimizer"]]}, tmp_path / "a.ckpt")
    container = pth.read(tmp_path / "a.ckpt")
    actual = container.optimizers["optimizer_states.0"]
    assert actual["param_groups"] == checkpoint["optimizer"]["param_groups"]
    for index, state in checkpoint["optimizer"]["state"].items():
        for name, value in state.items():
            np.testing.assert_array_equal(actual["state"][index][name].to_numpy(), value.numpy(), strict=True)
    assert not container.notes


def test_a_corrupt_moment_fails_only_when_it_is_read(checkpoint, tmp_path):
    path = tmp_path / "a.pt"
    torch.save(checkpoint, path)
    moment = checkpoint["optimizer"]["state"][2]["exp_avg"].numpy().tobytes()
    path.write_bytes(path.read_bytes().replace(moment, moment[::-1]))
    container = pth.read(path)
    assert all(checksum.is_valid() for checksum in container.checksums)
    with expect_error("corrupt_file", "optimizer.state.2.exp_avg"):
        container.optimizers["optimizer"]["state"][2]["exp_avg"].to_numpy()


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_document_round_trips_as_torch_saved_it(checkpoint, tmp_path, is_zip):
    dtypes = [torch.uint8, torch.int64, torch.bool, torch.bfloat16] + [torch.uint16] * is_zip
    transposed = tuple(torch.arange(6).reshape(2, 3).T.to(dtype) for dtype in dtypes)
    document = [checkpoint, {7: transposed, "empty": torch.zeros(0, 3)}]
    torch.save(document, tmp_path / "a.pt", _use_new_zipfile_serialization=is_zip)
    pth.dump(tmp_path / "b.pt", pth.load(tmp_path / "a.pt"), ignore_progress)
    actual = torch.load(tmp_path / "b.pt", weights_only=True)
    assert actual[0]["optimizer"].pop("param_groups") == checkpoint["optimizer"].pop("param_groups")
    assert type(actual[1][7]) is tuple
    torch.testing.assert_close(actual, document, rtol=0, atol=0)


def test_a_document_needs_no_tensors(tmp_path):
    pth.dump(tmp_path / "a.pt", {"state": {}, "betas": (0.9, 0.95)}, ignore_progress)
    assert torch.load(tmp_path / "a.pt", weights_only=True) == {"state": {}, "betas": (0.9, 0.95)}


def test_a_step_that_is_given_twice_is_not_shared(tmp_path):
    step = InMemoryTensor(np.array(3, np.float32))
    pth.dump(tmp_path / "a.pt", [step, step], ignore_progress)
    first, second = torch.load(tmp_path / "a.pt", weights_only=True)
    first += 1
    assert (first, second) == (4, 3)


def test_an_optimizer_is_written_in_the_same_file_as_the_weights(checkpoint, tmp_path):
    torch.save(checkpoint, tmp_path / "a.pt")
    metadata = pth.load(tmp_path / "a.pt")
    weights = metadata.pop("model")
    pth.write(
        tmp_path / "b.pt", Contents(weights, metadata, "model", ConversionMetadata("nanogpt", {})), ignore_progress
    )
    actual = torch.load(tmp_path / "b.pt", weights_only=True)
    torch.testing.assert_close(actual["optimizer"]["state"], checkpoint["optimizer"]["state"], rtol=0, atol=0)
    container = pth.read(tmp_path / "b.pt")
    assert list(container.optimizers) == ["optimizer"]
    assert [checksum.name for checksum in container.checksums if checksum.is_valid()] == list(checkpoint["model"])
    with expect_error("incompatible_target", "c.pt"):
        pth.write(tmp_path / "c.pt", Contents(weights, metadata), ignore_progress)
