"""Parses Hub addresses and URLs. Every source is checked here, so this module imports no HTTP client."""

import os
import re
from dataclasses import dataclass
from urllib.parse import quote, unquote_plus

from gpt2port.errors import Gpt2PortError, InvalidOptionError
from gpt2port.utils.display import quote_argument

REPO_NAME_PATTERN = r"\w[\w.-]*"  # of an owner or a repository
_HUB_URL = re.compile(r"(?i:(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co)(?:/([^?#]*))?(?:[?#].*)?")
_MODEL_PAGE = re.compile(
    rf"({REPO_NAME_PATTERN}(?:/{REPO_NAME_PATTERN})?)(?:/(?:tree|blob|resolve|raw|commit)/(.+))?", re.ASCII
)
_VIEWED_FILE = re.compile(r"[?&]show_file_info=([^&#]+)")  # the path of the file in the page's side panel
_REVISION_AND_REST = re.compile(r"(refs/\w+/[^/]+|[^/]+).*")  # any other slash in a revision is written %2F
_OTHER_REPOSITORY = re.compile(rf"(dataset|space)s/({REPO_NAME_PATTERN}/{REPO_NAME_PATTERN})", re.ASCII)
_URL = re.compile(r"([a-z][a-z0-9+]+)://", re.IGNORECASE)
_OPENAI_URL = re.compile(r"//(?:openaipublic\.[\w.]+|storage\.googleapis\.com)/gpt-2/models/(\d+M)\b")
ADDRESS_ADVICE = "Write hf://OWNER/NAME[@REVISION][/SUBFOLDER or /FILE]."


@dataclass
class Address:
    """The location of a model on the Hub."""

    repo: str
    revision: str
    subfolder: str
    file: str = ""  # in `subfolder`; empty selects the only model there

    def __str__(self) -> str:
        revision = "" if self.revision == "main" else f"@{self.revision}"
        return "/".join(filter(None, [f"hf://{self.repo}{revision}", self.subfolder, self.file]))


def parse_hub_source(source: object) -> str | None:
    """Return `source` as an `hf://` address, or None if it is a path. Raise for a URL that is not the Hub's."""
    if not isinstance(source, str):
        return None
    if source.lower().startswith("hf://"):
        _validate_repo_type(source, source[len("hf://") :])
        return source
    if not is_url(source):
        return None
    hub_url = _HUB_URL.fullmatch(source)
    if not hub_url:
        raise _build_url_error(source)

    route, redacted_url = (hub_url[1] or "").rstrip("/"), redact_credentials(source)
    _validate_repo_type(redacted_url, route)
    if not (page := _MODEL_PAGE.fullmatch(route)):
        raise InvalidOptionError(f"{redacted_url} is not the URL of a model or of a model file.", ADDRESS_ADVICE)
    repo, revision_and_path = page[1].removesuffix(".git"), page[2]
    if viewed := _VIEWED_FILE.search(source):
        revision = _REVISION_AND_REST.sub(r"\1", revision_and_path or "main")
        revision_and_path = f"{revision}/{quote(unquote_plus(viewed[1]), errors='replace')}"
    return f"hf://{repo}@{revision_and_path}" if revision_and_path else f"hf://{repo}"


def is_url(text: str) -> bool:
    """Return whether `text` is a URL and not an existing path. A Hub URL may omit its https:// scheme."""
    return bool(_HUB_URL.fullmatch(text) or _URL.match(text)) and not os.path.lexists(text)


def format_hub_hint(name: str) -> str:
    """Return a hint to write hf://`name` if the missing path `name` looks like OWNER/NAME, and otherwise ""."""
    owner, _, repo = name.partition("/")
    is_file_name = re.search(r"\.[a-z]\w*$", repo)
    has_repo_syntax = re.fullmatch(f"{REPO_NAME_PATTERN}/{REPO_NAME_PATTERN}", name, re.ASCII)
    is_repo_id = has_repo_syntax and not (is_file_name or os.path.lexists(owner))
    return f"If you mean the model on the Hugging Face Hub, write hf://{name}. " if is_repo_id else ""


def redact_credentials(text: str) -> str:
    """Remove credentials and query strings from the URLs in `text`."""
    return re.sub(r"(?<=//)\S*@|\?[^ ']*", "", text)


def _validate_repo_type(source: str, route: str) -> None:
    if match := _OTHER_REPOSITORY.match(route):
        kind, repo = match.groups()
        command = f"hf download {repo} --repo-type {kind} --local-dir {repo.partition('/')[2]}"
        raise InvalidOptionError(
            f"{source} is a {kind} on the Hub, not a model.",
            f"If it contains one, run `{command}`, and give the model's path in that directory.",
        )


def _build_url_error(url: str) -> Gpt2PortError:
    redacted_url = redact_credentials(url)
    if _HUB_URL.fullmatch(redacted_url):
        return InvalidOptionError(f"{redacted_url} contains credentials.", "Remove them, and run `hf auth login`.")
    if size := _OPENAI_URL.search(url):
        advice = f"For OpenAI's model, give {size[1]} as the source."
    elif url.lower().startswith("http"):
        command = f"curl -LO {quote_argument(url) if redacted_url == url else 'URL'}"
        advice = f"Download the file with `{command}`, and give its path. For a mirror of the Hub, set HF_ENDPOINT."
    else:
        advice = "Give the model's path on this machine."
    return InvalidOptionError(f"{redacted_url} is a URL, and gpt2port supports only huggingface.co URLs.", advice)
