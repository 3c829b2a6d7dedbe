"""The config and tokenizer files of an output, as transformers loads them."""

import json
import pickle
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
import tokenizer_zoo as zoo
from assertions import assert_error, assert_has_note
from commands import run_cli_expecting_error
from models import TinyGPT2

TEXT = "the quick brown fox"


@pytest.fixture
def transformers():
    return peers.require_module("transformers")


def update_json(path, **entries):
    document = json.loads(Path(path).read_text()) if Path(path).exists() else {}
    Path(path).write_text(json.dumps(document | entries))


def save_model_with_tokenizer(kind="bpe_added_tokens"):
    saved = zoo.save_tokenizer(kind, "source")
    TinyGPT2(n_vocab=saved.size).save_hf("source")
    return saved


@pytest.mark.quick
def test_config_values_get_the_types_that_transformers_requires(tiny, transformers):
    tiny.save_hf("source")
    entries = {"pad_token_id": 7.0, "bos_token_id": "3", "eos_token_id": [5.0, 6.0], "use_cache": None}
    entries |= {"initializer_range": 1, "layer_norm_epsilon": 1, "id2label": {"0": 0, "1": 1}, "summary_use_proj": 0}
    update_json("source/config.json", **entries)
    update_json("source/generation_config.json", do_sample=1, temperature=2, top_k=1.0, max_new_tokens=1.0)
    gpt2port.convert("source", "output", to="hf", verify=False)
    model = transformers.GPT2LMHeadModel.from_pretrained("output")
    assert (model.config.pad_token_id, model.config.bos_token_id, model.config.eos_token_id) == (7, 3, [5, 6])
    assert model.config.id2label == {0: "0", 1: "1"}
    prompt = torch.tensor([[1, 2]])
    assert model.generate(prompt)[0].tolist() == [1, 2, model(prompt).logits[0, -1].argmax()]


