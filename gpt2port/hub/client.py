"""HTTP requests: the Hub's endpoint, the token policy, retries and resumable downloads.

The HTTP client is huggingface_hub's, so both libraries share one proxy and certificate configuration.
"""

import os
import re
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from pathlib import Path
from urllib.parse import urlsplit

from huggingface_hub import HfApi, ModelInfo, constants, get_session, is_offline_mode, utils
from huggingface_hub.errors import HfHubHTTPError, OfflineModeIsEnabled
from huggingface_hub.utils import httpx

from gpt2port.errors import NetworkError
from gpt2port.hub.addresses import redact_credentials
from gpt2port.utils.display import escape_line, print_status, show_progress_bar
from gpt2port.utils.files import FileDigest, sync_and_rename

SEND_TOKEN_VARIABLE = "GPT2PORT_SEND_TOKEN"
TIMEOUT = httpx.Timeout(30, connect=10)  # seconds without a response
MAX_ATTEMPTS = 5  # consecutive attempts without progress
INITIAL_BACKOFF_SECONDS = 0.5  # doubles with each retry
MAX_RETRY_AFTER_SECONDS = 600  # the longest Retry-After that is honored; the Hub's rate limits reset within 300
_MAX_SKIPPED_BYTES = 4 << 20  # read and discarded to reach a range, if the server ignores Range
_MAX_TIMEOUT_SECONDS = 24 * 24 * 3600  # poll() takes milliseconds in 31 bits

# Some users of slow mirrors set these to decades, which overflows in huggingface_hub's HTTP library. No argument
# overrides them.
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_SECONDS)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_SECONDS)


class FetchError(NetworkError):
    """A server did not deliver a file. The message is a one-line cause, which the caller completes."""

    advice = "Try again, or set HF_ENDPOINT to another server."


class ServerUnavailableError(FetchError):
    """The server is unreachable, or every attempt failed."""

    advice = "Check the connection, or set HF_ENDPOINT to a mirror."


class RetryableError(Exception):
    """A transient failure that counts as `cost` attempts."""

    def __init__(self, cause: str, cost: float = 1, retry_after: int = 0) -> None:
        self.cause, self.cost, self.retry_after = cause, cost, retry_after


def get_endpoint() -> str:
    return (os.environ.get("HF_ENDPOINT") or "https://huggingface.co").rstrip("/")


def should_send_token() -> bool:
    """Return whether the endpoint gets the user's token: the Hub always does, and a mirror only on request."""
    parts = urlsplit(get_endpoint())
    return (parts.scheme, parts.netloc) == ("https", "huggingface.co") or os.environ.get(SEND_TOKEN_VARIABLE) == "1"


def format_status(response: httpx.Response) -> str:
    """Describe a failed response, with the Hub's explanation if it sends one."""
    status = f"HTTP {response.status_code} {response.reason_phrase}"
    explanation = response.headers.get("X-Error-Message", "").rstrip(".")
    if token := response.request.headers.get("Authorization", "").removeprefix("Bearer "):
        explanation = explanation.replace(token, "***")
    return escape_line(f"{status} ({redact_credentials(explanation):.500})" if explanation else status)


def fetch_model_info(api: HfApi, repo: str, revision: str | None = None) -> ModelInfo | None:
    """Return the repository's metadata, or None if a mirror sends something else, such as an HTML page."""
    try:
        return api.model_info(repo, revision=revision, timeout=constants.HF_HUB_ETAG_TIMEOUT)
    except HfHubHTTPError:  # some of these are ValueErrors too
        raise
    except ValueError, LookupError, TypeError, AttributeError:
        return None


def list_repo_files(info: ModelInfo) -> list[str]:
    return [str(file.rfilename) for file in info.siblings or []]


def call_with_retries[T](
    url: str, action: Callable[[], T], progress: bool = False, get_received_size: Callable[[], int] = lambda: 0
) -> T:
    """Call `action` until it succeeds or MAX_ATTEMPTS is reached. A permanent error, such as a 404, propagates."""
    attempt_count, max_size = 0.0, get_received_size()
    while True:
        try:
            with _wrap_transient_errors():
                return action()
        except RetryableError as error:
            attempt_count += error.cost
            if get_received_size() > max_size:  # on a poor connection, any progress resets the count
                attempt_count, max_size = 0, get_received_size()
            if attempt_count >= MAX_ATTEMPTS or error.retry_after > MAX_RETRY_AFTER_SECONDS:
                delay = f", with a Retry-After of {error.retry_after:,} seconds" if error.retry_after else ""
                raise ServerUnavailableError(f"{redact_credentials(url)}: {error.cause}{delay}") from None
            if error.retry_after and progress:
                print_status(f"The server is busy: waiting {error.retry_after} seconds to retry\n")
            backoff = INITIAL_BACKOFF_SECONDS * 2 ** (attempt_count - 1) if attempt_count else 0
            time.sleep(max(backoff, error.retry_after))


