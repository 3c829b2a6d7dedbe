"""Each kind of tokenizer gives the ids of its original library, in gpt2port and in the files that it writes."""

import json
import os
import pickle
import random
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

import peers
import tokenizer_zoo as zoo
from assertions import expect_error
from gpt2port.runtime.text_stream import TextStream
from gpt2port.tokenizer import FILE_NAMES, STYLES, Tokenizer, list_files_to_replace
from gpt2port.tokenizer.comparison import build_sample_texts
from gpt2port.tokenizer.encoding import build_encoding

ROLES = ("bos", "eos", "pad", "unk", "sep", "cls")
parametrize_kinds = pytest.mark.parametrize("kind", zoo.KINDS)


def parse_json_files(files):
    """Return `files` with the document in place of each file that is valid JSON."""
    parsed = dict(files)
    for name, data in files.items():
        with suppress(ValueError, RecursionError):
            parsed[name] = json.loads(data)
    return parsed


def build_tokenizers(kind, directory="source") -> tuple[zoo.ReferenceTokenizer, Tokenizer]:
    saved = zoo.save_tokenizer(kind, directory)
    return saved, Tokenizer.find(saved.directory).with_class(saved.config.get("tokenizer_class"))


def write_files(files, directory="out"):
    Path(directory).mkdir()
    for name, data in files.items():
        Path(directory, name).write_bytes(data)
    return Path(directory)


def get_role_ids(tokenizer):
    return {role: token_id for role in ROLES if (token_id := tokenizer.get_role_id(role)) is not None}


@parametrize_kinds
def test_ids_and_roles_match_the_original_library(kind):
    expected, actual = build_tokenizers(kind)
    assert actual.error_message is None
    for text in expected.generate_texts(200):
        assert actual.encode(text) == expected.encode(text), text
        assert actual.encode_prompt(text) == expected.encode_prompt(text)
        if actual.get_role_id("unk") not in expected.encode(text):  # SentencePiece prints a question mark for that
            assert actual.decode(expected.encode(text)) == expected.decode(expected.encode(text))
    assert (actual.size, get_role_ids(actual), actual.chat_templates) == (
        expected.size,
        expected.roles,
        expected.chat_templates,
    )


@parametrize_kinds
def test_transformers_reads_the_hf_files_as_the_source(kind):
    source, actual = build_tokenizers(kind)
    reloaded = zoo.load_with_transformers(write_files(actual.build_files("hf")))
    for text in source.generate_texts(100):
        assert reloaded.encode(text) == source.encode(text), text
    assert (reloaded.size, reloaded.roles, reloaded.chat_template) == (source.size, source.roles, source.chat_template)


@parametrize_kinds
def test_every_style_and_pack_round_trip(kind):
    _, actual = build_tokenizers(kind)
    for style in ("hf", "openai"):
        files = actual.build_files(style)
        assert set(files) <= set(STYLES[style])
        assert actual.describe_difference(Tokenizer.find(write_files(files, style), style, any_style=False)) is None
    assert Tokenizer.unpack(actual.pack(), Path("model.pth")).files == actual.files


@parametrize_kinds
def test_added_tokens_get_their_ids_here_and_in_transformers(kind):
    source, actual = build_tokenizers(kind)
    extended = actual.with_added_tokens(["<|user|>", "<|bot|>"], source.size + 2)
    reloaded = zoo.load_with_transformers(write_files(extended.build_files("hf")))
    assert extended.encode_without_post_processor("<|bot|><|user|>") == [source.size + 3, source.size + 2]
    assert extended.decode([source.size]) == f"<|{source.size}|>"
    assert (reloaded.size, reloaded.roles) == (source.size + 4, source.roles)
    for text in source.generate_texts(30):
        assert extended.encode(text) == reloaded.encode(text) == source.encode(text)
        assert extended.encode(f"{text}<|bot|>{text}") == reloaded.encode(f"{text}<|bot|>{text}")
    with expect_error("tokenizer_error", "<|bot|>"):
        extended.with_added_tokens(["<|bot|>"], extended.size)


@parametrize_kinds
def test_streamed_text_matches_the_decoded_text(kind):
    source, actual = build_tokenizers(kind)
    for prompt, rest in zip(source.generate_texts(50), source.generate_texts(50, seed=1), strict=True):
        prompt_ids, new_ids = actual.encode_prompt("the" + prompt), actual.encode_without_post_processor(rest)
        stream = TextStream(actual.decode, prompt_ids)
        pieces = [stream.add_token(token_id) for token_id in new_ids] + [stream.flush_text()]
        assert actual.decode(prompt_ids) + "".join(pieces) == actual.decode(prompt_ids + new_ids)
        assert "\ufffd" not in "".join(pieces)