@pytest.mark.quick
@pytest.mark.parametrize(
    ("name", "key", "value"), [("config.json", "pad_token_id", 7.5), ("generation_config.json", "top_k", "all")]
)
def test_config_value_without_a_lossless_cast_is_refused(tiny, name, key, value):
    update_json(tiny.save_hf("source") / name, **{key: value})
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "hf", "-o", "output"), "invalid_config", f"{key}={value!r}"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("kind", ["bpe_added_tokens", "bpe_old_files", "wordpiece"])
def test_tokenizer_files_are_rewritten_as_utf8(transformers, kind, encoding):
    saved = save_model_with_tokenizer(kind)
    Path("source/chat_template.jinja").write_text(zoo.CHAT_TEMPLATE)
    for path in Path("source").iterdir():
        if path.suffix != ".safetensors":
            path.write_text(path.read_text("utf-8"), encoding)
    gpt2port.convert("source", "output", to="hf", verify=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("output")
    assert (tokenizer(TEXT).input_ids, tokenizer.chat_template) == (saved.encode(TEXT), zoo.CHAT_TEMPLATE)


@pytest.mark.quick
@pytest.mark.parametrize("name", ["tokenizer_config.json", "tokenizer.json", "special_tokens_map.json"])
def test_invalid_tokenizer_json_is_refused(name):
    save_model_with_tokenizer()
    Path("source", name).write_text('{"a": 1,}')
    assert_error(
        run_cli_expecting_error("convert", "source", "--to", "hf", "-o", "output"), "tokenizer_error", name, "JSON"
    )


@pytest.mark.quick
@pytest.mark.parametrize("config", [{}, {"tokenizer_class": "BertTokenizer"}])
def test_output_without_a_tokenizer_makes_auto_tokenizer_raise(tiny, transformers, config):
    update_json(tiny.save_hf("source") / "config.json", **config)
    gpt2port.convert("source", "output", to="hf")
    with pytest.raises(ValueError, match="tokenizer"):
        transformers.AutoTokenizer.from_pretrained("output")
    tiny.assert_same_logits(transformers.AutoModelForCausalLM.from_pretrained("output"))

    # A vocabulary that is added later is read with the source's class.
    Path("output/vocab.txt").write_text("[PAD]\n[UNK]\n[CLS]\n[SEP]\n[MASK]\nfox\n")
    gpt2port.convert("output", "completed", to="hf", verify=False)
    assert transformers.AutoTokenizer.from_pretrained("completed")("fox").input_ids == [2, 5, 3]
    assert json.loads(Path("completed/config.json").read_text()).get("tokenizer_class") == config.get("tokenizer_class")


@pytest.mark.quick
def test_meta_pkl_with_multi_character_tokens_is_copied(tiny, transformers):
    Path("run").mkdir()
    torch.save(tiny.build_nanogpt_checkpoint(), "run/ckpt.pt")
    meta = pickle.dumps({"stoi": {f"move{index}": index for index in range(tiny.n_vocab)}})
    Path("run/meta.pkl").write_bytes(meta)
    assert gpt2port.convert("run/ckpt.pt", "output", to="hf").verified
    assert gpt2port.convert("output", "second_output", to="hf").verified
    assert Path("second_output/meta.pkl").read_bytes() == meta
    with pytest.raises(ValueError, match="tokenizer"):
        transformers.AutoTokenizer.from_pretrained("output")


@pytest.mark.quick
def test_llama_class_with_a_byte_level_pipeline_is_run_unchanged(transformers):
    save_model_with_tokenizer()
    update_json("source/tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    expected_ids = transformers.AutoTokenizer.from_pretrained("source")(TEXT).input_ids
    assert gpt2port.load_tokenizer("source").encode(TEXT) == expected_ids
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert transformers.AutoTokenizer.from_pretrained("output")(TEXT).input_ids == expected_ids


@pytest.mark.parametrize("layout", ["gguf", "openai", "llmc"])
def test_gpt2_tokenizer_settings_round_trip(real_124m, transformers, layout):
    TinyGPT2(n_vocab=50257, n_embd=8, n_head=2).save_hf("source")
    Path("source/vocab.json").write_bytes((real_124m / "encoder.json").read_bytes())
    Path("source/merges.txt").write_bytes((real_124m / "vocab.bpe").read_bytes())
    expected = {"padding_side": "left", "truncation_side": "left", "model_max_length": 15}
    update_json("source/tokenizer_config.json", **expected)
    intermediate_path = gpt2port.convert("source", to=layout, verify=False).path
    gpt2port.convert(intermediate_path, "output", to="hf", verify=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained("output")
    assert {name: getattr(tokenizer, name) for name in expected} == expected


@pytest.mark.quick
@pytest.mark.parametrize(
    ("config_eos", "generation_config", "expected_eos"),
    [(50256, None, 0), (50256, {"bos_token_id": 50256, "eos_token_id": 50256}, 0), (5, {"max_new_tokens": 9}, 5)],
)
def test_missing_or_out_of_range_eos_is_replaced(transformers, config_eos, generation_config, expected_eos):
    TinyGPT2(n_vocab=zoo.save_tokenizer("bpe_pair", "source").size).save_hf("source")
    assert transformers.AutoTokenizer.from_pretrained("source").eos_token_id == 0
    update_json("source/config.json", bos_token_id=50256, eos_token_id=config_eos)
    Path("source/generation_config.json").unlink(missing_ok=True)
    if generation_config:
        update_json("source/generation_config.json", **generation_config)
    assert gpt2port.convert("source", "output", to="hf").verified
    model = transformers.GPT2LMHeadModel.from_pretrained("output")
    for config in (model.config, model.generation_config):
        assert (config.bos_token_id, config.eos_token_id) == (0, expected_eos)


@pytest.mark.quick
def test_quantization_config_is_dropped_from_float_weights(tiny, transformers):
    update_json(tiny.save_hf("source") / "config.json", quantization_config={"quant_method": "torchao"})
    gpt2port.convert("source", "output", to="hf", verify=False)
    tiny.assert_same_logits(transformers.GPT2LMHeadModel.from_pretrained("output"))


@pytest.mark.quick
@pytest.mark.parametrize(
    ("kind", "name"),
    [("bpe_added_tokens", "tokenizer.json"), ("wordpiece", "vocab.txt"), ("characters_list", "characters.json")],
)
def test_utf16_tokenizer_file_may_have_any_name(kind, name):
    path = Path(zoo.save_tokenizer(kind, "source").directory, name)
    for encoding in ("utf-8", "utf-16"):
        Path(f"{encoding}.dat").write_text(path.read_text("utf-8"), encoding)
    assert gpt2port.load_tokenizer("utf-16.dat").encode(TEXT) == gpt2port.load_tokenizer("utf-8.dat").encode(TEXT) != []


@pytest.mark.quick
@pytest.mark.parametrize(("key", "model_max_length"), [("max_length", 64), ("max_new_tokens", int(1e30))])
def test_shorter_context_caps_the_length_limits(transformers, key, model_max_length):
    TinyGPT2(n_vocab=zoo.save_tokenizer("bpe_added_tokens", "source").size, n_ctx=64).save_hf("source")
    update_json("source/tokenizer_config.json", model_max_length=model_max_length)
    update_json("source/generation_config.json", **{key: 60}, suppress_tokens=[0])  # 0 is the EOS
    gpt2port.save(gpt2port.load("source", context_length=24), "output", to="hf")
    assert len(transformers.AutoTokenizer.from_pretrained("output")(TEXT * 30, truncation=True).input_ids) == 24
    model = transformers.GPT2LMHeadModel.from_pretrained("output")
    assert model.generate(torch.tensor([[5, 6]])).shape == (1, 24)


@pytest.mark.parametrize("kind", ["gpt2", "bpe_pair", "characters_list"])
def test_generated_tokenizer_config_truncates_at_the_context_length(real_124m, transformers, kind):
    TinyGPT2(n_vocab=50257 if kind == "gpt2" else zoo.save_tokenizer(kind, "source").size, n_embd=8, n_head=2).save_hf(
        "source"
    )
    tokenizer = real_124m if kind == "gpt2" else None
    gpt2port.convert("source", "model.gguf", tokenizer=tokenizer, verify=False)
    gpt2port.convert("source", "direct", to="hf", tokenizer=tokenizer, verify=False)
    gpt2port.convert("model.gguf", "indirect", to="hf", verify=False)
    for output in ("direct", "indirect"):
        assert len(transformers.AutoTokenizer.from_pretrained(output)(TEXT * 30, truncation=True).input_ids) == 16
    if kind == "gpt2":
        for layout in ("openai", "llmc"):
            gpt2port.convert("direct", f"{layout}/", to=layout, verify=False)
            assert not list(Path(layout).glob("*tokenizer_config.json"))


@pytest.mark.quick
@pytest.mark.parametrize(("saved_limit", "expected_length"), [(9, 9), (17, 16), (int(1e30), 16)])
def test_saved_length_limit_is_capped_at_the_context_length(transformers, saved_limit, expected_length):
    save_model_with_tokenizer()
    update_json("source/tokenizer_config.json", model_max_length=saved_limit)
    gpt2port.convert("source", "output", to="hf", verify=False)
    source, output = (json.loads(Path(name, "tokenizer_config.json").read_text()) for name in ("source", "output"))
    assert output == source | {"model_max_length": expected_length}
    tokenizer = transformers.AutoTokenizer.from_pretrained("output")
    assert len(tokenizer(TEXT * 30, truncation=True).input_ids) == expected_length


def test_byt5_tokenizer_is_run_and_written(transformers):
    tokenizer, text = transformers.ByT5Tokenizer(), "Héllo 你好 </s> a<extra_id_3>\n<pad>b"
    tokenizer.save_pretrained(TinyGPT2(n_vocab=len(tokenizer)).save_hf("source"))
    gpt2port.convert("source", "model.pth", verify=False)
    assert gpt2port.convert("model.pth", "output", to="hf", prove=True).verified
    reloaded = transformers.AutoTokenizer.from_pretrained("output")
    assert (type(reloaded), reloaded.encode(text)) == (type(tokenizer), tokenizer.encode(text))
    encoding = gpt2port.load_tokenizer("output", tokenizer=tokenizer)
    assert encoding.encode(text, allowed_special="all") == tokenizer.encode(text, add_special_tokens=False)
    assert encoding.decode(tokenizer.encode("é你")) == "é你</s>"


def test_other_tokenizer_without_a_vocabulary_file_is_copied(transformers):
    tokenizer = transformers.PerceiverTokenizer()
    tokenizer.save_pretrained(TinyGPT2(n_vocab=len(tokenizer)).save_hf("source"))
    assert_has_note(gpt2port.convert("source", "output", to="hf").notes, "tokenizer_unusable", "tokenizer_config.json")
    assert transformers.AutoTokenizer.from_pretrained("output").encode("Héllo") == tokenizer.encode("Héllo")
    assert_error(run_cli_expecting_error("convert", "source", "model.gguf"), "tokenizer_error", "PerceiverTokenizer")


@pytest.mark.quick
def test_adjacent_stoi_json_is_the_tokenizer(tiny, transformers):
    stoi = {chr(0x4E00 + token_id): token_id for token_id in range(1, tiny.n_vocab)}  # 0 is for padding
    torch.save(tiny.build_nanogpt_checkpoint(), "model.pt")
    Path("stoi.json").write_text(json.dumps(stoi))
    assert gpt2port.convert("model.pt", "output", to="hf").verified
    assert transformers.AutoTokenizer.from_pretrained("output").encode("".join(stoi)) == list(stoi.values())


def test_bert_tokenizer_passes_no_token_type_ids_to_a_model_from_another_class(transformers):
    size = zoo.save_tokenizer("wordpiece_cased", "tokenizer").size
    model = TinyGPT2(n_vocab=size).build_book_model()
    gpt2port.save(model, "output", to="hf", tokenizer="tokenizer", verify=False)
    inputs = transformers.AutoTokenizer.from_pretrained("output")("the fox", return_tensors="pt")
    actual = transformers.GPT2LMHeadModel.from_pretrained("output")(**inputs).logits
    torch.testing.assert_close(actual, model(inputs.input_ids), atol=2e-4, rtol=0)


@pytest.mark.parametrize("layout", ["gptmodel", "mingpt"])
def test_tf_output_without_a_config_file_stores_its_config_in_the_sidecar(tiny, layout):
    gpt2port.convert(tiny.save_hf("source"), "output", to=layout, format="tf", verify=False)
    config = json.loads(Path("output/model.ckpt.settings.json").read_text())["gpt2port.config"]
    assert config.items() >= tiny.hparams.items()


def test_gpt2_tokenizer_passes_no_token_type_ids_to_an_onnx_graph(transformers):
    directory = zoo.save_tokenizer("bpe_pair", "source").directory
    input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer = transformers.GPT2Tokenizer.from_pretrained(directory, model_input_names=input_names)
    tokenizer.save_pretrained("source")
    gpt2port.convert(TinyGPT2(n_vocab=len(tokenizer)).save_hf("source"), "output", to="onnx", verify=False)
    assert list(transformers.AutoTokenizer.from_pretrained("output")("the fox")) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("route", [["onnx"], ["gptmodel", "hf"]])
def test_truncation_side_that_only_tokenizer_json_stores_is_kept(transformers, real_124m, route):
    tokenizer = transformers.GPT2Tokenizer.from_pretrained("openai-community/gpt2")
    tokenizer.truncation_side = "left"
    tokenizer("a b", truncation=True, max_length=1)
    tokenizer.save_pretrained(source := TinyGPT2(n_vocab=len(tokenizer), n_embd=8, n_head=2).save_hf("source"))
    for layout in route:
        source = gpt2port.convert(source, f"{layout}/", to=layout, verify=False).path
    assert transformers.AutoTokenizer.from_pretrained(route[-1]).truncation_side == "left"
