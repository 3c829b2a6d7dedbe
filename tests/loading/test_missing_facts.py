"""A fact that changes the logits is read, measured or required as an option."""

import shlex
from pathlib import Path

import pytest
import torch

import gpt2port
import peers
from commands import run_cli, run_cli_expecting_error
from gpt2port.utils.missing_facts import MissingFactsError
from models import TinyGPT2


@pytest.mark.quick
def test_one_error_lists_every_missing_fact_and_its_command_runs(tiny):
    torch.save(tiny.build_hf_model().state_dict(), "my model.pth")
    with pytest.raises(MissingFactsError) as caught:
        gpt2port.load("my model.pth")
    assert [fact.options for fact in caught.value.facts] == [{"n_head": "N"}, {"from_layout": "hf"}]
    assert 'n_head=N, from_layout="hf"' in str(caught.value)

    command = str(run_cli_expecting_error("convert", "my model.pth", "output", "--to", "hf")).splitlines()[-1]
    run_cli(*shlex.split(command.removeprefix("Run: gpt2port").replace("--n-head N", "--n-head 4")))
    tiny.assert_same_logits(peers.require_module("transformers").GPT2LMHeadModel.from_pretrained("output"))


@pytest.mark.quick
def test_state_dict_does_not_require_the_activation(tiny):
    expected = tiny.build_hf_model(activation_function="relu").state_dict()
    torch.save(expected, "bare.pth")
    with pytest.warns(UserWarning, match="GELU"):
        actual = gpt2port.state_dict("bare.pth", "hf")
    assert all(torch.equal(actual[name], tensor) for name, tensor in expected.items())


@pytest.mark.filterwarnings("ignore:.*assumed")
def test_fine_tuned_release_implies_gelu_without_a_tokenizer(real_124m):
    model = TinyGPT2(n_embd=768, n_head=12, n_layer=1).build_hf_model()
    torch.save(model.state_dict(), "unrelated.pth")
    with pytest.raises(MissingFactsError) as caught:
        gpt2port.load("unrelated.pth", n_head=12)
    assert [fact.options for fact in caught.value.facts] == [{"from_layout": "hf"}]

    name = "transformer.h.0.mlp.c_fc.weight"
    released = gpt2port.state_dict(real_124m, "hf")[name]
    noise = torch.randn(released.shape, generator=torch.Generator().manual_seed(0)) * released.std() / 4
    torch.save(model.state_dict() | {name: released + noise}, "fine-tune.pth")
    assert gpt2port.load("fine-tune.pth", n_head=12).cfg.get("activation", "tanh") == "tanh"


@pytest.mark.parametrize(("id_offset", "has_tokenizer"), [(0, True), (1000, False)])
def test_an_overfit_model_gets_gpt2s_tokenizer_only_if_it_uses_those_ids(real_124m, id_offset, has_tokenizer):
    tokenizer = gpt2port.load_tokenizer(real_124m)
    ids = torch.tensor(tokenizer.encode("She said that it was time for supper, and nobody came.")) + id_offset
    model = TinyGPT2(n_vocab=50257).build_hf_model(bos_token_id=50256, eos_token_id=50256)
    with torch.no_grad():  # it predicts these tokens after any text
        model.transformer.ln_f.weight[0], model.transformer.ln_f.bias[0] = 0, 5
        model.transformer.wte.weight[ids] = 0
        model.transformer.wte.weight[ids, 0] = 5
    model.save_pretrained("source")
    gpt2port.convert("source", "output", to="hf", verify=False)
    assert Path("output/vocab.json").exists() == has_tokenizer