@parametrize_kinds
def test_the_encoding_gives_the_prompt_ids_also_after_pickling(kind):
    source, actual = build_tokenizers(kind)
    encoding = pickle.loads(pickle.dumps(build_encoding(actual, source.size + 3)))
    for text in source.generate_texts(200):
        assert encoding.encode(text, allowed_special="all") == source.encode_prompt(text), text
    assert encoding.encode("the fox") == encoding.encode_ordinary("the fox") == source.encode_prompt("the fox")
    assert (encoding.n_vocab, encoding.decode([source.size + 2])) == (source.size + 3, f"<|{source.size + 2}|>")
    is_tiktoken = isinstance(encoding, peers.require_module("tiktoken").Encoding)
    assert is_tiktoken == (kind in ("bpe_pair", "bpe_without_end_token", "bpe_named_templates"))
    if "eos" in source.roles:
        assert encoding.eot_token == source.roles["eos"]


@parametrize_kinds
def test_sample_texts_contain_every_added_token(kind):
    source, actual = build_tokenizers(kind)
    texts = build_sample_texts(actual)
    assert all(token in "".join(texts) for token in actual.pipeline.added)
    assert len({token_id for text in texts for token_id in actual.encode(text)}) > source.size // 5


def test_an_encoding_treats_special_tokens_as_tiktoken_does():
    source, actual = build_tokenizers("bpe_added_tokens")
    encoding = build_encoding(actual, source.size)
    with pytest.raises(ValueError, match="<END>"):
        encoding.encode("a<END>")
    plain = [*source.encode("<"), *source.encode("END"), *source.encode(">")]
    assert encoding.encode_ordinary("<END>") == plain
    both = encoding.encode("<END><pad>", allowed_special={"<pad>"}, disallowed_special=())
    assert both == plain + source.encode("<pad>")
    assert encoding.encode("gpt2port") == source.encode("gpt2port")  # an added word is no special token


def test_different_tokenizers_compare_unequal():
    tokenizers = {kind: build_tokenizers(kind, kind)[1] for kind in zoo.KINDS}
    equal_pairs = {
        (a, b) for a in tokenizers for b in tokenizers if a < b and not tokenizers[a].describe_difference(tokenizers[b])
    }
    assert equal_pairs == {("characters_list", "characters_meta")}


@pytest.mark.parametrize(
    ("settings", "difference"),
    [
        ({"add_prefix_space": True}, "ids"),
        ({"add_bos_token": True}, "ids"),
        ({"pad_token": "<|endoftext|>"}, "pad token"),
        ({"chat_template": "{{ messages }}"}, "chat template"),
        ({"added_tokens_decoder": {50256: {"content": "<|endoftext|>", "lstrip": True}}}, "ids"),
        ({"chat_template": [{"name": "tool_use", "template": "{{ tools }}"}]}, "chat template 'tool_use'"),
        ({"model_max_length": 1024}, None),
    ],
)
def test_identity_is_gpt2_only_for_equivalent_behavior(real_124m, settings, difference):
    gpt2 = Tokenizer.find(real_124m, "openai")
    changed = Tokenizer(gpt2.files | {"tokenizer_config.json": json.dumps(settings).encode()}, "changed")
    assert (gpt2.identity, changed.identity == "gpt2") == ("gpt2", difference is None)
    assert difference in gpt2.describe_difference(changed) if difference else gpt2.describe_difference(changed) is None


def test_gpt2s_own_files_are_written_and_compared_without_parsing(real_124m, monkeypatch):
    monkeypatch.delattr("gpt2port.tokenizer.tokenizer.read_pipeline")
    gpt2 = Tokenizer.find(real_124m, "openai")
    directory = write_files(gpt2.build_files("hf"))
    reloaded = Tokenizer.find(directory)
    assert (gpt2.describe_difference(reloaded), reloaded.error_message, reloaded.size, reloaded.get_role_id("eos")) == (
        None,
        None,
        50257,
        50256,
    )
    assert reloaded.build_files("openai") == {
        name: (real_124m / name).read_bytes() for name in ("encoder.json", "vocab.bpe")
    }
    assert zoo.load_with_transformers(directory).encode("I am<|endoftext|>") == [40, 716, 50256]
    limited = reloaded.with_config_entries({"model_max_length": 64})
    assert (
        limited.size == 50257
        and json.loads(limited.build_files("hf")["tokenizer_config.json"])["model_max_length"] == 64
    )


