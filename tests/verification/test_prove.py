"""Outputs run in the programs that read them: each passes a correct file, and fails one with an injected fault."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import safetensors.torch
import torch

import gpt2port
import peers
import tokenizer_zoo
from assertions import assert_contains_values, expect_error
from commands import spawn_cli
from gpt2port.mapping import load_table, parse_table
from gpt2port.model.config import ModelConfig
from gpt2port.verification.programs import find_program, is_installed
from gpt2port.verification.runtimes.expected import ExpectedOutputs
from models import TinyGPT2, extract_logits, randomize_parameters, train_tokenizer

TINY = TinyGPT2(n_vocab=300, n_embd=64)
SAMPLES = ["the quick brown fox", "I am\r\n 模型 \\n 🙂<|endoftext|>a fan\n"]
BOOK_LAYOUTS = ["gptmodel", "gptmodel-kv", "gptmodel-fast"]
OUTPUTS = {  # layout -> its format, its output, and the weights there
    "hf": ("safetensors", "out", "out/model.safetensors"),
    "transformer-lens": ("pth", "out.pth", "out.pth"),
    "gguf": ("gguf", "out.gguf", "out.gguf"),
    "openai": ("tf", "out", "out/model.ckpt"),
    **dict.fromkeys(BOOK_LAYOUTS, ("pth", "out.pth", "out.pth")),
}


def build_expected(logits, ids, tiny=TINY, samples=None, stop_ids=(), **changes):
    config = ModelConfig(**tiny.hparams, n_inner=4 * tiny.n_embd, n_out=logits.shape[1])
    return ExpectedOutputs(replace(config, **changes), ids, logits, samples or {}, stop_ids)


@pytest.fixture
def expected():
    """Save a model as `source`, and return its outputs in transformers and tokenizers."""
    trained = train_tokenizer(TINY.save_hf("source", bos_token_id=0, eos_token_id=0))
    samples = {text: trained.encode(text).ids for text in SAMPLES}
    return build_expected(TINY.logits, TINY.ids[0].tolist(), samples=samples, stop_ids=(0,))


def prove(layout, expected, path=None):
    table, (format, _, weights) = load_table(layout), OUTPUTS[layout]
    if not is_installed(table.program):
        peers.skip_missing_dependency(table.program)
    return find_program(table, format).prove(Path(path or weights), expected)


def convert(layout, source="source", **options):
    format, output, _ = OUTPUTS[layout]
    gpt2port.convert(source, output, **{"to": layout, "format": format, "verify": False} | options)


def assert_passes(check, *values):
    assert (check.name, check.status) == ("proof", "passed"), check.detail
    assert check.code == "program_match"
    assert_contains_values(check.detail, *values)


def assert_fails(check, *values, code="program_mismatch"):
    assert (check.name, check.status, check.code) == ("proof", "failed", code), check.detail
    assert "\n" not in check.detail
    assert_contains_values(check.detail, *values)


def edit_json(path, **changes):
    Path(path).write_text(json.dumps(json.loads(Path(path).read_text()) | changes))


def inject_transpose_fault(monkeypatch, layout):
    """Inject the fault in the built-in table, where reading the output back would undo it."""
    rules, variable = load_table(layout).rules, "model/h{layer}/attn/c_proj/w"
    monkeypatch.setitem(rules, variable, replace(rules[variable], transpose=not rules[variable].transpose))


def compute_stored_logits(path, ids):
    """Return the logits of a file's rounded weights, computed in float32."""
    return extract_logits(gpt2port.load(path).float()(torch.tensor([ids])))


@pytest.mark.parametrize(
    ("layout", "program"),
    [("hf", "transformers 5."), ("gguf", "llama.cpp build "), ("openai", "TensorFlow 2.")]
    + [("transformer-lens", "TransformerLens ")]
    + [(layout, "llms-from-scratch 1.") for layout in BOOK_LAYOUTS],
)
def test_a_correct_output_passes_and_the_program_is_named(expected, layout, program):
    convert(layout)
    assert_passes(prove(layout, expected), program, "within")


@pytest.mark.parametrize("layout", OUTPUTS)
def test_a_wrong_transpose_in_the_table_fails(expected, layout, monkeypatch):
    gpt2port.convert("source", "neutral.pth", to="mingpt", verify=False)  # a layout without the fault
    inject_transpose_fault(monkeypatch, layout)
    convert(layout, "neutral.pth")
    assert_fails(prove(layout, expected), "off by")


