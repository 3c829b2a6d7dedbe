"""The library in a real Jupyter kernel, and the example notebook."""

from pathlib import Path

import pytest

import peers
from models import TinyGPT2

EXAMPLE = Path(__file__).parents[1] / "examples/book-chapter-5.ipynb"


@pytest.fixture(autouse=True)
def _isolated_profile(tmp_path, monkeypatch):
    """Make the kernel use this Python, and ignore the user's startup files."""
    for variable in ("IPYTHONDIR", "JUPYTER_DATA_DIR"):
        monkeypatch.setenv(variable, str(tmp_path / variable))


def execute_notebook(notebook):
    """Execute `notebook`, and return each code cell's outputs."""
    peers.require_module("ipykernel")
    peers.require_module("nbclient").execute(notebook, cwd=".", timeout=600)
    return [cell.outputs for cell in notebook.cells if cell.cell_type == "code"]


def run_cells(*sources):
    v4 = peers.require_module("nbformat").v4
    return execute_notebook(v4.new_notebook(cells=[v4.new_code_cell(source) for source in sources]))


def get_stream_text(outputs, name):
    return "".join(output.text for output in outputs if output.get("name") == name)


def test_the_example_loads_the_books_model_and_exports_it(real_124m):
    transformers = peers.require_module("transformers")
    peers.require_book_module()
    notebook = peers.require_module("nbformat").read(EXAMPLE, as_version=4)
    assert not any(cell.get("outputs") for cell in notebook.cells)
    # The cost of checking the class is proportional to its context length.
    (config_cell,) = [cell for cell in notebook.cells if '"context_length": 1024' in cell.source]
    config_cell.source = config_cell.source.replace('"context_length": 1024', '"context_length": 32')
    notebook.cells.append(peers.require_module("nbformat").v4.new_code_cell("import sys; 'tensorflow' in sys.modules"))

    built, loaded, generated, saved, used_tensorflow = execute_notebook(notebook)
    assert built == [] and used_tensorflow[0].data["text/plain"] == "False"
    assert "GPTModel" in loaded[-1].data["text/plain"] and "my-gpt2" in saved[-1].data["text/plain"]
    assert "Warning" not in get_stream_text(loaded + generated + saved, "stderr")

    tokenizer = transformers.AutoTokenizer.from_pretrained("my-gpt2")
    model = transformers.AutoModelForCausalLM.from_pretrained("my-gpt2")
    ids = model.generate(**tokenizer("Every effort moves you", return_tensors="pt"), max_new_tokens=15, do_sample=False)
    assert get_stream_text(generated, "stdout") == tokenizer.decode(ids[0]) + "\n"
    assert "forward.\n\nThe first step is to understand" in get_stream_text(generated, "stdout")


def test_a_notebook_gets_one_line_of_progress_a_heat_map_and_no_warning(tiny):
    tiny.save_hf("a")
    TinyGPT2(seed=1).save_hf("b")
    imported, converted, compared, evaluated = run_cells(
        "import gpt2port\npush = gpt2port.push  # which imports huggingface_hub",
        "gpt2port.convert('a', 'a.safetensors', progress=True)",
        "gpt2port.diff('a', 'b')",
        "gpt2port.utils.display._REDRAW_INTERVAL_SECONDS = 0\ngpt2port.evaluate('a', list(range(100)), progress=True)",
    )
    assert imported == []

    (bar,) = get_stream_text(converted, "stderr").split("\n")[:-1]
    assert "a.safetensors: 100%" in bar.rpartition("\r")[2]
    assert "a.safetensors" in converted[-1].data["text/plain"]

    (heat_map,) = compared
    assert "<table" in heat_map.data["text/html"] and "\nh1 " in heat_map.data["text/plain"]

    status = get_stream_text(evaluated, "stderr")
    assert status.count("\r") > 3 and "\n" not in status
