"""Runs a Modelfile in a private Ollama server, which has its own home, models and port, and no cloud features.

Ollama takes only text and gives only text, so it is judged on its greedy continuation of a prompt.
"""

import os
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from gpt2port.errors import VerificationError
from gpt2port.export.chat_template import Chat, build_messages, describe_prompt_difference, render_chats
from gpt2port.export.ollama import MODELFILE
from gpt2port.tokenizer import Tokenizer
from gpt2port.tokenizer.comparison import build_sample_texts
from gpt2port.utils.arguments import format_option
from gpt2port.utils.files import decode_text
from gpt2port.verification.runtimes.expected import Comparison, ExpectedOutputs, compare_error
from gpt2port.verification.runtimes.llama_cpp import QUANTIZED_TOLERANCE
from gpt2port.verification.runtimes.local_server import HOST, run_command, run_server, send_json

# Tolerances for a log-probability, as a fraction of the logits' standard deviation. On 124M, the error is 0.0003
# in float32 and float16, 0.002 in bfloat16 and 0.07 in Q8_0, since Ollama rounds its cache and the activations.
_TOLERANCES = {0: 0.005, 1: 0.01, 32: 0.05}  # by general.file_type: float32, float16 and bfloat16
_TOP_K = 5  # the likeliest tokens that are compared at each position
_MODEL_NAME = "proof"
_STOP = "<stop>"  # in place of a token's text
_OPTIONS = {"temperature": 0, "num_thread": 1}  # on a busy machine, several threads mostly wait for each other


@dataclass
class Server:
    port: int
    environment: dict[str, str]  # in which the `ollama` command talks to this server

    def create_model(self, directory: Path) -> None:
        run_command(["ollama", "create", _MODEL_NAME, "-f", str((directory / MODELFILE).absolute())], self.environment)

    def send_request(self, route: str, **body: Any) -> Any:
        return send_json(self.port, f"/api/{route}", {"model": _MODEL_NAME, "stream": False} | body)

    def generate_greedy(self, prompt: str, count: int, **body: Any) -> Any:
        """Generate `count` tokens greedily, without the Modelfile's penalty and stop strings. Stop ids apply."""
        options = _OPTIONS | {"num_predict": count, "repeat_penalty": 1, "stop": []}
        return self.send_request("generate", prompt=prompt, options=options, **body)

    def render_chat_prompt(self, chat: Chat) -> str:
        body = {"messages": build_messages(chat), "options": _OPTIONS, "truncate": False, "_debug_render_only": True}
        return self.send_request("chat", **body)["_debug_info"]["rendered_template"]


def get_version() -> str:
    with start_server() as server:  # the command would ask the user's own server
        return send_json(server.port, "/api/version", {})["version"]


