"""Selects the program that reads an output, and runs the output in it. No reader of gpt2port's is involved."""

import importlib.metadata
import importlib.util
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from gpt2port.errors import Gpt2PortError, IncompatibleTargetError, InvalidOptionError, MissingDependencyError
from gpt2port.formats import onnx
from gpt2port.formats.container import Format
from gpt2port.mapping import Table, list_builtin_layouts, load_table
from gpt2port.model.config import DEFAULT_EPSILON, ModelConfig
from gpt2port.utils.arguments import format_option
from gpt2port.utils.display import escape_line
from gpt2port.verification.report import Check
from gpt2port.verification.runtimes.expected import ExpectedOutputs


@dataclass(frozen=True)
class Program:
    name: str
    runner: str  # MODULE.FUNCTION in runtimes/, which takes the path, the expected outputs and `arguments`
    formats: tuple[str, ...]
    package: str = ""  # the Python package that it needs
    commands: tuple[str, ...] = ()  # or the commands; then the runner's module has `get_version`
    custom_install_hint: str = ""
    arguments: tuple[str, ...] = ()
    has_fixed_hyperparameters: bool = False  # it has only GPT-2's intermediate size, activation and epsilon

    @property
    def install_hint(self) -> str:
        if self.commands:
            return f"Put {' and '.join(self.commands)} on the PATH (`conda install -c conda-forge {self.name.lower()}`)"
        return self.custom_install_hint or f"Run `pip install {self.package.replace('_', '-')}`"

    def prove(self, path: Path, expected: ExpectedOutputs) -> Check:
        """Compare the program's outputs with `expected`. `path` is the weights file or a TensorFlow prefix."""
        self.require_supported(expected.config)
        title = self.name
        try:
            module_name, function_name = self.runner.split(".")
            module = importlib.import_module(f"{__package__}.runtimes.{module_name}")
            # A distribution may have another name than its package, as tensorflow-cpu does.
            version = (
                module.get_version() if self.commands else getattr(sys.modules.get(self.package), "__version__", "")
            )
            title = f"{self.name} {version or importlib.metadata.version(self.package)}"
            comparisons = getattr(module, function_name)(path, expected, *self.arguments)
        except Gpt2PortError:
            raise
        except Exception as error:  # whatever stops the program here would stop it for the user
            cause = " ".join(str(error).split())
            detail = escape_line(f"{title} could not run it: {type(error).__name__}: {cause:.300}")
            return Check("proof", "failed", detail, "program_error")
        mismatches = [comparison for comparison in comparisons if not comparison.is_match]
        detail = escape_line(f"{title}: " + "; ".join(comparison.detail for comparison in mismatches or comparisons))
        return Check.from_condition("proof", not mismatches, detail, "program_match", "program_mismatch")

    def require_supported(self, config: ModelConfig) -> None:
        """Raise if the program cannot run `config`, such as exact GELU in the book's class."""
        if not self.has_fixed_hyperparameters:
            return
        for setting, value, fixed in [
            ("intermediate size", config.n_inner, 4 * config.n_embd),
            ("activation", config.activation, "tanh"),
            ("epsilon", config.epsilon, DEFAULT_EPSILON),
            ("attention scale", config.attention_scales or "GPT-2's", "GPT-2's"),
        ]:
            if value != fixed:
                raise IncompatibleTargetError(
                    f"This model cannot be proved in {self.name}: its {setting} is {value}, and the class has {fixed}.",
                    f"Convert it with {format_option('to', 'hf')}, or omit {format_option('prove', True)}.",
                )


_BOOK_CLASSES = {"GPTModel": "ch04.GPTModel", "GPTModelFast": "ch04.GPTModelFast", "kv_cache": "kv_cache.gpt2.GPTModel"}
_PROGRAMS = {  # by the `program` key of a table
    "transformers": Program("transformers", "torch_libraries.run_transformers", ("safetensors", "pth"), "transformers"),
    # A safetensors file cannot store TransformerLens's config.
    "transformer-lens": Program(
        "TransformerLens", "torch_libraries.run_transformer_lens", ("pth",), "transformer_lens"
    ),
    "llama.cpp": Program("llama.cpp", "llama_cpp.run_model", ("gguf",), commands=("llama-server", "llama-quantize")),
    "ollama": Program("Ollama", "ollama.run_model", ("gguf",), commands=("ollama",)),
    "onnxruntime": Program(
        "ONNX Runtime", "onnxruntime.run_model", ("onnx",), "onnxruntime", custom_install_hint=onnx.INSTALL_ADVICE
    ),
    "tensorflow": Program("TensorFlow", "tensorflow.run_model", ("tf",), "tensorflow"),
} | {
    f"book:{key}": Program(
        name=f"the book's {class_path}, llms-from-scratch",
        runner="torch_libraries.run_book_class",
        formats=("pth", "safetensors"),
        package="llms_from_scratch",
        custom_install_hint="Run `pip install --no-deps llms-from-scratch safetensors`",
        arguments=(class_path,),
        has_fixed_hyperparameters=True,
    )
    for key, class_path in _BOOK_CLASSES.items()
}


def select_program(table: Table, format: Format, config: ModelConfig | None, prove: bool) -> Program | None:
    """Return the program that verification runs, if any. A graph file is run even without `prove`."""
    return find_program(table, format.name, config, prove=prove) if prove or format.stores_graph else None


def find_program(table: Table, format: str, config: ModelConfig | None = None, *, prove: bool = True) -> Program:
    """Return the program that reads `table`. Raise if it is unknown, not installed, or cannot run `config`."""
    if table.program is None or not _has_builtin_tensor_names(table):
        layouts = ", ".join(name for name in list_builtin_layouts() if load_table(name).program)
        raise InvalidOptionError(
            f"{format_option('prove', True)} knows no program that reads the {table.name} layout.",
            f"Omit {format_option('prove', True)}, or choose one of these layouts: {layouts}.",
        )
    program = _PROGRAMS[table.program]
    if format not in program.formats:
        raise InvalidOptionError(
            f"The {table.name} layout is proved in {program.name}, which does not read the {format} format.",
            f"Omit {format_option('prove', True)}, or choose the format {' or '.join(program.formats)}.",
        )
    if config:
        program.require_supported(config)
    if not is_installed(table.program):
        raise MissingDependencyError(
            f"The {table.name} layout is verified in {program.name}, which is not installed.",
            f"{program.install_hint}, or omit {format_option('prove', True)}." if prove else f"{program.install_hint}.",
        )
    return program


def is_installed(program: str) -> bool:
    """Return whether `program`, a value of a table's `program` key, is installed. Nothing is imported."""
    spec = _PROGRAMS[program]
    if spec.commands:
        return all(shutil.which(command) for command in spec.commands)
    return importlib.util.find_spec(spec.package) is not None


def _has_builtin_tensor_names(table: Table) -> bool:
    """Return whether `table` keeps the tensor names of the built-in table from which it inherits `program`."""
    builtin = [other for other in map(load_table, list_builtin_layouts()) if other.program == table.program]
    actual, *candidates = (
        (layout.wrapper.key, {name for rule in layout.rules.values() for name in rule.to})
        for layout in (table, *builtin)
    )
    return actual in candidates
