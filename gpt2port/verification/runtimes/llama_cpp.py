"""Runs a GGUF in a private llama-server, the only llama.cpp program that takes token ids and returns scores."""

import os
import re
import secrets
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np

from gpt2port.export.chat_template import SAMPLE_CHATS, build_messages, describe_prompt_difference, render_chats
from gpt2port.tokenizer import Tokenizer
from gpt2port.verification.runtimes.expected import Comparison, ExpectedOutputs, compare_error
from gpt2port.verification.runtimes.local_server import HOST, run_command, run_server, send_json

# Tolerances for a log-probability, as a fraction of the logits' standard deviation. On 124M, the error is 0.0002
# in float32, 0.003 in bfloat16, 0.09 in Q8_0 and 0.4 in Q4_K_M, since llama.cpp rounds the activations too. One
# transposed matrix in a late layer also gives 0.09, so only the first limit shows that a file is right.
_FLOAT32_TOLERANCE = 0.005
QUANTIZED_TOLERANCE = 1.0
_TOP_K = 20  # the likeliest tokens that are compared at each position
_MIN_LOGPROB = -80.0  # the server takes the logarithm of a float32 probability, which ends near here
_STOP_NAME = re.compile(r"<.+>|\[(PAD|EOS|EOT)\]")
_WORD_PIECE = 3  # llama.cpp's number for that kind of vocabulary
_SERVER_OPTIONS = (
    f"--host {HOST} --port 0 --no-webui --parallel 1 --no-warmup --device none"
    " --cache-type-k f32 --cache-type-v f32 --flash-attn off"  # round as little as it can
)


@dataclass
class Server:
    port: int
    key: str
    n_vocab: int

    def send_request(self, route: str, **body: Any) -> Any:
        return send_json(self.port, route, body, Authorization=f"Bearer {self.key}")

    def encode(self, text: str) -> list[int]:
        return self.send_request("/tokenize", content=text, add_special=True, parse_special=True)["tokens"]

    def decode_token(self, token: int) -> str:
        return self.send_request("/detokenize", tokens=[token])["content"]

    def predict(self, ids: list[int], **options: Any) -> Any:
        """Run the model on `ids`. The logit bias selects the emitted token, and does not affect the reported scores."""
        bias = [[token, 1e9] for token in self._decodable_tokens]
        return self.send_request("/completion", prompt=ids, n_predict=1, temperature=0, logit_bias=bias, **options)

    @cached_property
    def _decodable_tokens(self) -> list[int]:
        """Some tokens that are safe to emit. The server fails on one that is only part of a character."""
        decodable = (token for token in range(self.n_vocab) if "\ufffd" not in self.decode_token(token))
        return list(islice(decodable, 16))  # more than a model has stop ids


def get_version() -> str:
    match = re.search(r"version: (.+)", run_command(["llama-server", "--version"], _build_environment()))
    return f"build {match[1].strip()}" if match else "of an unknown build"


