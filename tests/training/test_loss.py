import pytest
import torch
from torch.nn.functional import cross_entropy

from template.training import loss
from template.training.model import build_model
from tests.kit import make_learner

SIZES = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}


def test_the_fused_loss_and_its_gradients_are_torchs(monkeypatch):
    monkeypatch.setitem(loss.LOGITS, "cpu", 500)
    torch.manual_seed(0)
    inputs, labels = [torch.randn(n, 16, requires_grad=True) for n in (37, 100)], torch.randint(100, (37,))
    plain = cross_entropy(inputs[0] @ inputs[1].T, labels, reduction="none")
    torch.testing.assert_close(loss.token_losses(*(each.detach() for each in inputs), labels), plain)
    ours, theirs = (
        torch.autograd.grad(0.3 * total, inputs) for total in (loss.SummedLoss.apply(*inputs, labels), plain.sum())
    )
    torch.testing.assert_close(ours, theirs)


@pytest.mark.parametrize(
    ("architecture", "config", "fused"),
    [
        ("gpt2", {}, True),
        ("phi", {"intermediate_size": 32}, False),
        ("granite", {"intermediate_size": 32, "logits_scaling": 0.1}, False),
    ],
)
def test_every_kind_of_head_gives_the_loss_of_transformers(spec, dataset, architecture, config, fused):
    learner = make_learner(spec.changed(model={"architecture": architecture, "config": SIZES | config}), dataset)
    row = next(row for row in dataset.rows(dataset.draw(20)) if row.targets == len(row) - 1)
    tokens = torch.tensor(row.tokens)[None].long()
    assert learner.losses([row]).mean == pytest.approx(learner.model(tokens, labels=tokens).loss.item(), rel=1e-5)
    assert learner._losses_of.fused == fused


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_wide_layers_give_the_gradients_of_transformers(spec, dataset, architecture):
    config = SIZES | {"hidden_size": 128} | ({"intermediate_size": 160} if architecture == "llama" else {})
    spec = spec.changed(model={"architecture": architecture, "config": config})
    learner, plain = make_learner(spec, dataset), build_model(spec, dataset.index)
    row = next(row for row in dataset.rows(dataset.draw(20)) if row.targets == len(row) - 1)
    tokens = torch.tensor(row.tokens)[None].long()
    learner._gradient([row], 1 / row.targets)
    plain(tokens, labels=tokens).loss.backward()
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(learner.parameters[name].grad, parameter.grad, atol=1e-5, rtol=1e-3)