@pytest.mark.parametrize("layout", OUTPUTS)
def test_a_wrong_head_count_fails(expected, layout):
    edit_json("source/config.json", n_head=2)
    convert(layout)
    assert_fails(prove(layout, replace(expected, config=replace(expected.config, n_head=2))), "off by")


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_a_wrong_tokenizer_fails(expected, layout):
    vocabulary = json.loads(Path("source/vocab.json").read_text(encoding="utf-8"))
    vocabulary["I"], vocabulary["J"] = vocabulary["J"], vocabulary["I"]
    Path("source/vocab.json").write_text(json.dumps(vocabulary))
    convert(layout)
    assert_fails(prove(layout, expected), "I am", f"has [{vocabulary['I']}, ", "from token 1 on")


@pytest.mark.parametrize("layout", ["hf", "gguf"])
def test_a_missing_stop_id_fails(expected, layout):
    convert(layout)
    assert_passes(prove(layout, expected), "the same token ids", "the same stop ids")
    assert_fails(prove(layout, replace(expected, stop_ids=(0, 7))), "stops at [0], and the source at [0, 7]")


@pytest.mark.parametrize("layout", OUTPUTS)
def test_a_file_that_crashes_the_program_fails_with_the_cause(expected, layout):
    convert(layout)
    largest = max(Path().glob(f"{OUTPUTS[layout][2]}*"), key=lambda path: path.stat().st_size)
    largest.write_bytes(largest.read_bytes()[:-100_000])
    assert_fails(prove(layout, expected), "not within the file" if layout == "gguf" else "Error", code="program_error")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("layout", ["hf", "gguf", "openai", "gptmodel"])
def test_16_bit_weights_pass(expected, layout, dtype):
    convert(layout, dtype=dtype)
    assert_passes(prove(layout, replace(expected, logits=compute_stored_logits(OUTPUTS[layout][1], expected.ids))))


@pytest.mark.parametrize("layout", ["hf", *BOOK_LAYOUTS])
def test_a_proof_ignores_and_preserves_the_callers_settings(expected, layout, capfd):
    logging = peers.require_module("transformers").logging
    convert(layout)
    capfd.readouterr()
    before = torch.get_rng_state(), logging.get_verbosity(), logging.is_progress_bar_enabled()
    with torch.autocast("cpu", dtype=torch.bfloat16), torch.device("meta"):
        assert_passes(prove(layout, expected))
    assert torch.equal(torch.get_rng_state(), before[0])
    assert (logging.get_verbosity(), logging.is_progress_bar_enabled()) == before[1:]
    assert capfd.readouterr() == ("", "")


# transformers


@pytest.mark.parametrize(
    ("output", "options", "weights"),
    [
        ("out", {"max_shard_size": "100KB"}, "out/model.safetensors.index.json"),
        ("out", {"format": "pth"}, "out/pytorch_model.bin"),
        ("alone.safetensors", {}, "alone.safetensors"),
        ("alone.pth", {}, "alone.pth"),
    ],
)
@pytest.mark.parametrize("tied", [True, False])
def test_transformers_loads_shards_and_single_files(output, options, weights, tied):
    model = TINY.build_hf_model(
        tie_word_embeddings=tied, n_inner=48, activation_function="gelu", layer_norm_epsilon=0.1
    )
    model.save_pretrained("source")
    gpt2port.convert("source", output, to="hf", verify=False, **options)
    expected = build_expected(
        extract_logits(model(TINY.ids)), TINY.ids[0].tolist(), n_inner=48, activation="exact", epsilon=0.1
    )
    assert_passes(prove("hf", expected, weights))


def test_transformers_stop_ids_come_from_the_generation_config(expected):
    edit_json("source/generation_config.json", eos_token_id=[0, 9])
    assert_fails(prove("hf", expected, "source/model.safetensors"), "stops at [0, 9], and the source at [0]")


def test_tensors_that_transformers_only_warns_of_fail(expected):
    state = safetensors.torch.load_file("source/model.safetensors")
    state["transformer.ln_f.shift"] = state.pop("transformer.ln_f.bias")
    state["transformer.wpe.weight"] = state["transformer.wpe.weight"][:8].clone()
    state["transformer.h.0.attn.masked_bias"] = torch.tensor(-1e4)  # as old versions saved, and harmless
    safetensors.torch.save_file(state, "source/model.safetensors")
    check = prove("hf", expected, "source/model.safetensors")
    assert_fails(check, "missing transformer.ln_f.bias; unexpected transformer.ln_f.shift; misshapen transformer.wpe")