@contextmanager
def _wrap_transient_errors() -> Iterator[None]:
    """Raise RetryableError instead. It names only the class of a network error, whose text may quote the request."""
    try:
        yield
    except HfHubHTTPError as error:
        response = error.response
        if response.status_code in (408, 429) or response.status_code >= 500:
            raise RetryableError(format_status(response), retry_after=_parse_retry_after(response)) from None
        raise
    except OfflineModeIsEnabled:
        raise ServerUnavailableError("HF_HUB_OFFLINE is set") from None
    except (httpx.ConnectError, httpx.ConnectTimeout, httpx.ProxyError) as error:
        if "certificate" in str(error).lower():
            cause = "the certificate is not trusted; set SSL_CERT_FILE for a private certificate authority"
            raise RetryableError(cause, cost=MAX_ATTEMPTS) from None
        raise RetryableError(f"the server cannot be reached ({type(error).__name__})", cost=MAX_ATTEMPTS / 2) from None
    except httpx.TimeoutException:
        raise RetryableError("the request timed out") from None
    except httpx.InvalidURL, httpx.UnsupportedProtocol:
        raise RetryableError("invalid http(s) URL", cost=MAX_ATTEMPTS) from None
    except httpx.RequestError as error:
        raise RetryableError(f"the connection failed ({type(error).__name__})") from None
    except ImportError as error:  # a SOCKS proxy needs an extra package, which the error names
        raise FetchError(escape_line(error).rstrip(".")) from None


def _parse_retry_after(response: httpx.Response) -> int:
    """Return the delay in seconds that `response` requests. The Hub sends RateLimit even while quota remains."""
    limit = utils.parse_ratelimit_headers(response.headers)
    if limit and response.status_code == 429 and limit.remaining == 0:
        return limit.reset_in_seconds + 1  # the header is rounded down
    retry_after = response.headers.get("Retry-After", "")
    return int(retry_after) if retry_after.isdecimal() else 0


def set_progress_bars(enabled: bool) -> AbstractContextManager[object]:
    """Disable huggingface_hub's progress bars, unless `enabled`."""
    return nullcontext() if enabled or utils.are_progress_bars_disabled() else utils.disable_progress_bars()


def fetch_range(url: str, headers: dict[str, str], start: int, stop: int, size: int) -> bytes | None:
    """Fetch bytes [start, stop) of a file of `size` bytes. Return None if the server cannot serve that range."""
    with _stream_response(url, headers | {"Range": f"bytes={start}-{stop - 1}"}) as response:
        status, response_headers = response.status_code, response.headers
        if status == 206 and response_headers.get("Content-Range") == f"bytes {start}-{stop - 1}/{size}":
            body_offset = start
        elif status == 200 and response_headers.get("Content-Length") == str(size) and start <= _MAX_SKIPPED_BYTES:
            body_offset = 0  # the server ignores Range, so disconnect at `stop`
        else:
            return None
        data = bytearray()
        for chunk in response.iter_bytes():
            data += chunk
            if body_offset + len(data) > stop:
                break
    if body_offset + len(data) < stop:
        raise RetryableError(f"the transfer ended after {len(data):,} of {stop - body_offset:,} bytes")
    return bytes(data[start - body_offset : stop - body_offset])


def download_file(url: str, destination: Path, pin: FileDigest, *, progress: bool, label: str) -> None:
    """Download `url` to `destination` without a token, and keep it only if it matches `pin`.

    The caller holds a lock on `destination`. huggingface_hub's own download cannot resume after a kill, or read from
    OpenAI's host.
    """
    partial = destination.with_name(destination.name + ".partial")
    partial.touch()

    def attempt_download() -> None:
        if partial.stat().st_size < pin.size:
            _resume_download(url, partial, pin.size, label, progress)
        if not pin.matches_file(partial):
            partial.write_bytes(b"")
            raise RetryableError("the download does not match the pinned digest", cost=MAX_ATTEMPTS / 2)

    try:
        call_with_retries(url, attempt_download, progress, lambda: partial.stat().st_size)
        sync_and_rename(partial, destination)
    except HfHubHTTPError as error:
        raise FetchError(f"{redact_credentials(url)}: {format_status(error.response)}") from None
    finally:
        if partial.exists() and not partial.stat().st_size:
            partial.unlink()


def _resume_download(url: str, partial: Path, size: int, label: str, progress: bool) -> None:
    partial_size = partial.stat().st_size
    with _stream_response(url, {"Range": f"bytes={partial_size}-"} if partial_size else {}) as response:
        content_range = re.match(r"bytes (\d+)-", response.headers.get("Content-Range", ""))
        start = int(content_range[1]) if content_range and response.status_code == 206 else 0  # Range may be ignored
        if response.status_code == 416 or start > partial_size:
            partial.write_bytes(b"")
            raise RetryableError("the server cannot resume the partial download")
        length = response.headers.get("Content-Length", "")
        is_whole_file = response.status_code == 200 and "Content-Encoding" not in response.headers
        if is_whole_file and length.isdecimal() and int(length) != size:
            raise FetchError(f"{redact_credentials(url)}: Content-Length is {int(length):,}; expected {size:,}")
        with partial.open("r+b") as file, show_progress_bar(label, size, progress, start) as advance:
            file.seek(start)
            for chunk in response.iter_bytes():
                advance(file.write(chunk))
                file.flush()  # a killed run resumes from what reached the file
                if file.tell() > size:  # an endless response must not fill the disk
                    break
            if file.tell() < size:
                raise RetryableError(f"the transfer ended after {file.tell():,} of {size:,} bytes")


@contextmanager
def _stream_response(url: str, headers: dict[str, str]) -> Iterator[httpx.Response]:
    """GET `url`, and raise for any error but an unsatisfiable range. httpx sends no token on to another host."""
    headers = {"Accept-Encoding": "identity", "user-agent": "gpt2port"} | headers
    # Under HF_HUB_OFFLINE the shared client rejects every host, but that setting applies only to the Hub.
    with (
        httpx.Client() if is_offline_mode() else nullcontext(get_session()) as client,
        client.stream("GET", url, headers=headers, timeout=TIMEOUT, follow_redirects=True) as response,
    ):
        if not (response.is_success or response.status_code == 416):
            raise HfHubHTTPError(format_status(response), response=response)
        yield response
