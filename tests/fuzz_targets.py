"""The targets of tests/fuzzing.py: for each parser a valid file, a mutator, and a function that loads the file."""

import json
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import torch

import gpt2port
import mutations
import peers
import tokenizer_zoo
import training
from gpt2port.export import go_template
from gpt2port.loading.read_values import complete_checkpoint_from_values
from gpt2port.mapping import list_builtin_layouts, load_table
from gpt2port.mapping.toml_writer import format_toml
from gpt2port.quantization import text_file
from gpt2port.source_loader import load_checkpoint_metadata
from gpt2port.tokenizer import Tokenizer
from gpt2port.utils import staging
from models import TinyGPT2, train_tokenizer
from mutations import mutate_bytes, mutate_json, mutate_text, mutate_torch_save

TINY = TinyGPT2(n_vocab=300, n_embd=8, n_head=2, n_ctx=4)
ONE_LAYER = replace(TINY, n_layer=1)  # for targets that convert each mutant, whose time grows with the tensor count


@dataclass
class Target:
    path: Path
    mutate: Callable
    load: Callable[[], object]
    originals: list[bytes] = field(default_factory=list)  # the seed corpus; defaults to the file's contents

    @property
    def default_count(self):
        """The number of mutants in the short run. Converting one takes ten times as long as reading its header."""
        return 24 if getattr(self.load, "func", None) in (export_model, convert_training_run) else 40


# ---- Valid files, written to the working directory


def save_tf():
    train_tokenizer("tf")
    return TINY.save_tf("tf")


def save_hf(tokenizer=None, model=TINY):
    """Save `model` for transformers. `tokenizer` names an entry of tokenizer_zoo."""
    if tokenizer is None:
        train_tokenizer("hf")
        return model.save_hf("hf")
    reference = tokenizer_zoo.save_tokenizer(tokenizer, "hf")
    return replace(model, n_vocab=reference.size).save_hf("hf", **reference.config)


def convert_without_verify(source, output, **options):
    return gpt2port.convert(source, output, verify=False, force=True, **options).path


def save_h5(source, path, layout="hf-tf"):
    with peers.require_module("h5py").File(path, "w") as file:
        for name, tensor in gpt2port.state_dict(source, layout=layout).items():
            file[name] = tensor.numpy()
    return path


def save_msgpack(source, path):
    """Save matrices chunked, as Flax does for large arrays, so that both encodings are mutated."""
    msgpack = peers.require_module("msgpack")

    def pack_array(values):
        return msgpack.ExtType(1, msgpack.packb([values.shape, values.dtype.name, values.tobytes()]))

    tree = {}
    for name, tensor in gpt2port.state_dict(source, layout="hf-flax").items():
        values = tensor.numpy()
        tree[name] = pack_array(values)
        if values.ndim == 2:
            chunks = {"0": pack_array(values.ravel()[:5]), "1": pack_array(values.ravel()[5:])}
            shape = {"0": values.shape[0], "1": values.shape[1]}
            tree[name] = {"__msgpack_chunked_array__": True, "shape": shape, "chunks": chunks}
    path.write_bytes(msgpack.packb(tree))
    return path


def save_preset(source, directory):
    assets = directory / "assets/tokenizer"
    assets.mkdir(parents=True)
    shutil.copy(source / "vocab.json", assets / "vocabulary.json")
    shutil.copy(source / "merges.txt", assets)
    save_h5(source, directory / "model_00000.weights.h5", "keras-hub")
    documents = {
        "model.weights.json": {"weight_map": {"/a": "model_00000.weights.h5", "/b": ["model_00000.weights.h5"]}},
        "config.json": {"class_name": "GPT2Backbone", "config": {"dtype": {}, "num_heads": 2, "dropout": 0.1}},
        "tokenizer.json": {"class_name": "GPT2Tokenizer", "config": {"unsplittable_tokens": ["<|endoftext|>"]}},
    }
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    return directory


def run_optimizer_step(model):
    """Train `model` for one step, and return its optimizer."""
    optimizer = training.create_two_group_optimizer(model)
    training.compute_loss(model, TINY.ids).backward()
    optimizer.step()
    return optimizer