@pytest.mark.parametrize("kind", ["bpe_old_files", "bpe_added_tokens", "wordpiece_cased", "characters_list"])
def test_bom_and_crlf_are_normalized(kind):
    source, original = build_tokenizers(kind)
    files = {name: b"\xef\xbb\xbf" + data.replace(b"\n", b"\r\n") for name, data in original.files.items()}
    actual = Tokenizer.find(write_files(files, "windows"))
    reloaded = zoo.load_with_transformers(write_files(actual.build_files("hf")))
    assert original.describe_difference(actual) is None
    assert all(reloaded.encode(text) == source.encode(text) for text in source.generate_texts(30))


@pytest.mark.parametrize(
    "kind", ["bpe_lowercase", "wordpiece", "sentencepiece_bpe", "characters_meta", "characters_list"]
)
def test_a_single_file_is_recognized_under_any_name(kind):
    source = zoo.save_tokenizer(kind, "source")
    (path,) = source.directory.iterdir()
    for name in (path.name, "mine.dat"):
        actual = Tokenizer.from_file(path := path.rename(path.with_name(name)))
        assert all(actual.encode(text) == source.encode(text) for text in source.generate_texts(20))


def test_token_added_after_vocabulary_padding_keeps_its_id():
    directory = zoo.save_tokenizer("bpe_pair", "source").directory
    (directory / "added_tokens.json").write_text('{"<user>": 384}')
    actual = Tokenizer.find(directory)
    assert (
        actual.encode("<user>")
        == zoo.load_with_transformers(write_files(actual.build_files("hf"))).encode("<user>")
        == [384]
    )


def test_standard_file_name_includes_its_siblings():
    source = zoo.save_tokenizer("bpe_old_files", "source")
    assert get_role_ids(Tokenizer.from_file(source.directory / "merges.txt")) == source.roles


@pytest.mark.parametrize("data", [b"", b"some words\n", b'{"n_head": 4}', b"GGUF\3\0\0\0", pickle.dumps({"step": 1})])
@pytest.mark.quick
def test_unrelated_file_is_not_a_tokenizer(data):
    Path("file").write_bytes(data)
    assert Tokenizer.from_file(Path("file")) is None


@pytest.mark.quick
def test_oversized_file_is_rejected_unread_and_a_model_is_skipped():
    for name, start in [("words.txt", b"a\n" * 300), ("model.safetensors", b"\x80\x02\0\0\0\0\0\0{")]:
        Path(name).write_bytes(start)
        os.truncate(name, 100 << 20)
    with expect_error("limit_exceeded", "words.txt", 100 << 20):
        Tokenizer.from_file(Path("words.txt"))
    assert Tokenizer.from_file(Path("model.safetensors")) is None


def test_character_table_round_trips_from_hf_to_nanogpt():
    _, actual = build_tokenizers("characters_list")
    through_hf = Tokenizer.find(write_files(actual.build_files("hf")))
    meta = pickle.loads(through_hf.build_files("nanogpt")["meta.pkl"])
    assert meta["itos"] == dict(enumerate(zoo.CHARACTERS)) and meta["vocab_size"] == len(zoo.CHARACTERS)
    assert meta["stoi"] == {character: token_id for token_id, character in enumerate(zoo.CHARACTERS)}
    assert build_tokenizers("bpe_pair", "bpe")[1].build_files("nanogpt") == {}
    with expect_error("tokenizer_error", "'Z'"):
        through_hf.encode("the Zoo")


@pytest.mark.quick
def test_no_code_runs_from_a_meta_pkl():
    class MaliciousObject:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    Path("meta.pkl").write_bytes(pickle.dumps({"stoi": MaliciousObject()}))
    assert ".mkdir" in Tokenizer.from_file(Path("meta.pkl")).error_message
    assert not Path("ran").exists()


