"""A miner trains on while the round is being sealed and averaged."""

from types import SimpleNamespace

import pytest

from neurons.miner import MinerLoop
from template.miner.pacing import Pacer
from template.miner.trainer import follows_on
from template.scoring.standings import Standing
from template.training.job import TRUSTED, train


@pytest.mark.parametrize("ahead", [0, 3])
async def test_it_takes_from_a_guess_the_steps_that_do_not_fit(net, quick_spec, dataset, monkeypatch, ahead):
    calls = []
    monkeypatch.setattr(Pacer, "steps_past", lambda *_: ahead)

    def noted(job):
        calls.append((job, update := train(job)))
        return update

    class Miner(MinerLoop):
        fixed_batch = quick_spec.inner.batch

        async def train(self, round_):
            if self.trainer._ahead:
                await self.trainer._ahead._task
            return await super().train(round_)

    await net.begin(quick_spec, dataset, [1, 3], rounds=3, kinds={3: lambda node: Miner.joined(node, noted)})
    await net.finish()
    net.assert_one_hash()
    whole = quick_spec.inner.steps * quick_spec.inner.batch
    assert [(receipt.rows, receipt.gain > 0) for receipt in net.receipts(3).values()] == [(whole, True)] * 3
    unknown, *shares = (event["busy_share"] for event in net.rounds(3).values())
    assert unknown is None and all(0 < share <= 1 for share in shares[:2])
    (first, sent), *later = calls
    second = [call for call in later if call[0].round == first.round + 1]
    assert first.head_start is None and (len(second) > 1) == bool(ahead)
    if ahead:
        (guess, early), (shared, _), *_ = second
        assert guess.weights.allclose(first.weights - TRUSTED * sent.delta, atol=1e-6) and guess.stream == shared.stream
        assert early.rows == ahead * guess.batch and shared.head_start.delta.equal(early.delta * TRUSTED)


def test_a_head_start_is_dropped_after_a_rollback_a_catch_up_or_a_new_charter():
    def holds(digest, parent, run):
        return follows_on(began, SimpleNamespace(run=run, seal=SimpleNamespace(digest=digest, parent=parent)))

    run = object()
    began = SimpleNamespace(run=run, seal=SimpleNamespace(digest="b"))
    assert holds("b", "a", run) and holds("c", "b", run)
    assert not (holds("other b", "a", run) or holds("d", "c", run) or holds("c", "b", object()))


@pytest.mark.parametrize("is_full", [True, False])
async def test_an_unproven_large_miner_takes_the_specs_batch_if_it_could_be_evicted(
    net, quick_spec, dataset, monkeypatch, is_full
):
    inner = quick_spec.inner
    ledger = net.local.ledger
    ledger.rules = ledger.rules.model_copy(update={"max_uids": len(ledger.slots) + (not is_full)})
    monkeypatch.delenv("WAGGLE_BATCH")
    monkeypatch.setattr(Pacer, "batch", lambda *_: 3 * inner.batch)
    monkeypatch.setattr(Standing, "proven", False)
    await net.begin(quick_spec.changed(inner={"max_batch": 3 * inner.batch}), dataset, [1, 3], rounds=5)
    await net.finish()
    sizes = [inner.size_of(receipt.rows) for receipt in net.receipts(3).values()]
    assert sizes[:3] == [3, 3, 3] and sizes[-1] == (1 if is_full else 3)
