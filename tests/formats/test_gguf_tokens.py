"""A GGUF's tokenizer and stop ids, checked with llama.cpp."""

import ast
import json
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import peers
import tokenizer_zoo as zoo
from assertions import assert_has_note, expect_error
from gpt2port.formats import gguf
from gpt2port.formats.container import Contents
from gpt2port.formats.conversion_metadata import ConversionMetadata
from gpt2port.formats.gguf import header, tokenizer_metadata
from gpt2port.tensors import File, InMemoryTensor
from gpt2port.tokenizer import SpecialIds, Tokenizer

PATH = Path("model.gguf")
SUPPORTED_KINDS = [kind for kind in zoo.KINDS if kind not in zoo.UNSUPPORTED_BY_GGUF]
HIDDEN_SIZE = 32


def build_tokenizer(kind):
    source = zoo.save_tokenizer(kind, "source")
    tokenizer = Tokenizer.find(source.directory).with_class(source.config.get("tokenizer_class"))
    stop = (source.roles["eos"],) if "eos" in source.roles else ()
    return source, tokenizer, SpecialIds(stop, source.roles.get("bos"), source.roles.get("pad"))


def write_gguf(tokenizer, vocab_size, special_ids, output_ids=()):
    """Write a model whose token after position i is `output_ids[i]`, for any prompt. Return the notes."""
    notes = tokenizer_metadata.check_tokenizer(tokenizer, vocab_size, special_ids)
    lm_head = np.zeros((vocab_size, HIDDEN_SIZE))
    for position, token_id in enumerate(output_ids):
        lm_head[token_id, position] = 1
    arrays = {"token_embd.weight": np.zeros((vocab_size, HIDDEN_SIZE)), "output.weight": lm_head}
    arrays["position_embd.weight"] = np.eye(256, HIDDEN_SIZE)
    for name in ("output_norm", "blk.0.attn_norm", "blk.0.ffn_norm"):
        arrays |= {f"{name}.weight": np.ones(HIDDEN_SIZE), f"{name}.bias": np.zeros(HIDDEN_SIZE)}
    for name, size in {
        "attn_qkv": 3 * HIDDEN_SIZE,
        "attn_output": HIDDEN_SIZE,
        "ffn_up": HIDDEN_SIZE,
        "ffn_down": HIDDEN_SIZE,
    }.items():
        arrays |= {f"blk.0.{name}.weight": np.zeros((size, HIDDEN_SIZE)), f"blk.0.{name}.bias": np.zeros(size)}
    sizes = {
        "context_length": 256,
        "embedding_length": HIDDEN_SIZE,
        "feed_forward_length": HIDDEN_SIZE,
        "block_count": 1,
    }
    sizes |= {"attention.head_count": 1, "attention.layer_norm_epsilon": 1e-5}
    metadata = {"general.architecture": "gpt2", **{f"gpt2.{key}": value for key, value in sizes.items()}}
    tensors = {name: InMemoryTensor(array.astype("f4")) for name, array in arrays.items()}
    contents = Contents(
        tensors,
        metadata,
        conversion_metadata=ConversionMetadata("gguf", {}),
        tokenizer=tokenizer,
        special_ids=special_ids,
    )
    gguf.write(PATH, contents, lambda size: None)
    return notes


def run_llama_cpp(program, *arguments):
    command = [peers.require_program(f"llama-{program}"), "-m", str(PATH), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, check=True, stdin=subprocess.DEVNULL, timeout=60)


def tokenize_with_llama_cpp(text):
    Path("prompt").write_bytes(text.encode())
    return json.loads(run_llama_cpp("tokenize", "-f", "prompt", "--ids", "--no-escape", "--log-disable").stdout)


def get_llama_cpp_stop_ids():
    log = run_llama_cpp("tokenize", "-p", "a").stderr.decode(errors="replace")
    return set(map(int, re.findall(r"EOG token += (\d+)", log)))


def rewrite_metadata(edit):
    """Apply `edit` to the metadata, as a program that rewrites the header would."""
    metadata, infos, start = header.parse_header(File(PATH))
    metadata = {"general.name": "edited", **metadata}
    edit(metadata)
    if "tokenizer.ggml.precompiled_charsmap" in metadata:
        metadata["tokenizer.ggml.precompiled_charsmap"] = bytes(metadata["tokenizer.ggml.precompiled_charsmap"])
    PATH.write_bytes(header.encode_header(header.encode_metadata(metadata), infos) + PATH.read_bytes()[start:])


