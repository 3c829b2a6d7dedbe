"""The license file names that `push` recognizes, and its note on a model card that it keeps."""

from pathlib import Path

import pytest

import gpt2port
from assertions import assert_has_note, get_note_codes

COMMON_NAMES = {"LICENSE-MODEL", "LICENSE-MIT", "MODEL_LICENSE", "LICENSE.rst"}
RARE_NAMES = {"LICENSE-APACHE-2.0.txt", "WEIGHTS_LICENSE.md", "Licence.TXT"}
UNRELATED_NAMES = {"license_plates.txt", "LICENSE_PLATES.csv", "license.key"}


@pytest.fixture(autouse=True)
def _skip_proof(monkeypatch):
    monkeypatch.setattr("gpt2port.api.push.is_installed", lambda program: False)


@pytest.mark.parametrize(
    ("source", "expected"), [("model", COMMON_NAMES | RARE_NAMES), ("hf://org/model", COMMON_NAMES)]
)
def test_license_files_with_a_qualifier_are_uploaded(server, tiny, source, expected):
    tiny.save_hf("model")
    for name in expected | UNRELATED_NAMES:
        Path("model", name).write_text("text")
    server.host_repo("org/model", Path("model"))
    gpt2port.push(source, "me/model")
    assert server.repos["me/model"]["files"].keys() & (expected | UNRELATED_NAMES) == expected


def test_forced_push_reports_that_it_kept_the_generated_card(server, tiny):
    tiny.save_hf("model")
    reports = [gpt2port.push("model", "me/model", force=force) for force in (False, True)]
    assert "repository_documents_kept" not in get_note_codes(reports[0].conversion.notes)
    assert_has_note(reports[1].conversion.notes, "repository_documents_kept", "README.md")
