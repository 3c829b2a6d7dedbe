"""push: uploads a verified directory for transformers to the Hugging Face Hub."""

import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Unpack

from huggingface_hub import CommitOperation, CommitOperationAdd, CommitOperationDelete, HfApi, get_token

from gpt2port import publishing
from gpt2port.api.convert import convert
from gpt2port.errors import InvalidOptionError
from gpt2port.export.destination import LabeledPath
from gpt2port.hub import client
from gpt2port.hub.addresses import parse_hub_source, redact_credentials
from gpt2port.hub.repos import is_repo_name
from gpt2port.options import PushOptions, Source, public
from gpt2port.source_loader import load_checkpoint_metadata
from gpt2port.utils.display import Report, escape_line
from gpt2port.utils.notes import Note
from gpt2port.verification.programs import is_installed
from gpt2port.verification.report import Conversion


@dataclass(repr=False)
class Publication(Report):
    url: str
    private: bool
    files: list[str]
    conversion: Conversion

    def __str__(self) -> str:
        summary = f"Pushed {', '.join(self.files)} to {self.url} ({'private' if self.private else 'public'})"
        return "\n".join([escape_line(summary), *str(self.conversion).splitlines()[1:]])


@public
def push(
    source: Source, repo: str, *, public: bool = False, force: bool = False, **options: Unpack[PushOptions]
) -> Publication:
    """Convert a model for transformers, verify it, and upload it to `repo` (OWNER/NAME) in one commit.

    The repository is private unless `public`. Weights that it already has are replaced only with `force`.
    The source directory's README.md and license files are uploaded too, unless the repository has its own.
    """
    repo = (parse_hub_source(repo) or repo).removeprefix("hf://models/").removeprefix("hf://")
    if "/" not in repo or not is_repo_name(repo):
        raise InvalidOptionError(f"{repo} is not a repository name.", "Write OWNER/NAME.")
    token = get_token() if client.should_send_token() else None
    # With token=False, the client still sends the stored token with large files. A dummy value prevents that.
    api = HfApi(endpoint=client.get_endpoint(), token=token if client.should_send_token() else "withheld")
    with publishing.wrap_push_errors(repo, token):
        repo_names, private = publishing.validate_repository(api, repo, public, force)
    with tempfile.TemporaryDirectory(prefix="gpt2port-") as temporary_root:
        directory = Path(temporary_root, "model")
        checkpoint = load_checkpoint_metadata(source, options)
        documents = publishing.read_documents(source, checkpoint)
        has_tokenizer = checkpoint.own_tokenizer and not checkpoint.is_tokenizer_inferred
        repo_files = {} if has_tokenizer else publishing.copy_repo_tokenizer(repo, repo_names, directory)
        output = LabeledPath(directory, repo)
        conversion = convert(checkpoint, output, to="hf", force=True, prove=is_installed("transformers"), **options)
        publishing.ensure_tokenizer_json(directory, repo_names)
        documents.setdefault(publishing.CARD_NAME, publishing.build_model_card(repo, conversion).encode())
        if kept := ", ".join(name for name in documents if name in repo_names):
            text = f"kept the repository's own {kept}, which may describe an earlier model; `hf upload` replaces a file"
            conversion.notes.append(Note("repository_documents_kept", text))
        for name in documents.keys() - repo_names:
            (directory / name).write_bytes(documents[name])
        files = sorted(path.name for path in directory.iterdir() if path.is_file())
        files = [
            name for name in files if name not in repo_files or repo_files[name] != (directory / name).read_bytes()
        ]
        operations: list[CommitOperation] = [
            *(CommitOperationAdd(name, directory / name) for name in files),
            *map(CommitOperationDelete, publishing.list_superseded_files(repo_names, directory)),
        ]
        with publishing.wrap_push_errors(repo, token), client.set_progress_bars(options.get("progress", False)):
            api.create_repo(repo, private=private, exist_ok=True)
            api.create_commit(repo, operations, commit_message="Upload a GPT-2 converted with gpt2port")
    return Publication(f"{redact_credentials(client.get_endpoint())}/{repo}", private, files, conversion)