def run_model(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    _require_own_modelfile(path)
    if (tokenizer := expected.tokenizer) is None:
        return [Comparison(False, "it takes only text, and the model has no tokenizer")]
    with start_server() as server:
        server.create_model(path.parent)
        details = server.send_request("show")
        tolerance = _TOLERANCES.get(details["model_info"].get("general.file_type"), QUANTIZED_TOLERANCE)
        comparisons = _compare_text(server, tokenizer, expected, tolerance * expected.logit_std)
        comparisons.append(_compare_parameters(details, expected))
        if "default" in expected.chat_templates:
            comparisons.append(_compare_chat(server, tokenizer))
    return comparisons


def _require_own_modelfile(path: Path) -> None:
    """Raise unless the Modelfile names only `path`, since Ollama would download any other model."""
    modelfile = path.with_name(MODELFILE)
    text = decode_text(modelfile.read_bytes()) if modelfile.is_file() else ""
    if set(re.findall(r"(?im)^\s*from[ \t]+(.*?)\s*$", text)) != {f"./{path.name}"}:
        raise VerificationError(
            f"{path} has no {MODELFILE} in its directory whose only FROM is ./{path.name}.",
            f"Convert it again with {format_option('to', 'ollama')}, "
            f"or add {format_option('from_layout', 'gguf')} to prove it in llama.cpp.",
        )


def _compare_parameters(details: Any, expected: ExpectedOutputs) -> Comparison:
    parameters = dict(re.findall(r"(?m)^(\w+) +(.*)$", details.get("parameters", "")))
    repeat_penalty = details["model_info"].get("general.sampling.penalty_repeat", 1)
    for name, value in {"num_ctx": expected.config.n_ctx, "repeat_penalty": repeat_penalty}.items():
        if name not in parameters or np.float32(parameters[name]) != np.float32(value):
            return Comparison(False, f"its {name} is {parameters.get(name, 'the default')}, not {value}")
    return Comparison(True, "the same context and repeat penalty")


def _compare_chat(server: Server, tokenizer: Tokenizer) -> Comparison:
    words = build_sample_texts(tokenizer)[0].split()[0]  # which the tokenizer knows
    chat = [("user", words), ("assistant", words * 2), ("user", words * 3)]
    actual, expected = server.render_chat_prompt(chat), render_chats(tokenizer, [chat])[0].prompt
    if actual != expected:
        return Comparison(False, describe_prompt_difference(actual, expected or ""))
    return Comparison(True, "the same prompt for a chat")


def _compare_text(server: Server, tokenizer: Tokenizer, expected: ExpectedOutputs, limit: float) -> list[Comparison]:
    """Compare the greedy continuation. Where rounding flips a near tie, restart from the source's token."""
    ids, token_bytes = expected.ids, tokenizer.list_token_bytes(expected.config.n_vocab)
    prompt_length = len(ids) - expected.new_tokens
    # Ollama can choose a vocabulary padding id, and then lists nothing for it. The comparison ends before that.
    rows = expected.logits[prompt_length - 1 : len(ids) - 1]
    may_pad = rows[:, tokenizer.size :].max(axis=-1, initial=-np.inf) >= rows.max(axis=-1) - 2 * limit
    stop_index = prompt_length + int(may_pad.argmax()) if may_pad.any() else len(ids)
    new_ids, has_stop = _trim_continuation(ids[prompt_length:stop_index], expected.stop_ids, token_bytes)
    end = prompt_length + len(new_ids) + has_stop

    def decode_token(token: int) -> str:
        """Return the text of `token` as Ollama lists it, without the bytes of an incomplete character."""
        return _STOP if token in expected.stop_ids else token_bytes[token].decode(errors="ignore")

    errors: list[float] = []
    position, match_count = prompt_length, 0
    while position < end and (prompt := _decode_prompt(ids[:position], tokenizer)):
        response = server.generate_greedy(prompt, end - position, raw=True, logprobs=True, top_logprobs=_TOP_K)
        if response["prompt_eval_count"] != position:
            return [Comparison(False, f"{prompt!r:.60} has {response['prompt_eval_count']} tokens, not {position}")]
        for token, scores in _parse_steps(response)[: end - position]:
            logprobs, expected_token = expected.compute_logprobs(position - 1), decode_token(ids[position])
            position += 1
            errors += [score - value for score, value in zip(scores, np.sort(logprobs)[::-1], strict=False)]
            if token == expected_token:
                match_count += 1
            elif token in list(map(decode_token, np.flatnonzero(logprobs >= logprobs.max() - 2 * limit).tolist())):
                break
            else:
                return [Comparison(False, f"new token {position - prompt_length} is {token!r}, not {expected_token!r}")]

    if position == prompt_length:  # as for an untrained model, which writes stray bytes
        server.generate_greedy(build_sample_texts(tokenizer)[0][:8], 1, raw=True)
        return [Comparison(True, "it runs, but the model's continuation is no text, and so was not compared")]
    tie_count = position - prompt_length - match_count
    ties = f", apart from {tie_count} near ties" if tie_count > 0 else ""
    comparisons = [Comparison(True, f"the same {match_count} greedy tokens{ties}")]
    if errors:  # a stop has no scores
        comparisons.append(compare_error("log-probabilities", float(np.sqrt(np.mean(np.square(errors)))), limit))
    return comparisons


def _parse_steps(response: Any) -> list[tuple[str, list[float]]]:
    """Return each generated token with the top log-probabilities at its position."""
    steps = [
        (step["token"].replace("\ufffd", ""), [candidate["logprob"] for candidate in step["top_logprobs"]])
        for step in response.get("logprobs", [])
    ]
    if response["done_reason"] == "stop":
        steps.append((_STOP, []))
    if not steps:
        raise RuntimeError("it lists no tokens, as versions from before log-probabilities do")
    return steps


def _decode_prompt(ids: list[int], tokenizer: Tokenizer) -> str | None:
    """Return the prompt that encodes to `ids`, if there is one."""
    text = tokenizer.decode(ids[len(tokenizer.encode_prompt("")) :])
    return text if tokenizer.encode_prompt(text) == ids else None


def _trim_continuation(
    new_ids: list[int], stop_ids: tuple[int, ...], token_bytes: list[bytes]
) -> tuple[list[int], bool]:
    """Return the longest prefix of `new_ids` that is valid UTF-8, and whether a stop id follows it."""
    end = next((position for position, token in enumerate(new_ids) if token in stop_ids), len(new_ids))
    for count in range(end, 0, -1):
        data = b"".join(token_bytes[token] for token in new_ids[:count])
        if data.decode(errors="ignore").encode() == data:
            return new_ids[:count], count == end < len(new_ids)
    return [], end == 0 < len(new_ids)


@contextmanager
def start_server() -> Iterator[Server]:
    """Start a private server, without the OLLAMA_* variables that name the user's own server and models."""
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as home:
        environment = {name: value for name, value in os.environ.items() if not name.startswith(("OLLAMA_", "LLAMA_"))}
        environment |= {"HOME": home, "USERPROFILE": home, "OLLAMA_MODELS": str(Path(home, "models"))}
        environment |= {"OLLAMA_HOST": f"{HOST}:0", "OLLAMA_NO_CLOUD": "1"}
        with run_server(["ollama", "serve"], environment, Path(home, "log"), has_children=True) as port:
            yield Server(port, environment | {"OLLAMA_HOST": f"{HOST}:{port}"})
