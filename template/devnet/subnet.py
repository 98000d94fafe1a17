"""Setting a subnet up on the local chain, and running it to its last round."""

import asyncio
import json
import os
import secrets
import sys
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from rich.console import Console

from template.chain.client import Chain
from template.chain.keys import throwaway_wallet
from template.chain.local.ledger import RAO, Ledger, Rules, Slot
from template.chain.local.server import LocalChain
from template.devnet.cheats import CHEATS
from template.devnet.processes import Member, reserved_port, running
from template.devnet.progress import watch
from template.devnet.summary import Summary, summarize
from template.errors import WaggleError, suggest
from template.files import new_folder, write_atomically
from template.node.charter import sign_charter
from template.report.journal import NODES_FILE
from template.spec import Spec
from template.swarm.identity import Identity
from template.training.dataset import Dataset
from template.training.inputs import find_data

NETUID = 1
AUDITED_ROUNDS = 64  # whose updates a validator keeps
CHARTER_FILE = "charter.json"
SUMMARY_FILE = "summary.json"


@dataclass(frozen=True)
class Plan:
    folder: Path  # absolute
    spec: Spec
    data: Path | None
    miners: int
    validators: int
    rounds: int
    cheats: Sequence[str]
    block_time: float
    ranks: int = 1  # of the first honest miner

    @property
    def wallets(self) -> Path:
        return self.folder / "wallets"

    def members(self) -> list[Member]:
        for cheat in set(self.cheats) - set(CHEATS):
            raise WaggleError(f"There is no cheat {cheat!r}. {suggest(cheat, CHEATS)}")
        cast = [
            *({"name": f"validator-{n + 1}", "role": "validator"} for n in range(self.validators)),
            *({"name": f"miner-{n + 1}", "role": "miner"} for n in range(self.miners)),
            *({"name": f"cheat-{n + 1}-{c}", "role": "miner", "cheat": c} for n, c in enumerate(self.cheats)),
        ]
        return [Member.model_validate({**member, "dir": self.folder / member["name"]}) for member in cast]


def _lay_out(plan: Plan) -> Path:
    """Make the devnet's folder, with the owner's charter in it, and return the data's. Bad input leaves nothing."""
    with new_folder(plan.folder) as folder:
        dataset = Dataset.open(find_data(plan.spec, plan.data, folder / "data"))
        charter = sign_charter(plan.spec, dataset, throwaway_wallet("owner", folder / "wallets"), NETUID)
        (folder / CHARTER_FILE).write_bytes(charter.encode())
    return find_data(plan.spec, plan.data, plan.folder / "data").resolve()


async def _register(plan: Plan, local: LocalChain, members: Sequence[Member]) -> None:
    """Register each member through the SDK. The first validator gets the most stake."""
    async with Chain.connect(local.endpoint, NETUID) as chain:
        for member in members:
            wallet = throwaway_wallet(member.name, plan.wallets)
            await chain.register(wallet)
            member.hotkey, member.uid = wallet.hotkey, local.ledger.uid_of(wallet.hotkey)
            member.peer_id = Identity(member.dir / "peer.key").peer_id
        for rank, member in enumerate(members[: plan.validators]):
            local.ledger.change(member.uid, stake=(2 * plan.validators - rank) * 1000 * RAO)
        local.ledger.grant_permits()
        await chain.wait_for(local.ledger.head + 1)


def _command(
    plan: Plan, member: Member, accomplice: Member, endpoint: str, new_port: Callable[[], int], data: Path
) -> list[str]:
    flags = {
        "--netuid": NETUID,
        "--subtensor.chain_endpoint": endpoint,
        "--wallet.path": plan.wallets,
        "--wallet.name": member.name,
        "--wallet.hotkey": "default",
        "--axon.ip": "127.0.0.1",
        "--axon.external_ip": "127.0.0.1",
        "--axon.port": new_port(),
        "--neuron.dir": member.dir,
        "--neuron.last_round": plan.rounds,
    }
    # Validators screen while the miners wait, so they can have all the cores.
    sharing = plan.validators + (plan.miners + len(plan.cheats) if member.role == "miner" else 0)
    flags["--neuron.threads"] = max(1, (os.cpu_count() or 1) // sharing)
    if member.role == "validator":
        flags |= {"--neuron.charter": plan.folder / CHARTER_FILE, "--neuron.data": data}
        flags["--neuron.keep_rounds"] = AUDITED_ROUNDS
    program = [f"neurons.{member.role}"]
    if member.cheat:
        program = ["template.devnet.cheats", member.cheat, accomplice.hotkey, accomplice.peer_id]
    if plan.spec.model.path:
        flags["--neuron.model"] = plan.spec.model.path
    if plan.ranks > 1 and member.name == "miner-1":
        torchrun = (
            f"torch.distributed.run --nproc-per-node={plan.ranks} --master-addr=127.0.0.1 --master-port={new_port()}"
        )
        program = [*torchrun.split(), "-m", *program]
    return [sys.executable, "-m", *program, *(str(word) for pair in flags.items() for word in pair)]


async def run_devnet(plan: Plan, console: Console) -> Summary:
    members = plan.members()
    data = _lay_out(plan)
    console.print(f"Run {plan.spec.name}, {plan.rounds} rounds, in {plan.folder}")
    owner = throwaway_wallet("owner", plan.wallets)
    rules = Rules(netuid=NETUID, block_time=plan.block_time)
    ledger = Ledger(rules, [Slot(owner.hotkey, owner.sdk.coldkeypub.ss58_address, 0, 0)], salt=secrets.token_hex())
    async with LocalChain(ledger).serving() as local:
        await _register(plan, local, members)
        local.quorum = len(members)
        accomplice = members[plan.validators if plan.miners else 0]
        with ExitStack() as ports:
            for member in members:
                member.argv = _command(
                    plan, member, accomplice, local.endpoint, lambda: ports.enter_context(reserved_port()), data
                )
            async with running(members) as processes:
                listed = [member.model_dump(mode="json") for member in members]
                write_atomically(plan.folder / NODES_FILE, json.dumps(listed, indent=2).encode())
                await watch(members, processes, local, plan.rounds, console)
        async with Chain.connect(local.endpoint, NETUID) as chain:
            summary = summarize(members, await chain.metagraph(), await chain.weights())
    await asyncio.to_thread(write_atomically, plan.folder / SUMMARY_FILE, summary.model_dump_json(indent=2).encode())
    return summary
