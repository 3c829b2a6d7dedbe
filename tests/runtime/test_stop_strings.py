"""`stop` truncates the text at the index that `str.find` returns, for any tokenization."""

import random

import pytest
import torch

import gpt2port
import tokenizer_zoo as zoo
from gpt2port.runtime.generation import complete


class ScriptedTextModel(torch.nn.Module):
    """Generates `chunks` as the ids 1, 2, ... after the prompt [0]. It also serves as the tokenizer."""

    def __init__(self, chunks):
        super().__init__()
        self.chunks = [b"ab", *chunks, b""]

    def forward(self, idx):
        return torch.nn.functional.one_hot(idx + 1, len(self.chunks)).float()

    def decode(self, ids):
        return b"".join(self.chunks[token] for token in ids).decode(errors="replace")


@pytest.mark.quick
def test_text_is_truncated_at_the_first_stop_string_which_is_never_streamed():
    stopped_count = 0
    for seed in range(400):
        rng = random.Random(seed)
        text = "".join(rng.choices("aab🙂é", k=14))
        stops = ["".join(rng.choices("ab🙂é", k=rng.randint(1, 4))) for _ in range(rng.randint(1, 3))]
        data = text.encode()
        boundaries = sorted(rng.sample(range(1, len(data)), rng.randint(0, 13)))
        model = ScriptedTextModel(
            [data[start:end] for start, end in zip([0, *boundaries], [*boundaries, None], strict=True)]
        )
        count = len(boundaries) + 1
        limit, eos_id = rng.choice([(count, None), (count + 5, count + 1)])

        chunks, ids = [], []
        callbacks = {"on_text": lambda _, x, to=chunks: to.append(x), "on_token": lambda _, x, to=ids: to.append(x)}
        (row,) = complete(model, [[0]], limit, eos_id=eos_id, stop=stops, tokenizer=model, **callbacks)

        expected = text[: min((text + stop).index(stop) if stop in text else len(text) for stop in stops)]
        assert row.text == "".join(chunks) == expected
        assert text[len(expected) :].startswith(row.stop) if expected != text else row.stop is None
        complete_counts = [n for n in range(count + 1) if expected.startswith(model.decode(range(1, n + 1)))]
        assert row.ids == ids == list(range(1, complete_counts[-1] + 1))
        assert len(row.logprobs) == len(ids)
        assert row.reached_eos == (eos_id is not None and expected == text)
        stopped_count += expected != text
    assert 100 < stopped_count < 350


@pytest.mark.quick
def test_prompt_ending_inside_a_character_is_not_repeated():
    model = ScriptedTextModel([b" \xe2\x80", b"\x9chi", b" there"])
    assert complete(model, [[0, 1]], 2, stop=" ", tokenizer=model)[0].text == "\N{LEFT DOUBLE QUOTATION MARK}hi"


@pytest.mark.quick
def test_no_forward_pass_runs_after_the_stop_string():
    model, calls = ScriptedTextModel([b"x", b"y", b"z", b"w"]), []
    model.register_forward_hook(lambda *_: calls.append(1))
    assert gpt2port.generate(model, [[0]], 4, stop="yz", tokenizer=model).tolist() == [[0, 1]]
    assert len(calls) == 3


class ScriptedIdModel(torch.nn.Module):
    """Predicts `ids[i + 1]` at position i."""

    def __init__(self, ids):
        super().__init__()
        self.ids = torch.tensor(ids)

    def forward(self, idx):
        return 50.0 * torch.nn.functional.one_hot(self.ids[1 : idx.shape[1] + 1], 1000).expand(len(idx), -1, -1)


@pytest.mark.parametrize("num_beams", [1, 2])
@pytest.mark.parametrize("prompt", ["天龍鳳凰", "the 天龍鳳🙂", "the 天龍鳳é", "the"])
def test_byte_fallback_characters_decode_after_any_prompt(prompt, num_beams):
    tokenizer = zoo.save_tokenizer("llama", "source")
    ids, all_ids = tokenizer.encode_prompt(prompt), tokenizer.encode_prompt(prompt + "麒麟\nthe fox")
    (row,) = complete(
        ScriptedIdModel(all_ids), [ids], len(all_ids) - len(ids), stop="\n", tokenizer=tokenizer, num_beams=num_beams
    )
    assert (row.text, row.stop) == ("麒麟", "\n")


@pytest.mark.parametrize("num_beams", [1, 2])
def test_incomplete_character_does_not_corrupt_its_neighbors(num_beams):
    tokenizer = zoo.save_tokenizer("llama", "source")
    all_ids, start = tokenizer.encode_prompt("the 天龍鳳凰麒麟\nthe fox"), len(tokenizer.encode_prompt("the 天龍鳳凰"))

    def generate_text(prompt_length, count):
        options = {"stop": "\n", "tokenizer": tokenizer, "num_beams": num_beams}
        return complete(ScriptedIdModel(all_ids), [all_ids[:prompt_length]], count, **options)[0].text

    assert [generate_text(start + offset, len(all_ids) - start - offset) for offset in (1, 2)] == ["麒麟", "麒麟"]
    assert [generate_text(start, count) for count in (1, 3, 4)] == ["\ufffd", "麒", "麒\ufffd"]