def run_model(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    with start_server(path, expected.config.n_vocab) as server:
        error = _measure_rms_error(server, expected)
        comparisons = [_compare_prompts(server, expected)] if expected.samples else []
        comparisons.append(_compare_stop_ids(server, expected))
        if expected.tokenizer and "default" in expected.chat_templates:
            comparisons.append(_compare_chats(server, expected.tokenizer))

    limit, context = _FLOAT32_TOLERANCE * expected.logit_std, ""
    if limit < error <= QUANTIZED_TOLERANCE * expected.logit_std:  # in float32, llama.cpp rounds no activations
        context = f" once llama-quantize widens it to float32, and {error:.1e} as it is"
        with tempfile.TemporaryDirectory() as directory:
            copy = Path(directory, "float32.gguf")
            command = ["llama-quantize", "--allow-requantize", str(path.absolute()), str(copy), "F32"]
            run_command(command, _build_environment())
            with start_server(copy, expected.config.n_vocab) as server:
                error = _measure_rms_error(server, expected)
    return [compare_error("log-probabilities", error, limit, context), *comparisons]


def _compare_chats(server: Server, tokenizer: Tokenizer) -> Comparison:
    """Compare the prompt of each sample chat that transformers renders. The template may print the time.

    If the template omits system messages, llama-server moves them into the user's, so that chat is not compared.
    """
    renderings = zip(SAMPLE_CHATS, render_chats(tokenizer, SAMPLE_CHATS), strict=True)
    chats = [chat for chat, (prompt, *_) in renderings if prompt and dict(chat).get("system", "") in prompt]
    start_time = time.time()
    prompts = [server.send_request("/apply-template", messages=build_messages(chat))["prompt"] for chat in chats]
    for timestamp in (start_time, time.time()):
        expected = [item.prompt or "" for item in render_chats(tokenizer, chats, timestamp)]
        if prompts == expected:
            return Comparison(True, f"the same prompts for {len(chats)} chats")
    return Comparison(False, describe_prompt_difference("".join(prompts), "".join(expected)))


def _compare_prompts(server: Server, expected: ExpectedOutputs) -> Comparison:
    """Compare each sample's ids with those that `generate` uses, which have no closing token."""
    closing_count = len(expected.closing_ids)
    if not closing_count:
        return expected.compare_samples(server.encode)
    if server.send_request("/v1/models")["data"][0]["meta"]["vocab_type"] == _WORD_PIECE:  # it always adds [SEP]
        is_match, detail = expected.compare_samples(server.encode)
        closing_token = server.decode_token(expected.closing_ids[0])
        return Comparison(is_match, f"{detail}, with the closing {closing_token} that it always adds")
    prompts = {text: ids[:-closing_count] for text, ids in expected.samples.items()}
    return replace(expected, samples=prompts).compare_samples(server.encode)


def _measure_rms_error(server: Server, expected: ExpectedOutputs) -> float:
    """Return the RMS error of the top tokens' log-probabilities, which a near tie does not affect."""
    errors = []
    for position in range(min(len(expected.logits), expected.config.n_ctx - 1)):  # the server needs one free position
        expected_row = expected.compute_logprobs(position)
        response = server.predict(expected.ids[: position + 1], n_probs=_TOP_K)
        for candidate in response["completion_probabilities"][0]["top_logprobs"]:
            errors.append(max(candidate["logprob"], _MIN_LOGPROB) - max(expected_row[candidate["id"]], _MIN_LOGPROB))
    return float(np.sqrt(np.mean(np.square(errors))))


def _compare_stop_ids(server: Server, expected: ExpectedOutputs) -> Comparison:
    # To ignore its stop ids, the server gives each a bias of minus infinity, which its response lists as null.
    response = server.predict(expected.ids[:1], ignore_eos=True)
    stop_ids = [entry["token"] for entry in response["generation_settings"]["logit_bias"] if entry["bias"] is None]
    # llama.cpp also stops at tokens with names such as <|endoftext|> and [PAD], whatever a file says.
    extra_stops = {token: server.decode_token(token) for token in stop_ids if token not in expected.stop_ids}
    unavoidable = {token: name for token, name in extra_stops.items() if _STOP_NAME.fullmatch(name)}
    if not expected.stop_ids:  # llama.cpp needs one, so the file names the byte FF, which is no character
        unavoidable |= {token: "stray byte" for token, name in extra_stops.items() if name == "\ufffd"}
    is_match, detail = expected.compare_stop_ids(set(stop_ids) - unavoidable.keys())
    if unavoidable:
        detail += f", apart from its own {' '.join(unavoidable.values())}"
    return Comparison(is_match, detail)


@contextmanager
def start_server(path: Path, n_vocab: int) -> Iterator[Server]:
    """Start llama-server on a free port, with an API key that excludes the machine's other users."""
    key = secrets.token_hex()
    command = ["llama-server", "--model", str(path), *_SERVER_OPTIONS.split()]
    with tempfile.TemporaryDirectory() as directory:
        log = Path(directory, "log")
        with run_server(command, _build_environment(LLAMA_API_KEY=key), log, has_children=False) as port:
            yield Server(port, key, n_vocab)


def _build_environment(**added: str) -> dict[str, str]:
    """Return the environment without LLAMA_* variables, which could add an adapter, a download or tools."""
    return {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")} | added
