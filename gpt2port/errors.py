"""The exception hierarchy. Each error has a `code`; its message names the file, the cause and the next step.

docs/library.md lists the codes. Logic reads an error's class or code, never its message.
"""

import errno
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Self

from gpt2port.utils.display import join_lines

_ADVICE_BY_ERRNO = {
    errno.ENOSPC: "Free some space on that file system, or choose another.",
    errno.EDQUOT: "Free some space within the quota, or choose another file system.",
    errno.EFBIG: "Choose a file system that allows larger files, or raise `ulimit -f`.",
    errno.EROFS: "Choose a path on a writable file system.",
    errno.ENAMETOOLONG: "Choose a shorter path.",
    errno.EMFILE: "Close some files, or raise `ulimit -n`.",
    errno.ENOMEM: "Free some memory, or raise `ulimit -v`.",
    errno.EIO: "Check the drive or the mount, and try again.",
}


class Gpt2PortError(Exception):
    """The base class of every error that gpt2port raises.

    Each argument is one line of the message, so that a name with a line break in it cannot add another.
    """

    code = "error"

    def __str__(self) -> str:
        return join_lines(*self.args)


class InvalidOptionError(Gpt2PortError):
    """An argument has an invalid type or value, or conflicts with another argument or with the source."""

    code = "invalid_option"


class MissingOptionError(Gpt2PortError):
    """The result depends on a value that no file states and no measurement determines. An option supplies it."""

    code = "missing_option"


class SourceNotFoundError(Gpt2PortError):
    """The path, repository or revision does not exist, or contains no model."""

    code = "source_not_found"


class UnsupportedFormatError(Gpt2PortError):
    """The file may be intact, but its format, or a feature of its format, is not supported."""

    code = "unsupported_format"


class CorruptFileError(Gpt2PortError):
    """A file is truncated, malformed or incomplete, or fails its checksum."""

    code = "corrupt_file"

    @classmethod
    def from_cause(cls, path: object, cause: str) -> Self:
        return cls(f"{path} is corrupt: {cause}.", "Copy or download the file again.")


class NonFiniteValueError(Gpt2PortError):
    """A weight or a logit is NaN or infinite, or would overflow the target dtype."""

    code = "non_finite_value"


class InvalidConfigError(Gpt2PortError):
    """A config has an invalid value, or contradicts the tensors or another config."""

    code = "invalid_config"


class UnsupportedModelError(Gpt2PortError):
    """The checkpoint or class computes something that gpt2port does not implement."""

    code = "unsupported_model"


class LayoutMismatchError(Gpt2PortError):
    """Tensor names or shapes do not match the layout, the user's module or the other model."""

    code = "layout_mismatch"


class IncompatibleTargetError(Gpt2PortError):
    """The target layout, format or module cannot represent the model."""

    code = "incompatible_target"


class InvalidTableError(Gpt2PortError):
    """A mapping table is malformed."""

    code = "invalid_table"


class TokenizerError(Gpt2PortError):
    """The tokenizer or its chat template is missing, invalid or unsupported, or does not match the model."""

    code = "tokenizer_error"


class AdapterError(Gpt2PortError):
    """A LoRA adapter is invalid or unsupported, or does not match its base model."""

    code = "adapter_error"


class OptimizerStateError(Gpt2PortError):
    """Optimizer state is missing or unsupported, or does not match the model."""

    code = "optimizer_state_error"


class ModuleExecutionError(Gpt2PortError):
    """The user's module cannot be imported, built, copied or run."""

    code = "module_execution_failed"


class DestinationError(Gpt2PortError):
    """The output path or repository is in use, or writing it would destroy other data."""

    code = "destination_conflict"


class VerificationError(Gpt2PortError):
    """An output failed a check, and was not kept."""

    code = "verification_failed"


class LimitExceededError(Gpt2PortError):
    """An input exceeds a limit in docs/limits.md."""

    code = "limit_exceeded"


class NetworkError(Gpt2PortError):
    """A download or an upload failed, or the server refused it."""

    code = "network_error"


class MissingDependencyError(Gpt2PortError):
    """An optional package or an external program is not installed, or does not start."""

    code = "missing_dependency"


class ResourceError(Gpt2PortError):
    """The operating system refused a file operation, or memory ran out."""

    code = "resource_error"


def get_advice(error: OSError) -> str:
    """Return the next step for the error's errno."""
    return _ADVICE_BY_ERRNO.get(error.errno or 0, "Check the path and its permissions.")


@contextmanager
def wrap_resource_errors() -> Iterator[None]:
    """Convert an OSError or a failed allocation into a ResourceError."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        prefix = f"{error.filename}: " if error.filename else ""
        raise ResourceError(f"{prefix}{error.strerror or error}.", get_advice(error)) from error
    except (MemoryError, RuntimeError) as error:
        # torch's CPU allocator raises a plain RuntimeError, so only the text identifies it.
        is_torch_allocation = "DefaultCPUAllocator" in str(error) or "out of memory" in str(error)
        if not (isinstance(error, MemoryError) or is_torch_allocation):
            raise
        advice = "Free some memory, or use a smaller model, dtype, batch or prompt."
        raise ResourceError("Out of memory.", advice) from error