def read_tokenizer_from_entries():
    """Return the tokenizer that gpt2port builds from llama.cpp's keys alone."""
    metadata, _, _ = header.parse_header(File(PATH))
    entries = {key: metadata[key] for key in metadata if not key.startswith("gpt2port.")}
    return tokenizer_metadata.pop_tokenizer(entries, PATH)[0]


@pytest.mark.parametrize("kind", SUPPORTED_KINDS)
def test_llama_cpp_token_ids_match_the_source(kind):
    source, tokenizer, special_ids = build_tokenizer(kind)
    write_gguf(tokenizer, source.size + 3, special_ids)
    # llama.cpp's WordPiece always appends [SEP] to a prompt.
    expected = source.encode if kind.startswith("wordpiece") else source.encode_prompt
    emulated = read_tokenizer_from_entries()
    # llama-tokenize adds no token at either end unless the file asks for a BOS. llama-simple prints what it runs.
    output = run_llama_cpp("simple", "-n", 1, "the fox").stdout.decode()
    assert ("[SEP]" in output, "</s>" in output) == (kind.startswith("wordpiece"), False)
    for text in [*source.generate_texts(3), "".join(source.generate_texts(150, seed=1))]:
        assert tokenize_with_llama_cpp(text) == expected(text) == emulated.encode(text), text
    assert tokenizer_metadata.find_tokenizer_mismatch(PATH, tokenizer, special_ids) is None


@pytest.mark.parametrize("kind", SUPPORTED_KINDS)
def test_tokenizer_files_round_trip(kind):
    source, tokenizer, special_ids = build_tokenizer(kind)
    write_gguf(tokenizer, source.size, special_ids)
    restored = gguf.read(PATH)
    assert (restored.tokenizer.files, restored.special_ids) == (tokenizer.files, special_ids)
    assert restored.checksums and not any("tokenizer" in key for key in restored.metadata)


@pytest.mark.parametrize("mask_tokens", [["[MASK]"], []])
def test_wordpiece_smaller_than_llama_cpps_default_ids_loads(mask_tokens):
    vocabulary = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", *mask_tokens]
    write_gguf(Tokenizer({"vocab.txt": "\n".join(vocabulary).encode()}, "test"), len(vocabulary), SpecialIds())
    assert tokenize_with_llama_cpp("b a") == [2, 5, 4, 3]


def test_bpe_smaller_than_llama_cpps_default_ids_loads():
    vocabulary = {"<|endoftext|>": 0, "a": 1, "c": 2, "ac": 3, "Ċ": 4}
    files = {"vocab.json": json.dumps(vocabulary).encode(), "merges.txt": b"a c\n"}
    write_gguf(Tokenizer(files, "test"), len(vocabulary), SpecialIds(stop=(0,)))
    assert tokenize_with_llama_cpp("cac") == [2, 3]


def test_error_quotes_a_text_with_different_ids():
    source, tokenizer, special_ids = build_tokenizer("llama")
    with expect_error("tokenizer_error") as caught:
        tokenizer_metadata.check_tokenizer(tokenizer, source.size, special_ids)
    match = re.search(r"""llama.cpp, (['"].+['"]) [a-z ]+ (\[.*\]),[a-z ]+(\[.*\])""", str(caught.value))
    text, actual_ids, expected_ids = map(ast.literal_eval, match.groups())
    assert source.encode_prompt(text) == expected_ids != actual_ids


@pytest.mark.parametrize(("kind", "cause"), zoo.UNSUPPORTED_BY_GGUF.items())
def test_tokenizer_that_llama_cpp_cannot_reproduce_is_rejected(kind, cause):
    source, tokenizer, special_ids = build_tokenizer(kind)
    with expect_error("tokenizer_error", "GGUF", cause):
        tokenizer_metadata.check_tokenizer(tokenizer, source.size, special_ids)