@pytest.mark.parametrize(
    ("name", "data", "cause"),
    [
        ("vocab.json", b"{", "vocab.json"),
        ("vocab.json", b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("merges.txt", b"#version: 0.2\nq z\n", "'q z'"),
        ("added_tokens.json", b'{"<far>": 4000}', "4000"),
        ("tokenizer.json", b'{"model": {"type": "WordPiece"}}', "'vocab'"),
        ("tokenizer_config.json", b'{"tokenizer_class": "CpmTokenizer"}', "CpmTokenizer"),
        (
            "tokenizer.json",
            b'{"model": {"vocab": {"a": 0}}, "normalizer": {"type": "Precompiled", "precompiled_charsmap": null}}',
            "tokenizers",
        ),
        (
            "tokenizer.json",
            '{"model":{"vocab":{"a":0,"ä":1,"aä":2},"merges":["a ä"],"continuing_subword_prefix":"("}}'.encode(),
            "'a ä'",
        ),
    ],
)
def test_unusable_tokenizer_reports_its_error_and_is_still_exported(name, data, cause):
    directory = zoo.save_tokenizer("bpe_pair", "source").directory
    (directory / name).write_bytes(data)
    actual = Tokenizer.find(directory)
    assert cause in actual.error_message
    reloaded = Tokenizer.find(write_files(actual.build_files("openai")), "openai")
    expected_files = {path.name: path.read_bytes() for path in directory.iterdir()}
    assert parse_json_files(reloaded.build_files("hf")) == parse_json_files(expected_files)
    assert actual.describe_difference(reloaded) is None


@pytest.mark.parametrize("kind", ["bpe_added_tokens", "bpe_old_files", "wordpiece_cased", "characters_meta", "t5"])
def test_corrupt_files_give_an_error_message_and_no_exception(kind):
    _, valid = build_tokenizers(kind)
    rng, error_count = random.Random(0), 0
    for _ in range(60):
        name = rng.choice(sorted(valid.files))
        data = bytearray(valid.files[name])
        data[rng.randrange(min(len(data), 3000))] = rng.randrange(128)
        actual = Tokenizer(valid.files | {name: bytes(data)}, "corrupt")
        error_count += actual.error_message is not None
        assert set(actual.build_files("hf")) <= set(FILE_NAMES) and actual.identity != "gpt2"
    assert error_count


@pytest.mark.parametrize("has_default", [True, False])
def test_named_chat_templates_are_exported_without_their_subdirectory(has_default):
    directory = zoo.save_tokenizer("bpe_named_templates", "source").directory
    if not has_default:
        (directory / "chat_template.jinja").unlink()
    source, actual = zoo.load_with_transformers(directory), Tokenizer.find(directory)
    assert set(actual.paths) == {path for path in directory.rglob("*") if path.is_file()}
    assert zoo.load_with_transformers(write_files(actual.build_files("hf"))).chat_template == source.chat_template

    (directory / "additional_chat_templates/tool_use.jinja").write_text("changed")
    assert "chat template 'tool_use'" in actual.describe_difference(Tokenizer.find(directory))
    (directory / "tokenizer_config.json").write_text("{")
    with expect_error("tokenizer_error", "source", "tokenizer_config.json"):
        Tokenizer.find(directory)


@pytest.mark.parametrize("kind", ["bpe_pair", "bpe_without_end_token", "bpe_old_files", "wordpiece", "wordpiece_cased"])
def test_unrelated_tokenizer_model_does_not_override_the_written_files(kind):
    source, actual = build_tokenizers(kind)
    directory = write_files(actual.build_files("hf", other_names=["tokenizer.model"]) | {"tokenizer.model": b"mine"})
    reloaded, reopened = zoo.load_with_transformers(directory), Tokenizer.find(directory)
    assert all(reloaded.encode(text) == source.encode(text) for text in source.generate_texts(30))
    assert actual.describe_difference(reopened) is None and "tokenizer.model" not in reopened.files


@pytest.mark.quick
@pytest.mark.parametrize(
    ("old", "unrelated"),
    [
        ("vocab.json merges.txt added_tokens.json", "vocab.txt tokenizer.model spiece.model meta.pkl run/vocab.json"),
        ("tokenizer.json", "spiece.model encoder.json"),
        ("chat_template.jinja additional_chat_templates/rag.jinja", "additional_chat_templates/notes.txt"),
        ("tokenizer_config.json", "vocab.txt tokenizer.model"),
    ],
)
def test_only_the_old_tokenizers_files_are_to_be_replaced(old, unrelated):
    assert list_files_to_replace(f"{old} {unrelated}".split(), "hf") == old.split()


@pytest.mark.quick
def test_a_vocab_txt_is_to_be_replaced_only_if_its_contents_are_berts():
    assert list_files_to_replace(["vocab.txt"], "hf", lambda name: b"[PAD]\n[UNK]\nthe\n") == ["vocab.txt"]
    assert list_files_to_replace(["vocab.txt"], "hf", lambda name: b"apple\npear\n") == []


def test_transformers_4_gets_no_token_type_ids_from_a_generic_tokenizer():
    packages = os.environ.get("GPT2PORT_TEST_FRAMEWORKS") or peers.skip_missing_dependency(
        "transformers 4 (GPT2PORT_TEST_FRAMEWORKS)"
    )
    _, tokenizer = build_tokenizers("characters_list")
    write_files(tokenizer.build_files("hf"))
    code = "from transformers import PreTrainedTokenizerFast as T; print(*T.from_pretrained('out')('the'))"
    environment = os.environ | {"PYTHONPATH": packages, "USE_TORCH": "0", "USE_TF": "0", "USE_FLAX": "0"}
    output = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)
    assert output.split() == ["input_ids", "attention_mask"]