def save_trainer_checkpoint():
    directory = save_hf(model=ONE_LAYER)
    torch.save(run_optimizer_step(ONE_LAYER.build_hf_model()).state_dict(), directory / "optimizer.pt")
    state = {"global_step": 1, "epoch": 0.5, "save_steps": 1, "log_history": [{"loss": 5.0, "step": 1}]}
    (directory / "trainer_state.json").write_text(json.dumps(state))
    return directory


def build_peft_model(**config_overrides):
    peft = peers.require_module("peft")
    base = peers.require_module("transformers").GPT2LMHeadModel.from_pretrained(save_hf())
    config = {"r": 2, "target_modules": ["c_attn", "wpe"], "use_dora": True, "fan_in_fan_out": True}
    config |= {"rank_pattern": {"wpe": 3}, "alpha_pattern": {"c_attn": 5}, "modules_to_save": ["ln_f"]}
    return peft.get_peft_model(base, peft.LoraConfig(**config | config_overrides))


# ---- Loaders


def read_checkpoint(source, **options):
    gpt2port.inspect(source, **options)
    checkpoint = complete_checkpoint_from_values(
        load_checkpoint_metadata(source, options), measure_hyperparameters=False, need_tokenizer=True
    )
    for tensor in checkpoint.variables.values():
        tensor.to_numpy()
    checkpoint.require_tokenizer().encode("I am 模型")


def export_model(source):
    """Export `source`, since the writers parse parts of configs and tokenizers that loading does not."""
    convert_without_verify(source, "out/", to="hf")
    tokenizer = gpt2port.load_tokenizer(source)
    tokenizer.decode(tokenizer.encode("I am 模型", allowed_special="all"))
    convert_without_verify(source, "out.gguf")


def convert_training_run(source):
    convert_without_verify(source, "out/", to="hf", optimizer=True)
    convert_without_verify(source, "out.pth", to="nanogpt", activation="exact", optimizer=True)


# ---- Targets


def build_tensorflow_file_target(name, mutate):
    TinyGPT2().save_tf("tf", "other")
    directory = save_tf()
    return Target(directory / name, mutate, partial(read_checkpoint, directory))


def build_single_file_target(format):
    path = convert_without_verify(save_hf(), "model", format=format)
    header_size = {"llmc": 40, "pth": None, "onnx": None}.get(format, path.stat().st_size - 16_000)
    return Target(path, partial(mutate_bytes, max_offset=header_size), partial(read_checkpoint, path))


def build_distributed_file_target(name):
    directory = convert_without_verify(save_hf(), "dcp", to="transformer-lens", format="dcp")
    return Target(directory / name, mutate_bytes, partial(read_checkpoint, directory))


def build_read_only_format_target(save, name):
    directory = save_hf()
    path = save(directory, directory / name)
    return Target(path, mutate_bytes, partial(read_checkpoint, path))


def build_preset_file_target(name):
    directory = save_preset(save_hf(), Path("preset"))
    return Target(directory / name, mutate_text, partial(read_checkpoint, directory))


def build_shard_index_target():
    directory = convert_without_verify(save_hf(), "shards", to="hf", max_shard_size="10KB")
    return Target(directory / "model.safetensors.index.json", mutate_json, partial(read_checkpoint, directory))


def build_table_target():
    source, path = save_hf(), Path("table.toml")

    def load():
        output = convert_without_verify(source, "out/", to=path, activation=None)
        complete_checkpoint_from_values(
            load_checkpoint_metadata(output, {"from_layout": path}), measure_hyperparameters=False
        )

    tables = [format_toml(load_table(name).document).encode() for name in list_builtin_layouts()]
    path.write_bytes(format_toml(load_table("hf").document).encode())
    return Target(path, mutate_text, load, tables)


def build_hf_file_target(name, tokenizer=None, mutate=mutate_json):
    directory = save_hf(tokenizer, ONE_LAYER)
    return Target(directory / name, mutate, partial(export_model, directory))


