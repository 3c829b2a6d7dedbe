"""The representation of a report in the Python REPL and in IPython's formatter."""

import re
import sys
import tomllib
from xml.etree import ElementTree

import pytest
import torch

import gpt2port
import peers
from models import TinyGPT2

pytestmark = pytest.mark.quick

MARKUP_NAME = "<b>$x$&amp;\x1b[2J\nforged"


def format_in_notebook(value):
    """Return the representations of `value` by MIME type."""
    return peers.require_module("IPython.core.formatters").DisplayFormatter().format(value)[0]


def render_html(report):
    return ElementTree.fromstring(f"<div>{format_in_notebook(report)['text/html']}</div>")


@pytest.fixture
def source(tiny):
    return tiny.save_character_tokenizer(tiny.save_hf("source"))


def save_fine_tune(source, factors, path="tuned.pth"):
    state = gpt2port.state_dict(source)
    torch.save({name: tensor * factors.get(name, 1) for name, tensor in state.items()}, path)
    return path


REPORTS = {
    "convert": (lambda source, tiny: gpt2port.convert(source, "out.pth"), "out.pth"),
    "dry run": (lambda source, tiny: gpt2port.convert(source, "out.pth", dry_run=True), "out.pth"),
    "save": (lambda source, tiny: gpt2port.save(tiny.build_book_model(), "out.pth"), "out.pth"),
    "verify": (lambda source, tiny: gpt2port.verify(source), "source"),
    "inspect": (lambda source, tiny: gpt2port.inspect(source, tensors=True), "source"),
    "diff": (lambda source, tiny: gpt2port.diff(source, source), "source"),
    "doctor": (lambda source, tiny: gpt2port.doctor(tiny.build_book_model(), source), "GPTModel"),
    "evaluate": (lambda source, tiny: gpt2port.evaluate(source, [1, 2, 3]), "source"),
    "load_into": (lambda source, tiny: gpt2port.load_into(tiny.build_book_model(), source), "source"),
    "infer": (lambda source, tiny: gpt2port.infer(tiny.build_book_model()), "description = "),
}


@pytest.mark.parametrize("function", REPORTS)
def test_a_report_shows_as_its_text(function, source, tiny):
    create_report, expected_value = REPORTS[function]
    report = create_report(source, tiny)
    assert format_in_notebook(report) == {"text/plain": repr(report)}
    assert expected_value in repr(report).splitlines()[0] and repr(report).endswith(str(report))


def test_a_push_shows_as_its_text(server, source):
    report = gpt2port.push(source, "me/model")
    assert format_in_notebook(report) == {"text/plain": str(report)} and "me/model" in str(report)


def test_an_inferred_table_shows_as_toml_and_still_converts(source, tiny):
    table, model = gpt2port.infer(tiny.build_book_model()), tiny.build_book_model()
    assert tomllib.loads(repr(table))["rules"]["model/wte"]["to"] == "tok_emb.weight"
    model.load_state_dict(torch.load(gpt2port.convert(source, "out.pth", to=table).path))
    tiny.assert_same_logits(model)


def test_the_notes_that_the_command_logs_are_shown_too(source):
    state_dict_path = save_fine_tune(source, {})
    options = {"n_head": 4, "from_layout": "gptmodel"}
    for report in gpt2port.verify(state_dict_path, **options), gpt2port.evaluate(state_dict_path, [1, 2], **options):
        assert report.notes and [repr(report).count(note) for note in report.notes] == [1] * len(report.notes)
    other = gpt2port.diff(source, state_dict_path)
    assert other.notes and all(note in repr(other) for note in other.notes)


def test_the_heat_maps_opacity_increases_with_the_change(source):
    factors = {"trf_blocks.0.norm1.scale": 1.01, "trf_blocks.1.ff.layers.0.weight": 1.25, "pos_emb.weight": 1.5}
    cells = render_html(gpt2port.diff(source, save_fine_tune(source, factors))).findall(".//td[@title]")
    opacity = {cell.get("title"): float(re.search(r"rgba\(.*, (.*)\)", cell.get("style"))[1]) for cell in cells}
    shaded = sorted((cell for cell in cells if opacity[cell.get("title")]), key=lambda cell: opacity[cell.get("title")])
    assert [(cell.get("title"), "".join(cell.itertext())) for cell in shaded] == [
        ("model/h0/ln_1/g", "1.00%"),
        ("model/h1/mlp/c_fc/w", "25.00%"),
        ("model/wpe", "50.00%"),
    ]
    assert len(cells) == 2 * 12 + 4 and len(set(opacity.values())) == 4


def test_the_heat_map_has_the_layers_and_shapes_that_only_one_model_has(source):
    other = TinyGPT2(n_layer=3, n_ctx=8).save_hf("other")
    rows = [["".join(cell.itertext()) for cell in row] for row in render_html(gpt2port.diff(source, other)).iter("tr")]
    assert ["h2", *["n/a"] * 12] in rows
    assert [row[2] for row in rows if row[0] == "wpe"] == ["[16, 32] and [8, 32]"]


@pytest.mark.skipif(sys.platform == "win32", reason="no such names")
def test_a_name_is_escaped_in_a_notebook_and_in_a_terminal(source):
    report = gpt2port.diff(source, save_fine_tune(source, {"pos_emb.weight": 2}, f"{MARKUP_NAME}.pth"))
    report.changes[f'"{MARKUP_NAME}'] = 0.5  # as an extra head could be named
    escaped_name, page = "<b>$x$&amp;\\x1b[2J\\nforged", render_html(report)
    assert repr(report).count(escaped_name) >= 2 and "\x1b" not in repr(report) and "\nforged" not in repr(report)
    assert {element.tag for element in page.iter()} == {"div", "pre", "table", "tr", "td"}
    assert sum(escaped_name in (pre.text or "") for pre in page.iter("pre")) == 2
    assert page.findall(".//td[@title]")[-1].get("title") == f'"{escaped_name}'
