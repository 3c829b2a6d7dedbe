"""The protobuf wire format, as TensorFlow bundles and ONNX use it. Malformed input raises ValueError."""

from collections import defaultdict

VARINT, FIXED64, LENGTH_DELIMITED, FIXED32 = 0, 1, 2, 5  # wire types


def encode_varint(value: int) -> bytes:
    data = bytearray()
    while value > 0x7F:
        data.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*data, value])


def read_varint(data: bytes, position: int) -> tuple[int, int]:
    """Return the value at `position`, and the position after it."""
    value = 0
    for index, byte in enumerate(data[position : position + 10]):
        value |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return value, position + index + 1
    raise ValueError("a varint is truncated")


def encode_integer_field(field_number: int, value: int) -> bytes:
    return encode_varint(field_number << 3 | VARINT) + encode_varint(value) if value else b""


def encode_field_prefix(field_number: int, size: int) -> bytes:
    """Return the tag and the length that precede a value of `size` bytes."""
    return encode_varint(field_number << 3 | LENGTH_DELIMITED) + encode_varint(size)


def encode_message_field(field_number: int, data: bytes) -> bytes:
    return encode_field_prefix(field_number, len(data)) + data


def parse_message(data: bytes) -> tuple[dict[int, int], dict[int, list[bytes]]]:
    """Return the integers and the nested messages by field number. Absent fields are zero or empty."""
    integers: dict[int, int] = defaultdict(int)
    messages: dict[int, list[bytes]] = defaultdict(list)
    position = 0
    while position < len(data):
        tag, position = read_varint(data, position)
        field_number, wire_type = tag >> 3, tag & 7
        length = 0
        if wire_type == VARINT:
            integers[field_number], position = read_varint(data, position)
        elif wire_type == LENGTH_DELIMITED:
            length, position = read_varint(data, position)
            messages[field_number].append(data[position : position + length])
        elif wire_type in (FIXED32, FIXED64):
            length = 4 if wire_type == FIXED32 else 8
            integers[field_number] = int.from_bytes(data[position : position + length], "little")
        else:
            raise ValueError(f"a field has the unknown wire type {wire_type}")
        position += length
    if position > len(data):
        raise ValueError("a field is truncated")
    return integers, messages
