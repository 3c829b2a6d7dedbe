"""The calibration data: token ids from the user's text, or sampled from the model."""

import math

from gpt2port.model.checkpoint import Checkpoint
from gpt2port.quantization.text_file import get_chunk_offsets
from gpt2port.runtime.generation import complete
from gpt2port.runtime.model import GPTModel
from gpt2port.runtime.model_builder import build_inference_model
from gpt2port.utils.display import ProgressCallback

TOKEN_COUNT = 8192
_MAX_SEQ_LEN = 1024
_SEGMENT_LENGTH = 128  # a sequence concatenates segments, since many short ones are more diverse than a few long ones
_SAMPLING_BATCH_SIZE = 16  # its KV cache is a third of the size of the weights


def get_batch_shape(checkpoint: Checkpoint) -> tuple[int, int]:
    """Return the batch_size and seq_len of the calibration batch."""
    seq_len = min(checkpoint.config.n_ctx, _MAX_SEQ_LEN)
    return TOKEN_COUNT // seq_len, seq_len


def select_ids(ids: list[int], count: int) -> list[int]:
    """Return at most `count` of `ids`, in evenly spaced segments."""
    if len(ids) > TOKEN_COUNT:
        offsets = get_chunk_offsets(TOKEN_COUNT // _SEGMENT_LENGTH, _SEGMENT_LENGTH, len(ids))
        ids = [token for offset in offsets for token in ids[offset : offset + _SEGMENT_LENGTH]]
    return ids[:count]


def sample_ids(checkpoint: Checkpoint, count: int, advance: ProgressCallback) -> list[int]:
    length = min(_SEGMENT_LENGTH, checkpoint.config.n_ctx)
    model, sequence_count = build_inference_model(checkpoint), math.ceil(count / length)
    samples = sample_sequences(model, checkpoint, sequence_count, length, 0, advance=advance)
    return [token for sample in samples for token in sample[1:]][:count]


def sample_sequences(
    model: GPTModel,
    checkpoint: Checkpoint,
    count: int,
    length: int,
    seed: int,
    *,
    advance: ProgressCallback = lambda _: None,
) -> list[list[int]]:
    """Sample `count` sequences, each of a start token and `length` new ids. `advance` is called for each new id."""
    special_ids, token_count = checkpoint.special_ids, checkpoint.n_tokens
    start_ids = [token for token in (special_ids.bos, *special_ids.stop) if token is not None and token < token_count]
    prompts = [start_ids[:1] or [7919 * index % token_count] for index in range(count)]
    samples = complete(
        model,
        prompts,
        length,
        temperature=1.0,
        seed=seed,
        batch_size=_SAMPLING_BATCH_SIZE,
        pack=False,  # packing copies the weights
        on_token=lambda index, token: advance(1),  # type: ignore[arg-type]
    )
    return [prompt + sample.ids for prompt, sample in zip(prompts, samples, strict=True)]
