"""A made-up subnet with a long history, for the dashboard's tests and its benchmark."""

import hashlib
import math
from typing import Any

import base58

from template.consensus import Calendar, Claim
from template.metagraph import Metagraph, Neuron
from template.operator.subnet_reader import Hyperparameters, RunHistory, SealedRun
from template.protocol import (
    NO_DIGEST,
    Charter,
    Commitment,
    Kind,
    Member,
    Peer,
    Receipt,
    Report,
    RoundFigures,
    Seal,
    Verdict,
)
from template.public.database import WHOLE_ROUNDS, SubnetDatabase
from template.public.status import Snapshot
from template.spec import load_spec

HOTKEY = "5" * 48
SEALER = "5" + "V" * 47
PEER_ID = "12D3KooWBagAP7T5tePgafewK6QYJELuHCn3zB1HPR2rmvpzLh9V"
HYPERPARAMETERS = Hyperparameters(block_time=12, tempo=360, immunity=4096)


def _hotkey(uid: int) -> str:
    return "5" + base58.b58encode(hashlib.sha512(bytes(uid)).digest()).decode()[:47]


def _weight(uid: int, number: int, miners: int) -> float:
    return (1 + 0.7 * math.sin(uid * 1.7) + 0.1 * math.sin(uid + number / 9)) / miners


def _receipts(run: str, number: int, miners: int) -> list[Receipt]:
    fields: dict[str, Any] = {"signer": HOTKEY, "run": run, "round": number, "registered_at": 0, "peer_id": None}
    fields |= {"mean_gain": 1.0, "mean_work": 1.0, "proven": True, "rows": 128}
    fields["reason"] = "it lowered the loss; paid for 1.00 of a stock miner's compute and 1.00 of the usual gain"
    return [
        Receipt(uid=uid, hotkey=_hotkey(uid), verdict=verdict, weight=_weight(uid, number, miners), **fields)
        for uid in range(2, 2 + miners)
        for verdict in [Verdict.MERGED if (uid + number) % 10 else Verdict.SKIPPED]
    ]


def made_up_subnet(miners: int, rounds: int, planned: int = 1000) -> tuple[Metagraph, Hyperparameters, Snapshot]:
    """As it looks after so many of the `planned` rounds."""
    spec = load_spec("demo").changed(rounds=planned, data={"corpus": None, "digest": NO_DIGEST})
    charter = Charter(signer=HOTKEY, netuid=1, spec=spec)
    run = charter.run
    figures = [
        RoundFigures(round=n, time=360 * n, loss=1 + 4 / n**0.3, merged=miners, tokens=8192 * miners)
        for n in range(1, rounds + 1)
    ]
    receipts = _receipts(run, rounds, miners)
    member = Member(peer=Peer(uid=2, peer_id=PEER_ID), manifest=NO_DIGEST, scale=1.0)
    states = {"parent": NO_DIGEST, "state_before": NO_DIGEST, "state_after": NO_DIGEST, "roster": (member,)}
    seal = Seal(signer=SEALER, run=run, charter=run, start_block=0, round=rounds, steps=rounds, **states)
    commitment = Commitment(Kind.SEAL, rounds, PEER_ID, seal.digest)
    validator = Neuron(1, SEALER, stake=5000, permit=True, commitment=commitment.encode(), vtrust=0.97, emission=150)
    others = [Neuron(r.uid, r.hotkey, incentive=r.weight, emission=150 * r.weight) for r in receipts]
    block = Calendar(spec.timing, 0).round(rounds).end
    metagraph = Metagraph(block, HOTKEY, (Neuron(0, HOTKEY), validator, *others), price=0.02)
    reports = {1: Report(seal=seal.digest, round=rounds)}
    sealed = SealedRun(Claim(validator, commitment), seal, charter)
    return metagraph, HYPERPARAMETERS, Snapshot(sealed, None, RunHistory(figures), reports, receipts)


def fill(database: SubnetDatabase, run: str, miners: int, rounds: int) -> None:
    """With the receipts and weights that a dashboard would have, had it watched from the start."""
    older = range(1, rounds + 1 - WHOLE_ROUNDS)
    database.add_weights(run, ((uid, 0, n, _weight(uid, n, miners)) for uid in range(2, 2 + miners) for n in older))
    for number in range(len(older) + 1, rounds + 1):
        database.add_receipts(_receipts(run, number, miners))
