"""The schema of `--json` output."""

import json
import re
from pathlib import Path

import pytest

from commands import run_cli


@pytest.mark.quick
@pytest.mark.parametrize(
    "arguments",
    [["convert", "out.pth"], ["inspect"], ["verify"], ["diff", "model"], ["eval", "--file", "-"], ["generate", "a"]],
    ids=lambda arguments: arguments[0],
)
def test_a_source_is_a_path_and_no_key_is_private(tiny, arguments):
    tiny.save_character_tokenizer(tiny.save_hf("model"))
    output = run_cli(arguments[0], "model", *arguments[1:], "--json", input="abc").stdout
    report = json.loads(output)
    assert set(report.get("sources") or [report["source"]]) == {str(Path("model/model.safetensors"))}
    assert not re.findall(r'"_\w+":', output)


@pytest.mark.quick
def test_notes_and_checks_have_codes(tiny):
    tiny.save_hf("model")
    conversion = json.loads(run_cli("convert", "model", "out.pth", "--json").stdout)
    assert "read_back_match" in [check["code"] for check in conversion["verification"]["checks"]]
    dry_run = json.loads(run_cli("convert", "model", "-o", "out.pth", "--dry-run", "--json").stdout)
    assert "out.pth" in dict(zip(dry_run["note_codes"], dry_run["notes"], strict=True))["destination_exists"]