def build_generation_config_target():
    target = build_hf_file_target("generation_config.json")
    settings = {"bos_token_id": 0, "eos_token_id": [0, 5], "pad_token_id": 1, "do_sample": True, "top_p": 0.9}
    target.path.write_text(json.dumps(settings))
    return target


def build_gguf_vocabulary_target(tokenizer):
    path = convert_without_verify(save_hf(tokenizer, ONE_LAYER), "model.gguf")
    return Target(path, mutations.mutate_gguf_vocabulary, partial(export_model, path))


def build_template_target():
    directory = save_hf("bpe_added_tokens")
    path = directory / "chat_template.jinja"
    path.write_text('{% for m in messages %}{{ "<" + m["role"] + ">" + m["content"] + "</s>" }}{% endfor %}{{ "<a>" }}')
    return Target(path, mutate_text, lambda: go_template.translate_chat_template(Tokenizer.find(directory)))


def build_adapter_file_target(name, mutate):
    build_peft_model().save_pretrained("adapter")
    return Target(Path("adapter", name), mutate, partial(read_checkpoint, Path("adapter")))


def build_lora_state_dict_target():
    path = Path("lora.pth")
    layer = "transformer.h.0.attn.c_attn"
    lora_weights = {f"{layer}.lora_A": torch.ones(4, 8), f"{layer}.lora_B": torch.ones(16, 2)}  # loralib's MergedLinear
    lora_weights |= {"transformer.wte.lora_A": torch.ones(2, 300), "transformer.wte.lora_B": torch.ones(8, 2)}
    torch.save(lora_weights, path)
    return Target(
        path, mutate_torch_save, partial(read_checkpoint, path, base=save_hf(), lora_scale=2, lora_targets="q,v")
    )


def build_peft_state_dict_target():
    path = Path("peft.pth")
    torch.save(build_peft_model(rank_pattern={}).state_dict(), path)  # one lora_scale needs one rank
    return Target(path, mutate_torch_save, partial(read_checkpoint, path, base=Path("hf"), lora_scale=2))


def build_trainer_file_target(name, mutate):
    directory = save_trainer_checkpoint()
    return Target(directory / name, mutate, partial(convert_training_run, directory))


def build_nanogpt_run_target():
    path, model = Path("ckpt.pt"), training.NanoGPT(ONE_LAYER)
    training.save_as_nanogpt(model, run_optimizer_step(model), ONE_LAYER, path)
    return Target(path, mutate_torch_save, partial(convert_training_run, path))


def build_distributed_run_target():
    directory = convert_without_verify(save_trainer_checkpoint(), "dcp", to="hf", format="dcp", optimizer=True)
    return Target(directory / ".metadata", mutate_bytes, partial(convert_training_run, directory))


def build_metadata_target():
    path = convert_without_verify(save_hf(), "model.safetensors")
    return Target(path, mutations.mutate_conversion_metadata, partial(export_model, path))


def build_settings_file_target():
    path = convert_without_verify(build_generation_config_target().path.parent, "model.bin", format="llmc")
    return Target(Path("model.bin.settings.json"), mutate_json, partial(export_model, path))


def build_swap_journal_target():
    """Simulate a process killed after it moved the old weights out of the output directory."""
    directory = save_hf()
    shutil.copytree(directory, "new")
    run = staging.get_staging_root(directory) / "run"
    for name in ("new", "in"):
        shutil.copytree("new", run / name)
    (directory / "model.safetensors").unlink()
    files = ["model.safetensors", "config.json"]
    (run / "swap").write_text(json.dumps([files[:1], files, files[::-1]]))
    return Target(run / "swap", mutate_json, partial(read_checkpoint, directory))


def build_text_target():
    source, path = save_hf(), Path("text.txt")
    path.write_text("I am a fan of 模型权重,\r\ncafé", encoding="utf-8")
    tokenizer = Tokenizer.find(source)

    def load():
        gpt2port.evaluate(source, path)
        text_file.read_calibration_ids(path, tokenizer)

    return Target(path, mutate_bytes, load)


