"""Prepares a push to the Hub: the repository files that it may replace, and the model card."""

import os
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import yaml
from huggingface_hub import HfApi
from huggingface_hub.errors import RepositoryNotFoundError

from gpt2port.errors import DestinationError, Gpt2PortError, NetworkError
from gpt2port.formats.hf_directory import is_adapter_directory, is_model_directory
from gpt2port.formats.shards import ADAPTER_CONFIG_FILE, ADAPTER_WEIGHT_FILES
from gpt2port.hub import client
from gpt2port.hub.addresses import parse_hub_source, redact_credentials
from gpt2port.hub.repos import fetch_model, fetch_optional_files, is_repo_name
from gpt2port.mapping.names import matches_any_glob, summarize_names
from gpt2port.model.checkpoint import Checkpoint
from gpt2port.options import Source
from gpt2port.tokenizer import FILE_NAMES, STYLES, Tokenizer, list_files_to_replace
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import escape_control_characters, escape_line
from gpt2port.utils.files import file_exists, iter_text_chunks, open_text, read_json
from gpt2port.verification.report import Conversion

CARD_NAME = "README.md"
_DOCUMENT_NAME = re.compile(  # with a qualifier, as in LICENSE-MIT, only in uppercase: license_plates.txt is data
    r"(?i:readme\.md)"
    r"|((?i:licen[cs]e|copying|notice)|([A-Z]+[-_])?LICEN[CS]E([-_.][A-Z][A-Z\d.-]*)?)(?i:\.md|\.txt|\.rst)?"
)
_HUB_DOCUMENT_NAMES = [  # requested one by one, since a mirror may not list its files
    CARD_NAME,
    *("LICENSE.rst", "LICENSE-MODEL", "LICENSE-MIT", "LICENSE-APACHE", "MODEL_LICENSE"),
    *(stem + suffix for stem in ("LICENSE", "LICENCE", "COPYING", "NOTICE") for suffix in ("", ".md", ".txt")),
]
_FRONT_MATTER = re.compile(r"\A(\s*---\n)((?:(?!---).*\n)*)(?=---)")
_CARD_FILTERS: dict[str, Callable[[str], bool]] = {  # for each key of the front matter, which values are dropped
    "base_model": lambda name: not is_repo_name(name) or os.path.lexists(name),
    "base_model_relation": lambda relation: relation == "adapter",
    "tags": lambda tag: tag.startswith("base_model:adapter:"),
}
_TASKS = {"GPT2ForSequenceClassification": "text-classification", "GPT2ForTokenClassification": "token-classification"}
_WEIGHTS_PATTERNS = ["*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.h5", "*.msgpack", "*.onnx", "*.index.json"]
# The files that transformers loads as the model: the weights, their shards and the two configs.
_MODEL_FILE = re.compile(
    r"model(-\d+-of-\d+)?\.safetensors(\.index\.json)?"
    r"|pytorch_model(-\d+-of-\d+)?\.bin(\.index\.json)?"
    r"|(generation_)?config\.json"
)


def validate_repository(api: HfApi, repo: str, public: bool, force: bool) -> tuple[list[str], bool]:
    """Raise if the push needs `public` or `force`. Return the repository's files, and whether it will be private."""
    try:
        info = client.call_with_retries(client.get_endpoint(), lambda: client.fetch_model_info(api, repo))
    except RepositoryNotFoundError:
        return [], not public
    if info is None:
        raise client.FetchError("the server's /api/models response is not valid repository metadata")
    if not info.private and not public:
        raise DestinationError(
            f"{repo} is public, so anyone could download these weights.",
            f"Add {format_option('public', True)}, or choose another name.",
        )
    repo_files = client.list_repo_files(info)
    protected_patterns = [*_WEIGHTS_PATTERNS, ADAPTER_CONFIG_FILE, *STYLES["hf"]]
    model_files = {*filter(_MODEL_FILE.fullmatch, repo_files), *list_files_to_replace(repo_files, "hf")}
    conflicts = [name for name in repo_files if name in model_files or matches_any_glob(name, protected_patterns)]
    if conflicts and not force:
        raise DestinationError(
            f"{repo} already has {summarize_names(conflicts)}.",
            f"Replace them with {format_option('force', True)}, or choose another name.",
        )
    return repo_files, bool(info.private)


def copy_repo_tokenizer(repo: str, repo_files: list[str], directory: Path) -> dict[str, bytes]:
    """Copy the repository's tokenizer into `directory`, so that a conversion treats it as an existing output's.

    config.json is included, since it may set tokenizer_class. Return the files by name.
    """
    if set(FILE_NAMES).isdisjoint(repo_files):
        return {}
    snapshot_directory = fetch_model(f"hf://{repo}", weights=False).directory
    if not (tokenizer := Tokenizer.find(snapshot_directory)):
        return {}
    paths = [*tokenizer.paths, *snapshot_directory.glob("config.json")]
    files = {path.relative_to(snapshot_directory).as_posix(): path.read_bytes() for path in paths}
    for name, data in files.items():
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).write_bytes(data)
    return files


def ensure_tokenizer_json(directory: Path, repo_files: list[str]) -> None:
    """Add a tokenizer.json to `directory`, if transformers would otherwise load an unrelated tokenizer.model."""
    tokenizer = Tokenizer.find(directory)
    retained_names = set(repo_files) - set(list_files_to_replace(repo_files, "hf"))
    if tokenizer and "tokenizer.model" in retained_names:
        for name, data in tokenizer.build_files("hf", other_names=retained_names).items():
            if not (directory / name).exists():
                (directory / name).write_bytes(data)


