"""The checks that run a model: greedy generation, agreement with the NumPy reference, and loss."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from gpt2port.mapping import Table
from gpt2port.model import loss, reference, relu
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.model.config import ModelConfig
from gpt2port.model.reference import LogitDiff, compute_tolerance
from gpt2port.model.releases import PROMPT, PROMPT_IDS, Release
from gpt2port.tensors import Tensor
from gpt2port.tensors.dtypes import Array
from gpt2port.tokenizer import GPT2_VOCAB_SIZE, Tokenizer
from gpt2port.utils.notes import Note
from gpt2port.verification.report import Check, Verification

NEW_TOKEN_COUNT = 25
# 124M's loss on the passage is 2.75. With OpenAI's head_dim, no misreading of it or of distilgpt2 comes near this.
_MAX_ACCEPTED_LOSS = 3.5
_OPENAI_HEAD_DIM = 64
_MAX_ROUNDING_RATIO = 100  # of the bundled model's float32 error to the reference's, if rounding is the cause


@dataclass
class ModelRun:
    """The model's outputs, which another program must reproduce."""

    report: Verification
    ids: list[int]
    logits: Array  # the reference's
    new_tokens: int = 0  # how many of the ids were generated


def build_probe_ids(config: ModelConfig, length: int) -> list[int]:
    """Return up to `length` token ids that are spread over the vocabulary."""
    return [(7919 * i + 13) % config.n_vocab for i in range(min(length, config.n_ctx))]


def run_model_checks(
    checkpoint: Checkpoint,
    variables: Mapping[str, Tensor],
    source: Checkpoint,
    release: Release | None,
    full: bool = False,
) -> ModelRun:
    """Run `checkpoint` in the bundled model and `variables` in the NumPy reference, and compare them.

    Text is encoded with the tokenizer of `source`. `full` also compares the whole context.
    """
    config, report = checkpoint.config, Verification()
    tokenizer = source.valid_tokenizer
    if source.tokenizer_error:
        text = f"verified on token ids: {source.tokenizer_error.splitlines()[0]}"
        report.notes.append(Note("verified_on_token_ids", text))
    prompt = _select_prompt(tokenizer, config, release)
    passages = _encode_passages(source, tokenizer, config)

    new_token_count = 0 if config.is_classifier else min(NEW_TOKEN_COUNT, config.n_ctx - len(prompt))
    long_inputs = [build_probe_ids(config, config.n_ctx)] if full else []

    def compare_logits(dtype: str) -> _Comparison:
        return _compare_with_reference(checkpoint, variables, prompt, new_token_count, long_inputs, passages, dtype)

    comparison = compare_logits("float32")
    if comparison.has_failed and _may_be_rounding_error(comparison, variables, config):
        comparison = compare_logits("float64")

    ids, predictions = comparison.inputs[0], comparison.predictions
    if new_token_count:
        report.ids, report.text = ids, tokenizer.decode(ids) if tokenizer else None
    report.checks += [*comparison.checks, _check_release_ids(ids[len(prompt) :], release)]
    report.loss = min((loss.compute_loss(logits, passage) for passage, logits in predictions), default=None)
    report.checks.append(_check_loss(source, loss.ModelHypothesis(variables, config), predictions))
    return ModelRun(report, ids, comparison.expected[0].astype(np.float32, copy=False), new_token_count)


class _Comparison(NamedTuple):
    """The bundled model against the reference, with both computing in one dtype."""

    checks: list[Check]
    logit_diff: LogitDiff
    inputs: list[list[int]]  # the first is the prompt followed by the generated ids
    expected: list[Array]  # the reference's logits for each input
    predictions: list[tuple[list[int], Array]]  # each passage with the bundled model's logits

    @property
    def has_failed(self) -> bool:
        return any(check.status == "failed" for check in self.checks)