TARGETS = {
    # Weights
    "index": partial(build_tensorflow_file_target, "model.ckpt.index", mutations.mutate_index),
    "index entries": partial(build_tensorflow_file_target, "model.ckpt.index", mutations.mutate_entries),
    "checkpoint state": partial(build_tensorflow_file_target, "checkpoint", mutate_bytes),
    **{format: partial(build_single_file_target, format) for format in ("llmc", "gguf", "safetensors", "pth", "onnx")},
    **{f"dcp {name}": partial(build_distributed_file_target, name) for name in (".metadata", "__0_0.distcp")},
    "h5": partial(build_read_only_format_target, save_h5, "tf_model.h5"),
    "msgpack": partial(build_read_only_format_target, save_msgpack, "flax"),
    **{
        f"preset {name}": partial(build_preset_file_target, name)
        for name in ("config.json", "model.weights.json", "tokenizer.json")
    },
    "shard index": build_shard_index_target,
    # Configs
    "table": build_table_target,
    "config.json": partial(build_hf_file_target, "config.json"),
    "generation_config.json": build_generation_config_target,
    # Tokenizers
    "BPE tokenizer.json": partial(build_hf_file_target, "tokenizer.json", "bpe_single_digits"),
    "RoBERTa tokenizer.json": partial(build_hf_file_target, "tokenizer.json", "roberta"),
    "WordPiece tokenizer.json": partial(build_hf_file_target, "tokenizer.json", "wordpiece_added_tokens"),
    "tokenizer_config.json": partial(build_hf_file_target, "tokenizer_config.json", "bpe_added_tokens"),
    "T5 tokenizer_config.json": partial(build_hf_file_target, "tokenizer_config.json", "t5"),
    "added_tokens.json": partial(build_hf_file_target, "added_tokens.json", "bpe_old_files"),
    "special_tokens_map.json": partial(build_hf_file_target, "special_tokens_map.json", "bpe_old_files"),
    "vocab.json": partial(build_hf_file_target, "vocab.json"),
    "merges.txt": partial(build_hf_file_target, "merges.txt", mutate=mutate_bytes),
    "vocab.txt": partial(build_hf_file_target, "vocab.txt", "wordpiece", mutate_bytes),
    "SentencePiece": partial(build_hf_file_target, "tokenizer.model", "sentencepiece_bpe", mutate_bytes),
    "SentencePiece with a normalizer": partial(
        build_hf_file_target, "spiece.model", "sentencepiece_unigram", mutate_bytes
    ),
    "meta.pkl": partial(build_hf_file_target, "meta.pkl", "characters_meta", mutations.mutate_pickle),
    "characters.json": partial(build_hf_file_target, "characters.json", "characters_list"),
    "GGUF BPE": partial(build_gguf_vocabulary_target, "bpe_added_tokens"),
    "GGUF WordPiece": partial(build_gguf_vocabulary_target, "wordpiece"),
    "GGUF SentencePiece": partial(build_gguf_vocabulary_target, "sentencepiece_bpe"),
    "GGUF unigram": partial(build_gguf_vocabulary_target, "sentencepiece_unigram"),
    "GGUF characters": partial(build_gguf_vocabulary_target, "characters_list"),
    "chat template": build_template_target,
    # Adapters
    "adapter_config.json": partial(build_adapter_file_target, "adapter_config.json", mutate_json),
    "adapter weights": partial(
        build_adapter_file_target, "adapter_model.safetensors", mutations.mutate_safetensors_header
    ),
    "LoRA state dict": build_lora_state_dict_target,
    "PEFT state dict": build_peft_state_dict_target,
    # Training runs
    "optimizer.pt": partial(build_trainer_file_target, "optimizer.pt", mutate_torch_save),
    "trainer_state.json": partial(build_trainer_file_target, "trainer_state.json", mutate_json),
    "nanoGPT run": build_nanogpt_run_target,
    "distributed run": build_distributed_run_target,
    # gpt2port's own files, and texts to evaluate or calibrate on
    "metadata": build_metadata_target,
    "settings file": build_settings_file_target,
    "swap journal": build_swap_journal_target,
    "text": build_text_target,
}