def list_superseded_files(repo_files: list[str], directory: Path) -> list[str]:
    """Return those of `repo_files` that would override or contradict the files in `directory`, and must be deleted."""
    stale_names = [name for name in repo_files if _MODEL_FILE.fullmatch(name)]
    if ADAPTER_CONFIG_FILE in repo_files:  # transformers would load the adapter, and not the new weights
        stale_names += [name for name in repo_files if name in (ADAPTER_CONFIG_FILE, *ADAPTER_WEIGHT_FILES)]
    if Tokenizer.find(directory):
        stale_names += list_files_to_replace(repo_files, "hf")
    return [name for name in stale_names if not (directory / name).exists()]


@contextmanager
def wrap_push_errors(repo: str, token: str | None) -> Iterator[None]:
    """Convert any failure of the Hub's client into a NetworkError that does not contain `token`."""
    try:
        yield
    except client.FetchError as error:
        raise NetworkError(f"Could not push to {repo}: {error}.", "Check the connection, and try again.") from None
    except Gpt2PortError:
        raise
    except Exception as error:  # the client raises its own errors, and its HTTP library's
        cause = " ".join(str(error).split()) or type(error).__name__
        cause = redact_credentials(cause.replace(token, "***") if token else cause)
        advice = "Log in with `hf auth login`, with a token that may write there."
        if getattr(getattr(error, "response", None), "status_code", None) not in (401, 403, 404):
            advice = "Correct that, and push again."
        elif not client.should_send_token():
            advice = f"HF_ENDPOINT is not the Hub, so it got no token: set {client.SEND_TOKEN_VARIABLE}=1 to send it."
        raise NetworkError(f"Could not push to {repo}: {cause}", advice) from None


# ---- The model card and the license.


def read_documents(source: Source, checkpoint: Checkpoint) -> dict[str, bytes]:
    """Return the source's README and license files, by their names in the repository.

    Those next to a standalone weights file belong to the surrounding project, and are not published.
    """
    directory = checkpoint.container.path.parent
    if address := parse_hub_source(source):
        paths = fetch_optional_files(address, _HUB_DOCUMENT_NAMES)
    else:
        if source and Path(source).expanduser().is_dir():
            directory = Path(source).expanduser()
        elif not (is_model_directory(directory) or is_adapter_directory(directory)):
            return {}
        paths = sorted(
            path for path in directory.iterdir() if _DOCUMENT_NAME.fullmatch(path.name) and file_exists(path)
        )
    documents = {path.name: path.read_bytes() for path in paths if path.name.lower() != CARD_NAME.lower()}
    for path in paths:
        if path.name not in documents and (text := _read_card(path)).strip():
            documents[CARD_NAME] = text.encode()
    return documents


def _read_card(path: Path) -> str:
    """Return the card, with the front matter corrected for the output: a merged model for transformers."""
    with open_text(path.open("rb")) as file:
        text = "".join(iter_text_chunks(file, path))
    return _FRONT_MATTER.sub(lambda match: match[1] + _correct_front_matter(match[2]), text)


def _correct_front_matter(text: str) -> str:
    """Set `library_name`, and drop adapter tags and local base models. Comments survive unless an entry is dropped."""
    text = re.sub(r"(?m)^library_name:.*", "library_name: transformers", text)
    try:
        original = yaml.safe_load(text)
    except yaml.YAMLError, ValueError, RecursionError:  # the Hub reports invalid front matter
        return text
    if not isinstance(original, dict):
        return text
    metadata = dict(original)
    for key, should_drop in _CARD_FILTERS.items():
        values = metadata.get(key)
        values = values if isinstance(values, list) else [values]
        kept = [value for value in values if not (isinstance(value, str) and should_drop(value))]
        if kept != values:
            metadata[key] = kept
            if not kept:
                del metadata[key]
    return text if metadata == original else yaml.safe_dump(metadata, sort_keys=False, allow_unicode=True)


def build_model_card(repo: str, conversion: Conversion) -> str:
    """Return a README for `repo`. It has no local paths, and generated text is in a code block to prevent markup."""
    config, verification = conversion.config, conversion.verification
    assert config and verification
    class_name = read_json(conversion.path / "config.json")["architectures"][0]
    task = _TASKS.get(class_name, "text-generation")
    # The pipeline's default is 256 new tokens, which would overrun a short context.
    call = 'model("I am")' if class_name in _TASKS else f'model("I am", max_new_tokens={min(20, config.n_ctx // 2)})'
    example = ["from transformers import pipeline", "", f'model = pipeline("{task}", "{repo}")', call]
    if not Tokenizer.find(conversion.path):  # a pipeline takes only text
        example = [f"from transformers import {class_name}", "", f'model = {class_name}.from_pretrained("{repo}")']
    lines = ["---", "library_name: transformers", f"pipeline_tag: {task}", "tags: [gpt2, gpt2port]", "---", ""]
    lines += [f"# `{repo}`", "", "A GPT-2 model, converted and verified with gpt2port.", ""]
    lines += ["| layers | hidden size | heads | context | vocabulary | dtype |", "| --- " * 6 + "|"]
    sizes = [config.n_layer, config.n_embd, config.n_head, config.n_ctx, config.n_vocab, conversion.dtype]
    lines += ["| " + " | ".join(map(str, sizes)) + " |", "", "```python", *example, "```", ""]
    check_lines = [escape_line(f"- {check.name}, {check.status}: {check.detail}") for check in verification.checks]
    lines += ["## Verification", "", *check_lines]
    if verification.text:
        sample = escape_control_characters(verification.text)
        lines += ["", "Greedy text:", "", textwrap.indent(sample, "    ", lambda line: True)]
    return "\n".join(lines) + "\n"
