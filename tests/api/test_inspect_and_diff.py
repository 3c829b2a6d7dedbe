import json

import numpy as np
import pytest
import torch

import gpt2port
from commands import run_cli
from models import TinyGPT2


def run_inspect(*arguments):
    return json.loads(run_cli("inspect", *arguments, "--json").stdout)


def test_inspect_gives_the_format_the_layout_and_a_config_to_paste(tf_directory, tiny):
    report = run_inspect(tf_directory)
    assert (report["format"], report["layout"], report["dtype"], report["release"]) == ("tf", "openai", "float32", None)
    assert report["config"] == tiny.hparams and report["parameters"] == tiny.build_hf_model().num_parameters()
    namespace = {}
    exec(run_cli("inspect", tf_directory).stdout.partition("\n\n")[2], namespace)
    gpt2port.GPTModel(namespace["GPT_CONFIG"]).load_state_dict(gpt2port.state_dict(tf_directory))
    assert run_inspect(tf_directory, "--tensors")["tensors"]["model/wpe"] == {"dtype": "float32", "shape": [16, 32]}


def test_a_directory_without_its_data_file_is_described_from_its_index(tf_directory):
    expected = run_inspect(tf_directory)
    (tf_directory / "model.ckpt.data-00000-of-00001").unlink()
    report = run_inspect(tf_directory)
    assert "model.ckpt.data-00000-of-00001" in report["problems"][0]
    assert report | {"problems": []} == expected


def test_inspect_lists_what_is_extra_or_missing(tiny):
    variables = {name: array for name, array in tiny.variables.items() if name != "model/h1/ln_2/g"}
    extra = {"model/wte/Adam": variables["model/wte"], "model/gate": np.ones(2, "f4")}
    report = run_inspect(tiny.save_tf("unusual", variables=variables | extra))
    assert (report["missing"], report["unexpected"], report["skipped"]) == (
        ["model/h1/ln_2/g"],
        ["model/gate"],
        ["model/wte/Adam"],
    )


def test_fields_that_need_tensor_values_are_undetermined(tiny):
    torch.save(tiny.build_book_model().state_dict(), "book.pth")
    report = run_inspect("book.pth")
    assert report["tied"] is None and report["config"]["n_head"] is None
    assert run_cli("inspect", "book.pth").stdout.count("undetermined") == 2


def test_a_release_is_identified_by_its_digest(real_124m):
    report = run_inspect(real_124m)
    assert (report["release"], report["parameters"]) == ("124M", 124_439_808)


def test_control_characters_in_tensor_names_are_escaped():
    torch.save({"\x1b[2Jw\x07": torch.ones(2)}, "unusual.pth")
    output = (
        run_cli("inspect", "unusual.pth", "--tensors", color=True).output
        + run_cli("convert", "unusual.pth", status=1, color=True).output
    )
    assert "\\x1b[2Jw\\x07" in output and "\x1b" not in output and "\x07" not in output


def test_diff_finds_two_layouts_of_one_model_identical(tf_directory, tiny):
    assert json.loads(run_cli("diff", tf_directory, tiny.save_hf("hf"), "--json").stdout)["identical"]


def test_diff_shows_the_weights_that_a_fine_tune_changed(tf_directory):
    state = gpt2port.state_dict(tf_directory)
    state["trf_blocks.1.ff.layers.0.weight"] *= 1.25
    state["out_head.weight"] *= 0.5
    torch.save(state, "tuned.pth")
    changes = {name: change for name, change in gpt2port.diff(tf_directory, "tuned.pth").changes.items() if change}
    assert changes == {"model/h1/mlp/c_fc/w": pytest.approx(0.25), "model/head/w": pytest.approx(0.5)}
    rows = {
        words[0]: words[1:]
        for line in run_cli("diff", tf_directory, "tuned.pth", status=1).stdout.splitlines()
        if (words := line.split())
    }
    assert rows["h0"] == ["."] * 12 and rows["h1"] == ["."] * 8 + ["25.00%"] + ["."] * 3


@pytest.mark.parametrize(
    ("other", "key"),
    [({"n_head": 2}, "n_head"), ({"n_layer": 3}, "n_layer"), ({"n_embd": 16}, "n_embd"), ({"n_vocab": 103}, "n_vocab")],
)
def test_diff_names_the_sizes_that_differ(tf_directory, other, key):
    directory = TinyGPT2(**other).save_tf("other")
    assert key in run_cli("diff", tf_directory, directory, status=1).stdout
    assert key in json.loads(run_cli("diff", directory, tf_directory, "--json", status=1).stdout)["settings"]


def test_diff_shows_a_rewritten_models_cast_and_not_its_rewrite(tiny):
    source = tiny.save_hf("scaled", scale_attn_by_inverse_layer_idx=True)
    exact, half = gpt2port.convert(source, "exact.pth"), gpt2port.convert(source, "half.pth", dtype="float16")
    assert exact.rewritten and gpt2port.diff(source, exact.path).identical
    for report in gpt2port.diff(source, half.path), gpt2port.diff(half.path, source):
        assert not report.settings and all(0 < change < 2**-11 for change in report.changes.values())