def test_missing_unusable_or_too_large_tokenizer_is_rejected():
    source, tokenizer, special_ids = build_tokenizer("bpe_pair")
    broken = Tokenizer(tokenizer.files | {"vocab.json": b"{"}, "broken")
    for candidate, cause in [(None, "GGUF"), (broken, "vocab.json"), (tokenizer, source.size - 1)]:
        with expect_error("tokenizer_error", cause):
            tokenizer_metadata.check_tokenizer(candidate, source.size - 1, special_ids)


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        ("bpe_added_tokens", " the gpt2port 你好"),
        ("wordpiece", " 世 界 quick foxing"),
        ("characters_meta", " the\n\\fox 你好"),
        ("sentencepiece_bpe", " the 🙂 fox"),
        ("t5", " the quick fox"),
    ],
)
@pytest.mark.parametrize("stop_index", [0, 1])
def test_llama_cpp_decodes_the_text_and_stops_at_each_stop_id(kind, text, stop_index):
    source, tokenizer, special_ids = build_tokenizer(kind)
    stop_ids = (
        *tokenizer.encode_without_post_processor("!")[-1:],
        *tokenizer.encode_without_post_processor(",")[-1:],
        *special_ids.stop,
    )
    output_ids = tokenizer.encode_without_post_processor(
        text.removeprefix(" ") if "▁" in tokenizer.pipeline.ids else text
    )
    prompt_length = len(source.encode("a") if kind == "wordpiece" else source.encode_prompt("a"))
    write_gguf(
        tokenizer,
        source.size,
        SpecialIds(stop_ids),
        [*output_ids[:1] * (prompt_length - 1), *output_ids, stop_ids[stop_index], *output_ids[:2]],
    )
    assert run_llama_cpp("simple", "-n", 30, "a").stdout.decode().removesuffix("\n").endswith(text)
    assert get_llama_cpp_stop_ids() == set(stop_ids) and gguf.read(PATH).special_ids.stop == stop_ids


def test_six_stop_ids_fit_and_seven_are_rejected():
    source, tokenizer, _ = build_tokenizer("characters_meta")
    write_gguf(tokenizer, source.size, SpecialIds(stop=(9, 8, 7, 6, 5, 4)))
    assert get_llama_cpp_stop_ids() == {4, 5, 6, 7, 8, 9}
    with expect_error("incompatible_target", 7, 6, "eos_token_id"):
        tokenizer_metadata.check_tokenizer(tokenizer, source.size, SpecialIds(stop=tuple(range(7))))


def test_character_model_with_no_stop_id_never_stops():
    source, tokenizer, _ = build_tokenizer("characters_meta")
    write_gguf(tokenizer, source.size, SpecialIds(), range(20))
    assert get_llama_cpp_stop_ids() == set()
    assert run_llama_cpp("simple", "-n", 20, "a").stdout.decode() == "a" + source.decode(range(20)) + "\n"


def test_bpe_model_without_stop_id_stops_only_at_an_invalid_utf8_byte():
    source, tokenizer, _ = build_tokenizer("bpe_without_end_token")
    (note,) = write_gguf(tokenizer, source.size, SpecialIds())
    assert get_llama_cpp_stop_ids() == {json.loads((source.directory / "vocab.json").read_bytes())["ÿ"]}
    assert_has_note([note], "extra_stop_id", "FF")
    assert gguf.read(PATH).special_ids == SpecialIds()


def test_builtin_stop_token_of_llama_cpp_is_rejected_unless_configured():
    source, tokenizer, special_ids = build_tokenizer("bpe_pair")
    tokenizer = tokenizer.with_added_tokens(["<|end|>", "<PAD>"], source.size)
    with expect_error("incompatible_target", "<|end|>", source.size, "eos_token_id"):
        tokenizer_metadata.check_tokenizer(tokenizer, tokenizer.size, special_ids)
    (note,) = write_gguf(tokenizer, tokenizer.size, SpecialIds(stop=(source.size,)))
    assert get_llama_cpp_stop_ids() == {source.size, 0}
    assert_has_note([note], "extra_stop_id", 0, "<|endoftext|>")


def test_gpt2_tokenizer_is_not_embedded(real_124m):
    special_ids = SpecialIds((50256,), 50256)
    gpt2 = Tokenizer.find(real_124m, "openai")
    assert write_gguf(gpt2, 50304, special_ids) == [] and b"gpt2port.tokenizer" not in PATH.read_bytes()
    restored = gguf.read(PATH)
    assert (restored.tokenizer.identity, restored.special_ids, get_llama_cpp_stop_ids()) == (
        "gpt2",
        special_ids,
        {50256},
    )
    assert tokenizer_metadata.find_tokenizer_mismatch(PATH, gpt2, special_ids) is None


@pytest.mark.parametrize(
    ("key", "value", "expected_text"),
    [
        ("tokenizer.ggml.eos_token_id", 40, "40"),
        ("tokenizer.ggml.add_bos_token", True, "ids"),
        ("tokenizer.ggml.merges", [], "ids"),
        ("tokenizer.chat_template", "{{ messages }}", "chat template"),
    ],
)
def test_edited_entries_override_the_embedded_tokenizer(key, value, expected_text):
    source, tokenizer, special_ids = build_tokenizer("bpe_added_tokens")
    write_gguf(tokenizer, source.size, special_ids)
    rewrite_metadata(lambda metadata: metadata.update({key: value}))
    assert expected_text in tokenizer_metadata.find_tokenizer_mismatch(PATH, tokenizer, special_ids)
    restored = gguf.read(PATH)
    assert restored.tokenizer.files != tokenizer.files and restored.special_ids.stop == (40 if value == 40 else 0,)


