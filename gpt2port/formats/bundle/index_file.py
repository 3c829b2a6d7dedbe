"""A bundle's .index: a LevelDB sorted table from tensor name to protobuf message. Malformed input raises ValueError."""

import math
import os
import struct
from collections import deque
from collections.abc import Iterator
from typing import NamedTuple

from gpt2port.formats import protobuf
from gpt2port.formats.protobuf import encode_integer_field, encode_message_field, encode_varint, read_varint
from gpt2port.tensors.stored import CRC32C

MAGIC = (0xDB4775248B80FB57).to_bytes(8, "little")
HEADER = encode_integer_field(1, 1) + encode_message_field(3, encode_integer_field(1, 1))  # 1 shard, producer 1
_FOOTER_BYTES, _TRAILER_BYTES = 48, 5
_BLOCK_BYTES, _RESTART_INTERVAL = 256 << 10, 16  # TensorFlow's settings, for byte-identical output
_MAX_KEY_BYTES = 4096  # keys share prefixes, so a small index could otherwise expand to gigabytes of names
_MAX_VALUE_BYTES = 1 << 16
_CRC_MASK_DELTA = 0xA282EAD8


class UnsupportedFeatureError(ValueError):
    """The index may be valid, but only TensorFlow can read it."""


def parse_table(data: bytes) -> Iterator[tuple[bytes, bytes]]:
    """Yield each key and its value."""
    if len(data) < _FOOTER_BYTES or not data.endswith(MAGIC):
        raise ValueError("it is truncated, or is not an index")
    _, _, position = _read_block_handle(data, len(data) - _FOOTER_BYTES)  # the meta block, empty in a bundle
    offset, size, _ = _read_block_handle(data, position)
    end = 0
    for _, handle in _iter_entries(_read_block(data, offset, size)):
        offset, size, _ = _read_block_handle(handle, 0)
        if offset < end:
            raise ValueError("its blocks overlap")
        end = offset + size + _TRAILER_BYTES
        yield from _iter_entries(_read_block(data, offset, size))


def _read_block_handle(data: bytes, position: int) -> tuple[int, int, int]:
    """Return a block's offset and size, and the position after the handle."""
    offset, position = read_varint(data, position)
    return offset, *read_varint(data, position)


def _read_block(data: bytes, offset: int, size: int) -> bytes:
    end = offset + size
    if end + _TRAILER_BYTES > len(data):
        raise ValueError("a block extends past the end of the file")
    if mask_crc(CRC32C(data[offset : end + 1], 0)) != int.from_bytes(data[end + 1 : end + _TRAILER_BYTES], "little"):
        raise ValueError("a block fails its checksum (CRC)")
    if data[end]:
        raise UnsupportedFeatureError("is compressed")
    return data[offset:end]


def _iter_entries(block: bytes) -> Iterator[tuple[bytes, bytes]]:
    end = len(block) - 4 - 4 * int.from_bytes(block[-4:], "little")  # the restart points follow the entries
    key, position = b"", 0
    while position < end:
        prefix_size, position = read_varint(block, position)
        suffix_size, position = read_varint(block, position)
        value_size, key_start = read_varint(block, position)
        value_start = key_start + suffix_size
        position = value_start + value_size
        is_too_long = prefix_size + suffix_size > _MAX_KEY_BYTES or value_size > _MAX_VALUE_BYTES
        if is_too_long or prefix_size > len(key) or position > end:
            raise ValueError("an entry is too long, or extends past its block")
        key = key[:prefix_size] + block[key_start:value_start]
        yield key, block[value_start:position]


def encode_table(items: list[tuple[bytes, bytes]]) -> bytes:
    """Return the table of `items`, which must be sorted by key."""
    output, pending_items, index_items = bytearray(), deque(items), deque[tuple[bytes, bytes]]()

    def append_block(block: bytes) -> bytes:
        handle, data = encode_varint(len(output)) + encode_varint(len(block)), block + b"\0"  # not compressed
        output.extend(data + struct.pack("<I", mask_crc(CRC32C(data, 0))))
        return handle

    while pending_items:
        block, last_key = _encode_block(pending_items, _RESTART_INTERVAL, _BLOCK_BYTES)
        separator = _find_shortest_separator(last_key, pending_items[0][0] if pending_items else None)
        index_items.append((separator, append_block(block)))
    handles = b"".join(append_block(_encode_block(entries, 1)[0]) for entries in (deque(), index_items))  # meta, index
    return bytes(output) + handles.ljust(_FOOTER_BYTES - len(MAGIC), b"\0") + MAGIC


def _encode_block(
    items: deque[tuple[bytes, bytes]], restart_interval: int, max_bytes: float = math.inf
) -> tuple[bytes, bytes]:
    """Pop `items` until the block reaches `max_bytes`. Return the block and its last key."""
    data, restarts, last_key, entry_count = bytearray(), [0], b"", 0  # a restart is the offset of an uncompressed key
    while items and len(data) + 4 * len(restarts) + 4 < max_bytes:
        if entry_count and not entry_count % restart_interval:
            restarts.append(len(data))
            last_key = b""
        key, value = items.popleft()
        prefix_size = len(os.path.commonprefix([last_key, key]))
        sizes = prefix_size, len(key) - prefix_size, len(value)
        data += b"".join(map(encode_varint, sizes)) + key[prefix_size:] + value
        last_key, entry_count = key, entry_count + 1
    return bytes(data) + struct.pack(f"<{len(restarts) + 1}I", *restarts, len(restarts)), last_key


def _find_shortest_separator(key: bytes, next_key: bytes | None) -> bytes:
    """Return a short key in the range [`key`, `next_key`)."""
    index = len(os.path.commonprefix([key, next_key])) if next_key else 0
    if index < len(key) and key[index] + 1 < (next_key[index] if next_key else 0x100):
        return key[:index] + bytes([key[index] + 1])
    return key


def parse_shard_count(header: bytes) -> int:
    """Parse a BundleHeaderProto, which the index stores under the empty key."""
    integers, _ = protobuf.parse_message(header)
    if integers[2]:
        raise UnsupportedFeatureError("is big-endian")
    return integers[1]


class BundleEntry(NamedTuple):
    """BundleEntryProto: the type and location of one tensor."""

    dtype: int
    shape: tuple[int, ...]
    shard: int
    offset: int
    size: int
    crc: int  # CRC32C, unmasked

    @classmethod
    def parse(cls, data: bytes) -> BundleEntry:
        integers, messages = protobuf.parse_message(data)
        _, shape_messages = protobuf.parse_message(b"".join(messages[2]))
        shape = tuple(protobuf.parse_message(dimension)[0][1] for dimension in shape_messages[2])
        return cls(integers[1], shape, integers[3], integers[4], integers[5], _unmask_crc(integers[6]))

    def encode(self) -> bytes:
        shape = b"".join(encode_message_field(2, encode_integer_field(1, length)) for length in self.shape)
        location = b"".join(map(encode_integer_field, (3, 4, 5), (self.shard, self.offset, self.size), strict=True))
        crc = encode_varint(6 << 3 | protobuf.FIXED32) + mask_crc(self.crc).to_bytes(4, "little")
        return encode_integer_field(1, self.dtype) + encode_message_field(2, shape) + location + crc


def mask_crc(crc: int) -> int:
    return ((crc >> 15 | crc << 17) + _CRC_MASK_DELTA) & 0xFFFFFFFF


def _unmask_crc(masked_crc: int) -> int:
    rotated = (masked_crc - _CRC_MASK_DELTA) & 0xFFFFFFFF
    return (rotated >> 17 | rotated << 15) & 0xFFFFFFFF