def _compare_with_reference(
    checkpoint: Checkpoint,
    variables: Mapping[str, Tensor],
    prompt: list[int],
    new_token_count: int,
    long_inputs: list[list[int]],
    passages: list[list[int]],
    dtype: str,
) -> _Comparison:
    import torch

    from gpt2port.runtime.generation import complete
    from gpt2port.runtime.model_builder import build_inference_model
    from gpt2port.tensors.torch_bridge import use_full_precision_cpu

    config = checkpoint.config
    with use_full_precision_cpu(), torch.inference_mode():
        model = build_inference_model(checkpoint, getattr(torch, dtype))
        new_ids = complete(model, [prompt], new_token_count)[0].ids if new_token_count else []
        inputs = [prompt + new_ids if new_token_count else build_probe_ids(config, NEW_TOKEN_COUNT), *long_inputs]
        actual = [model(torch.tensor([sequence]))[0].numpy() for sequence in inputs]
        predictions = [(passage, model(torch.tensor([passage[:-1]]))[0].float().numpy()) for passage in passages]
    del model
    expected = [reference.compute_logits(variables, config, sequence, dtype) for sequence in inputs]

    if new_token_count:
        generation = _check_greedy(new_ids, expected[0][len(prompt) - 1 : -1, : checkpoint.n_tokens])
    else:
        detail = "the model gives class logits, or has no room for text"
        generation = Check("generation", "skipped", detail, "generation_unsupported")
    logit_diff = max(map(LogitDiff.from_logits, actual, expected, strict=True), key=lambda diff: diff.tolerance_ratio)
    detail = f"logits within {logit_diff.max_diff:.1e} of the NumPy reference on {len(inputs[-1])} tokens"
    detail += f" (limit {logit_diff.tolerance:.1e}){describe_precision(dtype)}"
    is_match = logit_diff.is_within_tolerance
    checks = [generation, Check.from_condition("reference", is_match, detail, "reference_match", "reference_mismatch")]
    return _Comparison(checks, logit_diff, inputs, expected, predictions)


def _may_be_rounding_error(comparison: _Comparison, variables: Mapping[str, Tensor], config: ModelConfig) -> bool:
    """Return whether the reference's own float32 error is of the order of `comparison.logit_diff`.

    Otherwise a float64 run could hide a fault in the float32 kernels, which it does not use.
    """
    rounding_error = max(
        LogitDiff.from_logits(logits, reference.compute_logits(variables, config, ids, "float64")).max_diff
        for ids, logits in zip(comparison.inputs, comparison.expected, strict=True)
    )
    diff = comparison.logit_diff
    return max(diff.max_diff, diff.tolerance) <= _MAX_ROUNDING_RATIO * rounding_error < np.inf


def describe_precision(dtype: str) -> str:
    """Return the suffix for the detail of a check that computed in `dtype`."""
    return "" if dtype == "float32" else f", in {dtype}, since these weights amplify float32 rounding errors"


def build_module_check(checkpoint: Checkpoint) -> Check:
    """Report the comparison of a user's module with its weights, which ran, or raised, when it was opened."""
    assert checkpoint.module_check_detail
    return Check("module", "passed", checkpoint.module_check_detail, "module_match")


def check_rewrite(original: Checkpoint, rewritten: Checkpoint, table: Table, ids: list[int]) -> Check:
    """Check that `rewritten`, as the program of `table` runs it, has the logits of `original` on `ids`."""
    runtime_config = rewritten.config
    original_config = replace(original.config, n_head=original.config.n_head or runtime_config.n_head)
    if relu.is_stored_as_gelu(runtime_config, table):
        runtime_config = replace(runtime_config, activation=table.fixed["activation"])
    sequences = (ids, build_probe_ids(runtime_config, NEW_TOKEN_COUNT))  # generated text may repeat a single token
    for dtype in ("float32", "float64"):
        logit_diffs = [
            LogitDiff.from_logits(
                reference.compute_logits(rewritten.variables, runtime_config, sequence, dtype),
                reference.compute_logits(original.variables, original_config, sequence, dtype),
            )
            for sequence in sequences
        ]
        logit_diff = max(logit_diffs, key=lambda diff: diff.tolerance_ratio)
        if logit_diff.is_within_tolerance:
            break
    detail = f"logits differ by up to {logit_diff.max_diff:.1e} from those of the original's arithmetic"
    detail += f" (limit {logit_diff.tolerance:.1e})"
    return Check.from_condition("rewrite", logit_diff.is_within_tolerance, detail, "rewrite_match", "rewrite_mismatch")


