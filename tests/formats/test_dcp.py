"""Distributed checkpoints: torch writes what gpt2port reads, and reads what it writes."""

import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as torch_dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.metadata import ChunkStorageMetadata, MetadataIndex

import gpt2port
from assertions import assert_error, assert_has_note, expect_error
from gpt2port.formats import dcp
from gpt2port.formats.container import Contents
from gpt2port.loading.locate import read_local_header
from gpt2port.mapping import list_builtin_layouts, load_table
from gpt2port.utils.notes import OmissionNote, filter_notes
from models import TinyGPT2, train_tokenizer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
EMBEDDING = "model.transformer.wte.weight"


@pytest.fixture(scope="module")
def run_job():
    """A function that runs a job of dcp_job.py and returns its result. All jobs share one process's imports."""
    script = Path(__file__).with_name("dcp_job.py")
    python_path = os.pathsep.join(filter(None, [str(script.parents[1]), os.environ.get("PYTHONPATH")]))
    environment, pipes = os.environ | {"PYTHONPATH": python_path}, dict.fromkeys(["stdin", "stdout"], subprocess.PIPE)

    def submit_job(world_size, directory, mode):
        print(json.dumps([mode, world_size, str(directory)]), file=process.stdin, flush=True)
        assert "done\n" in process.stdout  # reads lines up to that one
        return torch.load(directory / f"{mode}.pth")

    with subprocess.Popen([sys.executable, script], env=environment, encoding="utf-8", **pipes) as process:
        yield submit_job


@pytest.fixture(scope="module")
def fsdp_run(run_job, tmp_path_factory):
    """The directory in which two FSDP2 ranks saved several checkpoints, and their full state."""
    directory = tmp_path_factory.mktemp("run")
    return directory, run_job(2, directory, "save")


@pytest.fixture
def dcp_directory(tiny):
    torch_dcp.save(
        {"model": tiny.build_hf_model().state_dict(), "config": tiny.build_hf_model().config.to_dict()},
        checkpoint_id="saved",
    )
    return Path("saved")


def edit_metadata(directory, edit):
    metadata = pickle.loads((directory / ".metadata").read_bytes())
    edit(metadata)
    (directory / ".metadata").write_bytes(pickle.dumps(metadata))


def zero_first_position_embedding(data):
    row = TinyGPT2().variables["model/wpe"][0].tobytes()
    return data.replace(row, bytes(len(row)))


def assert_tensors_equal(actual, expected):
    assert actual.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_array_equal(actual[name].to_numpy(), tensor.detach().numpy(), strict=True)


@pytest.mark.parametrize(
    ("source", "key"),
    [
        ("nested", "app.optim"),
        ("nested/.metadata", "app.optim"),
        ("nested/__1_1.distcp", "app.optim"),
        ("flat", "optimizer"),
        ("checkpoint-1", "optimizer_0"),
        ("checkpoint-1/pytorch_model_fsdp_0", "optimizer_0"),
    ],
)
def test_sharded_checkpoint_matches_the_full_state_dict(fsdp_run, source, key):
    directory, expected = fsdp_run
    container = read_local_header(directory / source)
    assert_tensors_equal(container.tensors, expected["weights"])
    assert list(container.optimizers) == [key]
    optimizer = container.optimizers[key]
    assert optimizer["param_groups"] == expected["optimizer"]["param_groups"]
    assert optimizer["state"].keys() == expected["optimizer"]["state"].keys()
    for name, state in expected["optimizer"]["state"].items():
        assert_tensors_equal(optimizer["state"][name], state)


def test_rows_columns_replicas_and_empty_shards_are_assembled(fsdp_run):
    directory, expected = fsdp_run
    assert_tensors_equal(read_local_header(directory / "mixed").tensors, expected["weights"])
    assert gpt2port.convert(directory / "mixed", "out", to="hf", n_head=4, from_layout="hf").verification.ok


def test_three_ranks_resume_the_run_of_two(run_job, fsdp_run, tmp_path):
    directory, expected = fsdp_run
    source = read_local_header(directory / "nested")
    metadata = {"optimizer": source.optimizers["app.optim"]}
    dcp.write(tmp_path / ".metadata", Contents(source.tensors, metadata), lambda count: None)
    assert run_job(3, tmp_path, "load")["losses"] == pytest.approx(expected["losses"], rel=1e-4)


