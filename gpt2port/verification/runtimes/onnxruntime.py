"""Runs an ONNX graph in ONNX Runtime: a text alone, a padded batch, and one token at a time from the cache."""

from pathlib import Path
from typing import Any

import numpy as np
import onnxruntime
import tokenizers

from gpt2port.mapping import load_table
from gpt2port.model.settings import GENERATION_FILE, Settings
from gpt2port.tensors.dtypes import Array
from gpt2port.utils.files import read_json
from gpt2port.verification.runtimes.expected import Comparison, ExpectedOutputs, compare_logits

_CACHED_STEPS = 4
_PAST = "past_key_values"


def run_model(path: Path, expected: ExpectedOutputs) -> list[Comparison]:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # it raises its errors too
    session = onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])
    lengths = [len(expected.ids), (len(expected.ids) + 1) // 2]  # of the prefixes in a batch
    if len(session.get_outputs()[0].shape) == 2:
        comparisons = [_compare_sequence_classifier(session, expected, lengths)]
    else:
        logits = _run_session(session, *_pad_batch(expected.ids, lengths[:1], "left"))["logits"][0]
        comparisons = [compare_logits(logits, expected.logits), _compare_batch(session, expected, lengths)]
    directory = load_table("onnx").get_model_directory(path)
    return comparisons if directory == path.parent else comparisons + _compare_sidecar_files(directory, expected)


def _compare_sequence_classifier(session: Any, expected: ExpectedOutputs, lengths: list[int]) -> Comparison:
    """Compare a sequence classifier, which scores the last token that is not `pad_id`."""
    logits = _run_session(session, *_pad_batch(expected.ids, lengths, "right"))["logits"]
    is_text = np.array(expected.ids) != expected.pad_id
    last_indices = {row: np.flatnonzero(is_text[:n])[-1] for row, n in enumerate(lengths) if is_text[:n].any()}
    return compare_logits(logits[[*last_indices]], expected.logits[[*last_indices.values()]], " in a padded batch")


def _compare_batch(session: Any, expected: ExpectedOutputs, lengths: list[int]) -> Comparison:
    """Compare a left-padded batch, whose last tokens are decoded one at a time from the KV cache.

    A classifier's batch is padded on the right, since left padding would shift its positions.
    """
    ids, mask = _pad_batch(expected.ids, lengths, "right" if expected.config.is_classifier else "left")
    total_length = ids.shape[1]
    steps = 0 if expected.config.is_classifier else min(_CACHED_STEPS, total_length - 1)
    outputs = _run_session(session, ids[:, : total_length - steps], mask[:, : total_length - steps])
    parts = [outputs["logits"]]
    for position in range(total_length - steps, total_length):
        outputs = _run_session(session, ids[:, position : position + 1], mask[:, : position + 1], outputs)
        parts.append(outputs["logits"])
    expected_logits = np.concatenate([expected.logits[:length] for length in lengths])
    context = f" in a padded batch with {steps} cached steps" if steps else " in a padded batch"
    return compare_logits(np.concatenate(parts, axis=1)[mask == 1], expected_logits, context)


def _pad_batch(token_ids: list[int], lengths: list[int], side: str) -> tuple[Array, Array]:
    """Return the ids and attention mask of a batch with a prefix of `token_ids` for each of `lengths`."""
    ids, mask = np.zeros((2, len(lengths), max(lengths)), np.int64)
    for row, length in enumerate(lengths):
        columns = slice(-length, None) if side == "left" else slice(length)
        ids[row, columns], mask[row, columns] = token_ids[:length], 1
    return ids, mask


def _run_session(session: Any, ids: Array, mask: Array, cache: dict[str, Array] | None = None) -> dict[str, Array]:
    """Return the outputs by name. `cache` is the previous step's outputs."""
    feed = {"input_ids": ids, "attention_mask": mask}
    for graph_input in session.get_inputs():
        if graph_input.name == "position_ids":
            feed[graph_input.name] = np.maximum(mask.cumsum(axis=1) - 1, 0)[:, -ids.shape[1] :]
        elif graph_input.name.startswith(_PAST) and cache:
            feed[graph_input.name] = cache[graph_input.name.replace(_PAST, "present")]
        elif graph_input.name.startswith(_PAST):
            _, n_head, _, head_dim = graph_input.shape
            feed[graph_input.name] = np.zeros((len(ids), n_head, 0, head_dim), np.float32)
    return dict(zip([output.name for output in session.get_outputs()], session.run(None, feed), strict=True))


def _compare_sidecar_files(directory: Path, expected: ExpectedOutputs) -> list[Comparison]:
    """Compare the token ids and stop ids. transformers.js runs tokenizer.json whatever class the config names."""
    comparisons = []
    if expected.samples:
        tokenizer = tokenizers.Tokenizer.from_file(str(directory / "tokenizer.json"))
        comparisons.append(expected.compare_samples(lambda text: tokenizer.encode(text).ids))
    if not expected.config.is_classifier:
        generation = read_json(directory / GENERATION_FILE) if (directory / GENERATION_FILE).is_file() else None
        settings = Settings(read_json(directory / "config.json"), generation)
        comparisons.append(expected.compare_stop_ids(settings.get_special_ids(expected.config.n_vocab).stop))
    return comparisons