@pytest.mark.parametrize("kind", SUPPORTED_KINDS)
def test_gguf_with_only_llama_cpps_keys_opens(kind):
    source, tokenizer, special_ids = build_tokenizer(kind)
    write_gguf(tokenizer, source.size, special_ids)
    Path("hf").mkdir()
    for name, data in read_tokenizer_from_entries().build_files("hf").items():
        Path("hf", name).write_bytes(data)
    restored = zoo.load_with_transformers("hf")
    assert all(restored.encode_prompt(text) == source.encode_prompt(text) for text in source.generate_texts(50))
    expected_template = source.chat_template
    if kind == "bpe_named_templates":  # llama.cpp's copy binds `tools` to transformers' default of None
        binding = "{% set tools = tools if tools else none %}\n"
        expected_template = expected_template | {"tool_use": binding + expected_template["tool_use"]}
    assert restored.chat_template == expected_template


def test_no_key_disables_the_sep_suffix_of_llama_cpp_wordpiece():
    """If this fails, a newer llama.cpp has such a key, and gpt2port should write it."""
    source, tokenizer, special_ids = build_tokenizer("wordpiece")
    write_gguf(tokenizer, source.size, special_ids)
    flags = {f"tokenizer.ggml.add_{role}_token": False for role in ("bos", "eos", "sep")}
    rewrite_metadata(lambda metadata: metadata.update(flags))
    assert run_llama_cpp("simple", "-n", 1, "你好").stdout.decode().startswith("[CLS] 你 好[SEP]")


def test_unigram_file_with_default_add_eos_token_is_a_mismatch():
    source, tokenizer, special_ids = build_tokenizer("sentencepiece_unigram")
    write_gguf(tokenizer, source.size, special_ids)
    rewrite_metadata(lambda metadata: metadata.pop("tokenizer.ggml.add_eos_token"))
    assert "the fox</s>" in run_llama_cpp("simple", "-n", 1, "the fox").stdout.decode()
    assert "ids" in tokenizer_metadata.find_tokenizer_mismatch(PATH, tokenizer, special_ids)


def test_cased_setting_over_an_uncased_vocabulary_runs():
    """As in bert-base-chinese."""
    directory = zoo.save_tokenizer("wordpiece", "source").directory
    (directory / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer", "do_lower_case": false}')
    source = zoo.load_with_transformers(directory)
    notes = write_gguf(Tokenizer.find(directory), source.size, SpecialIds(stop=(source.roles["sep"],)))
    assert tokenize_with_llama_cpp("你好世界 the quick fox!") == source.encode("你好世界 the quick fox!")
    assert get_llama_cpp_stop_ids() == {source.roles["sep"]}
    assert_has_note(notes, "capitals_lowercased")


@pytest.mark.quick
def test_korean_wordpiece_vocabulary_is_rejected():
    letters = [chr(code) for code in [*range(0x1100, 0x1113), *range(0x1161, 0x1176)]]
    Path("vocab.txt").write_text("\n".join(["[UNK]", "[CLS]", "[SEP]", *letters]), encoding="utf-8")
    with expect_error("tokenizer_error", "Korean"):
        tokenizer_metadata.check_tokenizer(Tokenizer.from_file(Path("vocab.txt")), 100, SpecialIds())


@pytest.mark.parametrize("adds_bos", [False, True])
def test_character_model_saved_by_transformers_runs(adds_bos):
    library = peers.require_module("tokenizers")
    backend = library.Tokenizer(library.models.BPE({c: i for i, c in enumerate(zoo.CHARACTERS)}, []))
    backend.decoder = library.decoders.Fuse()
    peers.require_module("transformers").PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<go>", eos_token="<stop>", add_bos_token=adds_bos
    ).save_pretrained("source")
    source = zoo.load_with_transformers("source")
    write_gguf(Tokenizer.find(source.directory), source.size, SpecialIds(stop=(source.roles["eos"],)))
    assert tokenize_with_llama_cpp(" the  fox\n<stop> 你好") == source.encode(" the  fox\n<stop> 你好")
    assert get_llama_cpp_stop_ids() == {source.roles["eos"]}