def test_accelerate_config_is_in_the_parent_directory_and_the_optimizer_is_optional(fsdp_run, tiny):
    shutil.copytree(fsdp_run[0] / "checkpoint-1", "checkpoint-1")
    tiny.build_hf_model().config.save_pretrained("checkpoint-1")
    torch.save({}, "checkpoint-1/rng_state_0.pth")
    Path("checkpoint-1/optimizer_0/__1_0.distcp").unlink()
    report = gpt2port.convert("checkpoint-1", "out", to="hf")
    assert json.loads(Path("out/config.json").read_text())["n_head"] == tiny.n_head
    assert_has_note(filter_notes(report.notes, OmissionNote), "optimizer_state_omitted", "optimizer_0", "__1_0.distcp")
    assert_error(read_local_header(Path("checkpoint-1")).optimizer_read_error, "corrupt_file", "__1_0.distcp")


def test_grid_of_chunks_is_assembled(dcp_directory, tiny):
    embedding = tiny.build_hf_model().state_dict()["transformer.wte.weight"]

    def split_embedding(metadata):
        storage_info = metadata.storage_data[MetadataIndex(EMBEDDING, (0, 0))]
        chunks = metadata.state_dict_metadata[EMBEDDING].chunks = []
        for top, bottom, left, right in [(0, 40, 0, 5), (0, 40, 5, 32), (40, 101, 0, 20), (40, 101, 20, 32)]:
            path, block = dcp_directory / f"{top}_{left}.distcp", embedding[top:bottom, left:right]
            torch.save(block.clone(), path)
            chunks.append(ChunkStorageMetadata(torch.Size([top, left]), block.shape))
            index = MetadataIndex(EMBEDDING, (top, left))
            metadata.storage_data[index] = type(storage_info)(path.name, 0, path.stat().st_size)

    edit_metadata(dcp_directory, split_embedding)
    tiny.assert_same_logits(gpt2port.load(dcp_directory))
    region = read_local_header(dcp_directory).tensors["transformer.wte.weight"].view((slice(30, 50), slice(3, 25)))
    np.testing.assert_array_equal(region, embedding[30:50, 3:25])

    def shift_chunk(metadata):  # the sizes still add up
        metadata.state_dict_metadata[EMBEDDING].chunks[1].offsets = torch.Size([0, 4])

    edit_metadata(dcp_directory, shift_chunk)
    with expect_error("corrupt_file", EMBEDDING, "overlap"):
        read_local_header(dcp_directory)


def test_integer_parameter_ids_are_preserved(tiny):
    model = tiny.build_hf_model()
    optimizer = torch.optim.AdamW(model.parameters())
    model(tiny.ids, labels=tiny.ids).loss.backward()
    optimizer.step()
    torch_dcp.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, checkpoint_id="saved")
    assert (
        read_local_header(Path("saved")).optimizers["optimizer"]["state"].keys()
        == optimizer.state_dict()["state"].keys()
    )


@pytest.mark.parametrize(
    ("name", "edit", "code", "value"),
    [
        ("__0_0.distcp", None, "corrupt_file", "shards"),
        ("__0_0.distcp", lambda data: data[:-1], "corrupt_file", "truncated"),
        ("__0_0.distcp", zero_first_position_embedding, "corrupt_file", "checksum"),
        (".metadata", None, "corrupt_file", "hidden"),
        (".metadata", lambda data: data.replace(b"__0_0.distcp", b"../_0.distcp"), "corrupt_file", "../_0.distcp"),
        (".metadata", lambda data: b"cos\nmkdir\n(Vran\ntR.", "unsupported_format", "os.mkdir"),
    ],
)
def test_corruption_is_reported(dcp_directory, name, edit, code, value):
    if edit:
        (dcp_directory / name).write_bytes(edit((dcp_directory / name).read_bytes()))
    else:
        (dcp_directory / name).unlink()
    with expect_error(code, name, value):
        gpt2port.convert(dcp_directory, "out.pth")
    assert not Path("ran").exists()


def test_value_that_would_run_code_is_rejected(tiny):
    class ExecutesCode:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    torch_dcp.save({"model": tiny.build_hf_model().state_dict(), "extra": ExecutesCode()}, checkpoint_id="saved")
    with expect_error("unsupported_format", "mkdir"):
        gpt2port.inspect("saved")
    assert not Path("ran").exists()


