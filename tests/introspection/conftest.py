import pytest


@pytest.fixture(autouse=True)
def _no_filler_sequences(monkeypatch):
    """Compare only the sequences that cover the vocabulary. test_logit_comparison.py overrides this fixture."""
    monkeypatch.setattr("gpt2port.introspection.logit_comparison._MAX_FILLER_SEQUENCES", 1)
