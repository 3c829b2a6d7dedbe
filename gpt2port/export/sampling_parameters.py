"""Translates a model's generation config into the sampling parameters of llama.cpp and Ollama."""

from typing import Any

from gpt2port.model.settings import Settings
from gpt2port.utils.notes import Note, OmissionNote

# transformers' defaults. Both runtimes have others, so a model that configures sampling gets all of these.
_SAMPLER_DEFAULTS = {"temperature": 1.0, "top_k": 50, "top_p": 1.0, "min_p": 0.0}
# The other keys that change the generated text, each with the value that disables it.
_DISABLED_VALUES = {
    "repetition_penalty": 1.0,
    "typical_p": 1.0,
    "num_beams": 1,
    **dict.fromkeys(["no_repeat_ngram_size", "min_length", "min_new_tokens", "epsilon_cutoff", "eta_cutoff"], 0),
    **dict.fromkeys(["max_new_tokens", "stop_strings", "bad_words_ids", "sequence_bias", "top_h"]),
    **dict.fromkeys(["suppress_tokens", "begin_suppress_tokens", "forced_bos_token_id", "forced_eos_token_id"]),
}
PARAMETER_NAMES = {  # by a table's `program`, and then by the key in generation_config.json
    "llama.cpp": {
        **{key: f"general.sampling.{key}" for key in _SAMPLER_DEFAULTS},
        "temperature": "general.sampling.temp",
        "repetition_penalty": "general.sampling.penalty_repeat",
        "penalty_window": "general.sampling.penalty_last_n",
        "sampler_order": "general.sampling.sequence",
    },
    "ollama": {
        **{key: key for key in _SAMPLER_DEFAULTS},
        "repetition_penalty": "repeat_penalty",
        "penalty_window": "repeat_last_n",
        "max_new_tokens": "num_predict",
        "stop_strings": "stop",
    },
}
# transformers applies the temperature before it truncates, and llama.cpp by default afterwards.
_SAMPLER_ORDER = "penalties;dry;temperature;top_n_sigma;top_k;top_p;min_p;typ_p;xtc"


def build_parameters(settings: Settings, context_length: int, program: str) -> dict[str, Any]:
    """Return the parameters under the names of `program`. A model that configures none keeps that program's."""
    values = _get_configured_values(settings)
    if "repetition_penalty" in values:
        values["penalty_window"] = context_length  # transformers penalizes all earlier tokens, both runtimes only 64
    if values.get("temperature"):
        values["sampler_order"] = _SAMPLER_ORDER
    return {name: values[key] for key, name in PARAMETER_NAMES[program].items() if key in values}


def describe_unsupported(settings: Settings, program: str) -> list[Note]:
    """Return a note on the configured keys for which the files of `program` have no parameter."""
    values = _get_configured_values(settings)
    unsupported = [f"{key}={value!r:.40}" for key, value in values.items() if key not in PARAMETER_NAMES[program]]
    text = f"{program} reads no default for these generation settings: {', '.join(unsupported)}"
    return [OmissionNote("generation_settings_omitted", text)] if unsupported else []


def _get_configured_values(settings: Settings) -> dict[str, Any]:
    # Without a generation_config.json, transformers reads these keys from config.json.
    document = settings.entries if settings.generation is None else settings.generation
    configured = {key: value for key, value in document.items() if value is not None}
    values = {key: configured.get(key, disabled) for key, disabled in _DISABLED_VALUES.items()}
    values = {key: value for key, value in values.items() if value not in (_DISABLED_VALUES[key], [])}
    sampler_values = {key: configured[key] for key in _SAMPLER_DEFAULTS if key in configured}
    if configured.get("do_sample"):
        sampler_values = _SAMPLER_DEFAULTS | sampler_values
        sampler_values["top_k"] = max(sampler_values["top_k"], 0)
    elif sampler_values or "do_sample" in configured:  # transformers is greedy, whatever the temperature
        sampler_values = {"temperature": 0.0}
    return sampler_values | values