def test_other_serialization_formats_are_rejected(dcp_directory, tiny):
    writer = torch_dcp.FileSystemWriter("other", serialization_format=SerializationFormat.SAFETENSORS)
    torch_dcp.save({"model": tiny.build_hf_model(tie_word_embeddings=False).state_dict()}, storage_writer=writer)
    with expect_error("unsupported_format", "SAFETENSORS"):
        gpt2port.inspect("other")

    def mark_compressed(metadata):
        for storage_info in metadata.storage_data.values():
            storage_info.transform_descriptors = ["stream.zstd/1"]

    edit_metadata(dcp_directory, mark_compressed)
    with expect_error("unsupported_format", "stream.zstd/1"):
        gpt2port.inspect(dcp_directory)


def test_torch_reads_every_name_of_the_module(tiny):
    gpt2port.convert(tiny.save_hf("source"), "out", to="hf", format="dcp")
    dcp_to_torch_save("out", "consolidated.pth")
    torch.testing.assert_close(
        torch.load("consolidated.pth"), {"model": dict(tiny.build_hf_model().state_dict())}, rtol=0, atol=0
    )


@pytest.mark.parametrize(
    "layout",
    [name for name in list_builtin_layouts() if "pth" in load_table(name).formats and "classifier" not in name],
)
def test_each_layout_opens_again_without_options(layout):
    source = TinyGPT2(n_vocab=300).save_hf("source", eos_token_id=7, activation_function="gelu_new")
    train_tokenizer(source)
    options = {"to": layout, "activation": load_table(layout).fixed.get("activation")}
    gpt2port.convert(source, "out", format="dcp", verify=False, **options)
    gpt2port.convert(source, "out.pth", verify=False, **options)
    assert gpt2port.verify("out").ok
    ids = TinyGPT2(n_vocab=300).ids
    assert torch.equal(gpt2port.load("out")(ids), gpt2port.load("out.pth")(ids))
    assert gpt2port.load_tokenizer("out").encode("the fox") == gpt2port.load_tokenizer(source).encode("the fox")
    gpt2port.convert("out", "back", to="hf", verify=False)
    assert json.loads(Path("back/config.json").read_text())["eos_token_id"] == 7


def test_replacing_leaves_no_old_shard(tiny):
    writer = torch_dcp.FileSystemWriter("out", thread_count=2)
    torch_dcp.save({"model": TinyGPT2(seed=1).build_hf_model().state_dict()}, storage_writer=writer)
    assert Path("out/__0_1.distcp").exists()
    with expect_error("destination_conflict", "force"):
        gpt2port.convert(tiny.save_hf("source"), "out", format="dcp")
    gpt2port.convert("source", "out", format="dcp", force=True)
    assert sorted(path.name for path in Path("out").iterdir()) == [".metadata", "__0_0.distcp"]
    tiny.assert_same_logits(gpt2port.load("out"))


def test_shard_from_another_save_fails_its_checksum():
    for seed in (0, 1):
        gpt2port.convert(TinyGPT2(seed).save_hf(f"source{seed}"), f"out{seed}", format="dcp")
    shutil.copy("out1/__0_0.distcp", "out0")
    with expect_error("corrupt_file", "checksum"):
        gpt2port.load("out0")


@pytest.mark.parametrize(
    ("output", "options", "code", "value"),
    [
        ("out", {"to": "hf", "format": "dcp", "prove": True}, "invalid_option", "dcp"),
        ("out", {"to": "hf", "format": "dcp", "max_shard_size": "1MB"}, "invalid_option", "max_shard_size"),
        ("other", {"format": "dcp"}, "destination_conflict", "model.safetensors"),
        ("saved", {"to": "nanogpt", "activation": "exact"}, "destination_conflict", ".metadata"),
    ],
)
def test_invalid_destination_or_option_is_rejected(dcp_directory, tiny, output, options, code, value):
    tiny.save_hf("other")
    with expect_error(code, value):
        gpt2port.convert(tiny.save_hf("source"), output, force=True, **options)


def test_users_table_is_written_and_read(tiny):
    Path("mine.toml").write_text('extends = "hf"\n[rules]\n"model/wpe" = { to = "positions" }\n')
    gpt2port.convert(tiny.save_hf("source"), "from-gpt2port", to="mine.toml", format="dcp")
    tiny.assert_same_logits(gpt2port.load("from-gpt2port"))
    torch_dcp.save(gpt2port.state_dict("source", layout="mine.toml"), checkpoint_id="from-torch")
    tiny.assert_same_logits(gpt2port.load("from-torch", from_layout="mine.toml", n_head=4))
