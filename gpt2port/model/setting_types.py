"""The types that transformers requires of the values in config.json and generation_config.json.

Other JSON writers turn 7 into 7.0 or "7", and 2.0 into 2. transformers rejects each of these.
"""

import functools
import re
from collections.abc import Mapping
from contextlib import suppress
from numbers import Real
from typing import Any, NamedTuple


class _KeyType(NamedTuple):
    key_pattern: str
    scalar_type: type
    container_types: tuple[type, ...] = ()  # in which the scalars may be nested
    is_nullable: bool = True


_KEY_TYPES = (
    _KeyType("(bos|pad)_token_id", int),
    _KeyType(r"(eos|forced_eos|decoder_start)_token_id|bad_words_ids|(begin_)?suppress_tokens", int, (list,)),
    _KeyType(r"forced_bos_token_id|top_k|(max|min)_(length|new_tokens)|no_repeat_ngram_size", int),
    _KeyType(r"num_(beams|beam_groups|return_sequences)", int),
    _KeyType("chunk_size_feed_forward", int, is_nullable=False),
    _KeyType("label2id", int, (dict,)),
    _KeyType("id2label", str, (dict,)),
    _KeyType(r"temperature|(top|min|typical)_p|(repetition|length)_penalty", float),
    _KeyType("initializer_range|summary_first_dropout", float, is_nullable=False),
    _KeyType("do_sample|return_dict|output_hidden_states", bool),
    _KeyType("use_cache|summary_use_proj|summary_proj_to_labels|reorder_and_upcast_attn", bool, is_nullable=False),
    _KeyType("add_cross_attention|is_encoder_decoder", bool, is_nullable=False),
    _KeyType("summary_type", str, is_nullable=False),
    _KeyType("summary_activation|problem_type", str),
)


def cast_values(document: Mapping[str, Any]) -> dict[str, Any]:
    """Return `document` with every lossless cast applied, and without nulls that transformers rejects."""
    result = {}
    for key, value in document.items():
        key_type = _find_key_type(key)
        if key_type is None:
            result[key] = value
        elif value is not None or key_type.is_nullable:
            result[key] = _cast_value(value, key_type)
    return result


def find_type_errors(document: Mapping[str, Any]) -> list[str]:
    """Describe each value that still has the wrong type after `cast_values`."""
    return [
        f"{key}={value!r:.60}, which must be of type {key_type.scalar_type.__name__}"
        for key, value in document.items()
        # transformers also accepts strings as the values of label2id.
        if (key_type := _find_key_type(key)) and key != "label2id" and not _has_type(value, key_type)
    ]


@functools.lru_cache(maxsize=1024)
def _find_key_type(key: object) -> _KeyType | None:
    return next((key_type for key_type in _KEY_TYPES if re.fullmatch(key_type.key_pattern, str(key))), None)


def _cast_value(value: Any, key_type: _KeyType, depth: int = 0) -> Any:
    scalar_type = key_type.scalar_type
    if isinstance(value, list | tuple) and depth < 2:  # bad_words_ids is a list of lists
        items = [_cast_value(item, key_type, depth + 1) for item in value]
        return items[0] if len(items) == 1 and not key_type.container_types else items
    if isinstance(value, dict) and depth == 0:
        return {key: _cast_value(item, key_type, depth + 1) for key, item in value.items()}
    if isinstance(value, Real | str) and type(value) is not scalar_type:
        if scalar_type is str:
            return str(value)
        with suppress(ValueError, OverflowError):
            if scalar_type(number := float(value)) == number:
                return scalar_type(number)
    return value


def _has_type(value: Any, key_type: _KeyType) -> bool:
    if type(value) in key_type.container_types:
        items = value.values() if isinstance(value, dict) else value
        return all(item is not None and _has_type(item, key_type) for item in items)
    return value is None or type(value) is key_type.scalar_type