def _select_prompt(tokenizer: Tokenizer | None, config: ModelConfig, release: Release | None) -> list[int]:
    """Return the ids of an encodable prompt that leaves one position free, or else arbitrary ids."""
    max_length = max(1, config.n_ctx - 1)
    if tokenizer:
        for text in (PROMPT, *(passage[:3] for passage in loss.PASSAGES)):
            ids = loss.try_encode_text(text, tokenizer)
            is_comparable = not (release and release.greedy) or ids == list(PROMPT_IDS)
            if 0 < len(ids) <= max_length and is_comparable:
                return ids
    return [token_id % config.n_vocab for token_id in PROMPT_IDS[:max_length]]


def _encode_passages(source: Checkpoint, tokenizer: Tokenizer | None, config: ModelConfig) -> list[list[int]]:
    """Return the encoded passages. A misread model can seem not to use GPT-2's ids, so those are tried regardless."""
    has_text = tokenizer is not None or source.may_use_gpt2_tokenizer
    return loss.encode_passages(tokenizer, config) if has_text and not config.is_classifier else []


def _check_greedy(new_ids: list[int], logits: Array) -> Check:
    """Check that each of `new_ids` is the argmax of its `logits`, allowing for near ties."""
    shortfall = logits.max(-1) - logits[np.arange(len(new_ids)), new_ids]
    if mismatches := np.flatnonzero(~(shortfall <= 2 * compute_tolerance(logits))).tolist():
        detail = f"new token {mismatches[0] + 1} is not the one that the reference ranks first"
        return Check("generation", "failed", detail, "greedy_mismatch")
    return Check("generation", "passed", f"the bundled model generated {len(new_ids)} tokens greedily", "greedy_match")


def _check_release_ids(new_ids: list[int], release: Release | None) -> Check:
    if release is None:
        return Check("release", "skipped", "the weights are not an unchanged release", "not_a_release")
    if not release.greedy:
        return Check("release", "skipped", f"no ids are pinned for {release.name}", "release_ids_unknown")
    is_match = new_ids == release.greedy
    detail = f"the tokens {'are' if is_match else 'are not'} those of OpenAI's own {release.name}"
    return Check.from_condition("release", is_match, detail, "release_ids_match", "release_ids_mismatch")


def _check_loss(
    source: Checkpoint, hypothesis: loss.ModelHypothesis, predictions: list[tuple[list[int], Array]]
) -> Check:
    """Check that no other hypothesis about the file has a clearly lower loss.

    The other checks read the file as the conversion did, so a misreading passes them all.
    `predictions` holds each passage with the model's logits for it.
    """
    if not predictions:
        return Check("loss", "skipped", "there is no text that this model can predict", "no_predictable_text")
    config = hypothesis.config

    def describe_loss(passage: list[int], logits: Array) -> str:
        passage_loss, uniform_loss = loss.compute_loss(logits, passage), loss.compute_uniform_loss(config)
        return f"{passage_loss:.2f} on a passage of {len(passage)} tokens (chance is {uniform_loss:.2f})"

    passage, logits = min(predictions, key=lambda pair: loss.compute_loss(pair[1], pair[0]))
    detail = describe_loss(passage, logits)
    has_openai_shape = config.n_vocab >= GPT2_VOCAB_SIZE and config.n_embd == _OPENAI_HEAD_DIM * (config.n_head or 0)
    if source.module_check_detail or (has_openai_shape and loss.compute_loss(logits, passage) < _MAX_ACCEPTED_LOSS):
        return Check("loss", "passed", detail, "loss_accepted")
    for passage, logits in predictions:
        if better := loss.find_better_hypothesis(hypothesis, logits, passage):
            alternative, alternative_loss = better
            detail = f"{describe_loss(passage, logits)}, but {alternative_loss:.2f} with {alternative.difference}"
            return Check("loss", "failed", detail, "lower_loss_hypothesis")
    detail += ", and no other reading of the file is clearly better"
    return Check("loss", "passed", detail, "no_lower_loss_hypothesis")