@pytest.mark.quick
def test_model_input_names_of_the_source_are_kept():
    config = {"model_input_names": ["input_ids"]}
    tokenizer = Tokenizer({"characters.json": b'["a"]', "tokenizer_config.json": json.dumps(config).encode()}, "source")
    assert json.loads(tokenizer.build_files("hf")["tokenizer_config.json"]).items() >= config.items()


@pytest.mark.parametrize(
    ("name", "is_itos"), [("stoi.json", False), ("itos.json", True), ("vocab.json", False), ("characters.json", True)]
)
def test_json_dict_of_characters_is_a_character_table(name, is_itos):
    itos = dict(reversed(list(enumerate(["<eos>", *zoo.CHARACTERS]))))
    stoi = {text: token_id for token_id, text in itos.items()}
    directory = write_files({name: json.dumps(itos if is_itos else stoi).encode()}, "source")
    tokenizer = Tokenizer.find(directory)
    reloaded = zoo.load_with_transformers(write_files(tokenizer.build_files("hf")))
    expected = [*map(stoi.get, "the 2 fox"), 0]
    assert tokenizer.encode("the 2 fox<eos>") == reloaded.encode("the 2 fox<eos>") == expected
    assert tokenizer.paths == (directory / name,)


@pytest.mark.quick
def test_characters_for_a_custom_class_keep_their_file_name():
    files = {"vocab.json": b'{"a": 0, "b": 1}', "tokenizer_config.json": b'{"tokenizer_class": "CharacterTokenizer"}'}
    assert Tokenizer.find(write_files(files)).files == files


@pytest.mark.quick
@pytest.mark.parametrize("table", [{"a": 0, "Ġ": 1}, {"a": 0, "ab": 1}, {"<pad>": 0}, {"a": False}])
def test_other_vocab_json_still_requires_merges(table):
    directory = write_files({"vocab.json": json.dumps(table).encode()})
    assert "merges.txt" in Tokenizer.find(directory).error_message


def test_gap_in_a_character_table_keeps_the_ids():
    stoi = {"a": 1, "b": 2, "é": 5}
    tokenizer = Tokenizer.find(write_files({"stoi.json": json.dumps(stoi).encode(), "itos.json": b"{}"}, "source"))
    reloaded = zoo.load_with_transformers(write_files(tokenizer.build_files("hf")))
    assert tokenizer.encode("béa") == reloaded.encode("béa") == [2, 5, 1]
    assert (tokenizer.size, tokenizer.decode([0, 1])) == (6, "<|0|>a")


@pytest.mark.quick
def test_unpickled_tokenizer_recomputes_its_cached_properties():
    tokenizer = Tokenizer({"characters.json": b'["a", "b"]'}, "source")
    vars(tokenizer)["pipeline"] = "of another version"
    assert pickle.loads(pickle.dumps(tokenizer)).encode("ba") == [1, 0]


def test_trailing_spaces_in_merges_are_ignored():
    source = zoo.save_tokenizer("bpe_pair", "source")
    merges = source.directory / "merges.txt"
    merges.write_bytes(merges.read_bytes().replace(b"\n", b" \n"))
    reloaded = zoo.load_with_transformers(write_files(Tokenizer.find(source.directory).build_files("hf")))
    assert reloaded.encode("the quick fox") == source.encode("the quick fox")