def test_a_missing_or_changed_chat_template_fails(expected):
    templates = {"default": "A", "tool_use": "B"}
    hf_tokenizer = peers.require_module("transformers").AutoTokenizer.from_pretrained("source", chat_template=templates)
    hf_tokenizer.save_pretrained("source")
    convert("hf")
    assert_passes(prove("hf", replace(expected, chat_templates=templates)), "the same chat templates")
    assert_fails(
        prove("hf", replace(expected, chat_templates=templates | {"rag": "C"})), "lacks the chat template 'rag'"
    )
    assert_fails(prove("hf", replace(expected, chat_templates={"default": "A"})), "'tool_use' is not the source's")


def test_code_in_a_directory_is_never_run(expected):
    Path("source/mine.py").write_text(f"open({str(Path('ran').absolute())!r}, 'w').close()")
    edit_json("source/config.json", auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"})
    assert_passes(prove("hf", expected, "source/model.safetensors"))
    assert not Path("ran").exists()


@pytest.mark.parametrize(("output", "weights"), [("out", "out/model.safetensors"), ("one.pth", "one.pth")])
def test_a_classifier_runs_in_transformers(output, weights):
    model = TINY.build_hf_model("GPT2ForSequenceClassification", num_labels=3)
    model.save_pretrained("source")
    gpt2port.convert("source", output, to="hf", verify=False)
    logits = np.stack([extract_logits(model(TINY.ids[:, : end + 1])) for end in range(TINY.n_ctx)])
    assert_passes(prove("hf", build_expected(logits, TINY.ids[0].tolist()), weights))
    assert_fails(prove("hf", build_expected(logits[:, ::-1], TINY.ids[0].tolist()), weights), "off by")


# llama.cpp


def test_llama_cpp_distinguishes_rounding_from_one_transposed_matrix_in_the_real_model(real_124m):
    ids = [6109, 3626, 6100, 345, 2651, 13, 198, 198, 464, 717, 2239, 318, 284, 1833, 262, 6817, 286, 534, 670, 13]
    gpt2port.convert(real_124m, "out.gguf", dtype="q8_0", calibrate="none", verify=False)
    sizes = TinyGPT2(n_vocab=50257, n_ctx=1024, n_embd=768, n_head=12, n_layer=12)
    samples = {"Every effort moves you<|endoftext|>": [*ids[:4], 50256]}
    model = gpt2port.load("out.gguf")
    expected = build_expected(extract_logits(model(torch.tensor([ids]))), ids, sizes, samples, (50256,))
    assert_passes(prove("gguf", expected), "float32", "the same token ids", "the same stop ids")

    weight = model.trf_blocks[10].att.out_proj.weight
    weight.data = weight.data.T.contiguous()
    assert_fails(prove("gguf", replace(expected, logits=extract_logits(model(torch.tensor([ids]))))), "off by")


def test_a_stop_id_that_llama_cpp_adds_passes_only_if_its_text_is_a_builtin_stop_token(expected):
    train_tokenizer("source", special_tokens=("<|endoftext|>", "</s>"))
    Path("source/tokenizer_config.json").write_text('{"pad_token": "</s>"}')
    expected = replace(expected, samples={})
    convert("gguf")
    assert_passes(prove("gguf", expected), "the same stop ids, apart from its own </s>")

    gguf = peers.require_module("gguf")
    gguf.GGUFReader("out.gguf", "r+").fields["tokenizer.ggml.eos_token_id"].parts[-1][0] = 12
    assert_fails(prove("gguf", expected), "stops at [0, 12], and the source at [0]")


def test_a_model_with_no_stop_id_passes_though_llama_cpp_needs_one():
    peers.require_program("llama-server")
    size = tokenizer_zoo.save_tokenizer("bpe_without_end_token", "source").size
    TinyGPT2(n_vocab=size, n_embd=64).save_hf("source", bos_token_id=None, eos_token_id=None)
    assert_passes(
        gpt2port.convert("source", "out.gguf", prove=True).verification.checks[-1], "apart from its own stray byte"
    )


def test_a_chat_template_that_crashes_llama_server_fails(expected):
    Path("source/chat_template.jinja").write_text("{% for m in messages %}{{ m.content }}{% endfor %}")
    convert("gguf")
    assert_passes(prove("gguf", expected))
    Path("out.gguf").write_bytes(Path("out.gguf").read_bytes().replace(b"endfor", b"endfox"))
    assert_fails(prove("gguf", expected), "llama-server", "endfox", code="program_error")


def test_llama_cpp_must_not_append_eos_to_a_prompt(expected):
    expected = replace(expected, samples={text: [*ids, 0] for text, ids in expected.samples.items()}, closing_ids=[0])
    Path("source/tokenizer_config.json").write_text('{"add_eos_token": true}')
    convert("gguf")
    assert_passes(prove("gguf", expected), "the same token ids")
    peers.require_module("gguf").GGUFReader("out.gguf", "r+").fields["tokenizer.ggml.add_eos_token"].parts[-1][0] = True
    assert_fails(prove("gguf", expected), "has [0] from token")


def test_llama_cpp_ignores_the_users_server_settings_and_accepts_a_non_ascii_path(expected, monkeypatch):
    convert("gguf")
    shutil.move("out.gguf", "-模型 [1].gguf")
    monkeypatch.setenv("LLAMA_ARG_API_PREFIX", "/elsewhere")
    assert_passes(prove("gguf", expected, "-模型 [1].gguf"))


# TensorFlow and the book


def test_sizes_that_openais_graph_could_not_restore_fail(expected):
    convert("openai")
    edit_json("out/hparams.json", n_ctx=1024)
    assert_fails(prove("openai", expected), "model/wpe", "[16, 64]", "[1024, 64]", code="program_error")


@pytest.mark.parametrize("layout", BOOK_LAYOUTS)
@pytest.mark.parametrize("output", ["out.pth", "out.safetensors"])
def test_a_classifier_without_qkv_biases_runs_in_the_books_classes(layout, output):
    model = TINY.build_book_model(qkv_bias=False)
    model.out_head = randomize_parameters(torch.nn.Linear(TINY.n_embd, 2))
    torch.save(model.state_dict(), "source.pth")
    gpt2port.convert("source.pth", output, to=layout, n_head=TINY.n_head, from_layout="gptmodel", verify=False)
    assert_passes(prove(layout, build_expected(extract_logits(model(TINY.ids)), TINY.ids[0].tolist()), output))


def test_the_books_class_loads_strictly(expected):
    convert("gptmodel-kv")
    assert_fails(prove("gptmodel", expected), "Missing key", "trf_blocks.0.att.mask", code="program_error")


def test_a_model_that_the_books_class_cannot_represent_is_refused(expected):
    with expect_error("incompatible_target", 96, 256):
        find_program(load_table("gptmodel"), "pth", replace(expected.config, n_inner=96))

    torch.save(TINY.build_book_model().state_dict() | {"out_head.bias": torch.ones(TINY.n_vocab)}, "out.pth")
    with expect_error("incompatible_target", "out.pth", "bias"):
        prove("gptmodel", expected)


# Finding the program


@pytest.mark.parametrize(
    "text",
    [
        'extends = "nanogpt"',
        'extends = "hf"\nprogram = false',
        'extends = "hf"\nrules = { "model/wte" = { to = "embedding" } }',
        'extends = "gptmodel"\nwrapper = { key = "net" }',
    ],
)
@pytest.mark.quick
def test_a_layout_that_no_known_program_reads_is_refused(text):
    with expect_error("invalid_option", "mine", "prove"):
        find_program(parse_table(text, "mine"), "pth")


def test_a_table_that_keeps_the_names_keeps_the_program():
    peers.require_module("transformers")
    assert find_program(parse_table('extends = "hf"\nignore = ["extra"]', "mine"), "pth").name == "transformers"


@pytest.mark.quick
def test_a_table_can_name_only_a_known_program():
    with expect_error("invalid_table", "transformers"):
        parse_table('extends = "hf"\nprogram = "transformer"', "mine")


@pytest.mark.quick
def test_a_format_that_the_program_does_not_read_is_refused():
    with expect_error("invalid_option", "TensorFlow", "pth"):
        find_program(load_table("openai"), "pth")


@pytest.mark.quick
def test_a_missing_program_is_refused_with_its_install_command(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with expect_error("missing_dependency", "llama-server", "PATH"):
        find_program(load_table("gguf"), "gguf")


def test_a_pth_is_proved_in_the_books_class_without_the_safetensors_library(tf_directory, monkeypatch):
    peers.require_book_module("ch04")
    monkeypatch.setitem(sys.modules, "safetensors.torch", None)
    checks = gpt2port.convert(tf_directory, "out.pth", prove=True).verification.checks
    assert [check.status for check in checks if check.name == "proof"] == ["passed"]


def test_the_command_prints_no_leak_warning_from_the_programs_imports(tiny):
    """transformers imports triton, which complains at exit about any of its objects that were not collected."""
    process = spawn_cli("verify", tiny.save_hf("source"), "--prove")
    stdout, stderr = process.communicate()
    assert process.returncode == 0 and "transformers" in stdout
    assert "leaked" not in stderr
