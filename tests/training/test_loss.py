import pytest
import torch
from torch.nn.functional import cross_entropy

from template.data.shards import Row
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


@pytest.mark.parametrize("architecture", ["mixtral", "qwen3_moe"])
def test_a_mixture_of_experts_trains_with_its_router_loss_and_is_scored_without(spec, dataset, architecture):
    experts = {"intermediate_size": 32, "num_key_value_heads": 2, "num_experts_per_tok": 2, "num_local_experts": 4}
    experts |= {"moe_intermediate_size": 16} if architecture == "qwen3_moe" else {}
    config = SIZES | experts | {"num_hidden_layers": 2, "router_aux_loss_coef": 10.0}
    spec = spec.changed(model={"architecture": architecture, "config": config})
    learner, plain = make_learner(spec, dataset), build_model(spec, dataset.index).train()
    long, other = [row for row in dataset.rows(dataset.draw(20)) if row.targets == len(row) - 1][:2]
    rows = [long, Row(other.tokens[:20], other.flags[:20])]
    tokens = torch.tensor([long.tokens.tolist(), other.tokens.tolist()])
    real = torch.arange(len(long)) < torch.tensor([[len(long)], [20]])
    theirs = plain(tokens, attention_mask=real, labels=tokens.where(real, -100), output_router_logits=True)
    theirs.loss.backward()
    token_loss = (theirs.loss - 10 * theirs.aux_loss).item()

    learner.model.train()
    assert learner._gradient(rows, 1 / sum(row.targets for row in rows)).item() == pytest.approx(token_loss, rel=1e-4)
    for name, parameter in plain.named_parameters():
        torch.testing.assert_close(learner.parameters[name].grad, parameter.grad, atol=1e-5, rtol=1e-3)
    assert learner.losses(rows).mean == pytest.approx(token_loss, rel=1e-4)
