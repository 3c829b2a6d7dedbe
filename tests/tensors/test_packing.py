"""The gguf package dequantizes what gpt2port packs."""

import numpy as np
import pytest

import peers
from gpt2port.tensors import InMemoryTensor
from gpt2port.tensors.quantized import BLOCK_BYTES, LEVELS, RoundToNearestTensor, pack_blocks, round_to_nearest_level

pytestmark = [pytest.mark.quick, pytest.mark.parametrize("block_type", BLOCK_BYTES)]


def dequantize(data, block_type):
    gguf = peers.require_module("gguf")
    return gguf.dequantize(data, gguf.GGMLQuantizationType[block_type.upper()])


@pytest.mark.parametrize("seed", range(5))
def test_packed_levels_and_scales_round_trip(block_type, seed):
    random = np.random.default_rng(seed)
    rows, blocks = random.integers(1, 9, 2)
    levels = random.choice(LEVELS[block_type], (rows, 32 * blocks))
    scales = random.normal(size=(rows, blocks)).astype(np.float16).astype(np.float32)
    actual = dequantize(pack_blocks(np.asfortranarray(levels), np.asfortranarray(scales), block_type), block_type)
    np.testing.assert_array_equal(actual, levels * scales.repeat(32, axis=1))


def test_nearest_level_minimizes_the_distance(block_type):
    levels = np.array(LEVELS[block_type])
    values = np.random.default_rng(0).uniform(1.2 * levels[0], 1.2 * levels[-1], 5000).astype(np.float32)
    actual = round_to_nearest_level(values.copy(), block_type)
    np.testing.assert_allclose(np.abs(actual - values), np.abs(values[:, None] - levels).min(axis=1), atol=1e-4)


def test_round_to_nearest_has_a_small_error_and_preserves_zeros(block_type):
    values = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32)
    values[3] = 0
    actual = dequantize(
        np.concatenate(list(RoundToNearestTensor(InMemoryTensor(values), block_type).iter_payload())), block_type
    )
    assert (actual - values).std() < 2 / len(LEVELS[block_type])
    assert not actual[3].any()
