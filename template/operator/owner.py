"""The subnet owner's part: signing a spec to start, amend or end a run, and handing it to the validators."""

import asyncio
import time
from pathlib import Path
from typing import Any

from template.chain.keys import Wallet
from template.consensus import Claim
from template.data.dataset import Dataset
from template.errors import BadMessage, Setback, WaggleError
from template.operator.subnet_reader import SubnetReader
from template.protocol import Charter, DataIndex, Peer, Request
from template.spec import Spec
from template.training.model import build_model, located, pin


def _signed(owner: Wallet, netuid: int, spec: Spec, after: Charter | None = None, **terms: Any) -> Charter:
    """Sign a charter that supersedes `after`, even if that was signed by a clock that ran ahead."""
    spec = spec.changed(model={"path": None})
    issued = max(time.time_ns() // 10**6, after.issued + 1 if after and after.signer == owner.hotkey else 0)
    charter = Charter(signer=owner.hotkey, netuid=netuid, spec=spec, issued=issued, **terms).signed(owner.sign)
    if len(charter.encode()) > Charter.MAX_BYTES:
        raise WaggleError(f"A signed spec has at most {Charter.MAX_BYTES} bytes. Shorten model.config.")
    return charter


def sign_charter(spec: Spec, dataset: Dataset, owner: Wallet, netuid: int, **terms: Any) -> Charter:
    """Sign a charter that starts a run. Raises WaggleError for a spec that nodes could not run on this data."""
    if terms.get("data_url") and not spec.data.public:
        raise WaggleError(
            "Anyone can read the rows at a run's --data-url, and the spec keeps its data private. "
            "Set public = true and no corpus under [data], or leave out --data-url and give validators --neuron.data."
        )
    dataset.check_fits(spec)
    amended = terms["after"].spec if terms.get("amends") else None
    build_model(spec := pin(spec, dataset, amended), dataset.index)
    return _signed(owner, netuid, spec, **terms)


def check_same_size(spec: Spec, data: DataIndex, current: Charter, current_data: DataIndex) -> None:
    """Raises WaggleError unless the new spec's model can take the weights of the run that is going."""
    old = located(current.spec, Path(spec.model.path) if spec.model.path else None)
    if (spec.model, data.vocab_size) != (old.model, current_data.vocab_size):
        models = (build_model(*each) for each in ((old, current_data), (spec, data)))
        before, after = (sum(p.numel() for p in model.parameters() if p.requires_grad) for model in models)
        if before != after:
            raise WaggleError(
                f"The run trains {before:,} weights, and the new model {after:,}. Leave out --from-state."
            )


def signed_after(charter: Charter, current: Charter | None, owner: Wallet) -> Charter:
    """The same terms, signed again if `current` would otherwise count as the later."""
    if current is None or charter.supersedes(current, owner.hotkey):
        return charter
    return charter.model_copy(update={"issued": current.issued + 1}).signed(owner.sign)


def sign_amendment(current: Charter, spec: Spec, dataset: Dataset, owner: Wallet, **terms: Any) -> Charter:
    """Sign an amendment. The state carries over, so the model and its parts must stay as they are."""
    if current.ends:
        raise WaggleError("The run has ended. Start another with: waggle run start")
    if spec.model.hub and spec.model.revision is None:
        spec = spec.changed(model={"revision": current.spec.model.revision})
    charter = sign_charter(spec, dataset, owner, current.netuid, after=current, amends=current.run, **terms)
    if (charter.spec.model, charter.spec.codec.part_size) != (current.spec.model, current.spec.codec.part_size):
        raise WaggleError("An amendment cannot change [model] or codec.part_size. Use: waggle run start --from-state")
    return charter


def sign_ending(current: Charter, owner: Wallet, from_round: int, unearned: str | None = None) -> Charter:
    spec = current.spec.changed(scoring={"unearned": unearned}) if unearned else current.spec
    terms = {"amends": current.run, "ends": True, "from_round": from_round, "data_url": current.data_url}
    return _signed(owner, current.netuid, spec, current, **terms)


async def hand_over(reader: SubnetReader, charter: Charter) -> dict[int, str | None]:
    """Offer the charter to every validator. Returns each one's refusal by UID, or None if it took it."""

    async def offer(peer: Peer) -> str | None:
        try:
            await reader.ask(peer, Request(charter=charter.encode().decode()), 0)
        except (Setback, BadMessage) as error:
            return str(error)
        return None

    peers = [claim.peer for claim in reader.claims]
    return dict(zip((peer.uid for peer in peers), await asyncio.gather(*map(offer, peers)), strict=True))


def check_handed_over(claims: list[Claim], refusals: dict[int, str | None], up: list[Peer], out: Path) -> None:
    """Raises Setback unless a validator took it, and the one that leads either did or is down and will be told."""
    if None not in refusals.values():
        raise Setback(f"No validator took it. Try again, or start one with: --neuron.charter {out}")
    sealing = [claim.peer for claim in claims if claim.has_seal and claim.peer in up]
    if sealing and refusals[sealing[0].uid] is not None:
        raise Setback(f"{sealing[0]} leads and did not take it, so it cannot take effect until that validator does.")
