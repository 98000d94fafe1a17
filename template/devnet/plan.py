"""What a devnet is made of, as its folder keeps it, and the command that starts each neuron."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field

from template.chain.keys import throwaway_wallet
from template.data.corpus import find_data
from template.data.dataset import Dataset
from template.devnet.cheats import CHEATS
from template.devnet.guest import STOCK
from template.devnet.processes import DevnetMember
from template.errors import BadMessage, WaggleError, suggest
from template.files import new_folder
from template.operator.owner import sign_charter
from template.protocol import Message
from template.spec import MAX_SPEC_BYTES, Spec, load_spec

NETUID = 1
AUDITED_ROUNDS = 64  # whose updates a validator keeps
CHARTER_FILE = "charter.json"
PLAN_FILE = "devnet.json"
GUEST = "strategy"  # the name of the miner that runs the user's
WALLETS = "wallets"


class Plan(Message):
    """A devnet's run and cast, as devnet.json keeps them."""

    MAX_BYTES = 2 * MAX_SPEC_BYTES
    version: Literal[1, 2] = 2  # type: ignore[assignment]
    spec: Spec
    data: Path | None = None  # absolute
    miners: int = 3
    validators: int = 1
    cheats: tuple[str, ...] = ()
    block_time: float = 12.0
    ranks: int = 1  # of the first honest miner
    commit_reveal: bool = False  # since version 2; `settle` turns it on for a new devnet
    batches: tuple[int, ...] = Field((), exclude_if=lambda batches: not batches)  # of the honest miners, if fixed
    strategy: str | None = Field(None, exclude_if=lambda strategy: strategy is None)  # FILE:NAME, of one more miner

    @classmethod
    def settle(cls, folder: Path, **asked: Any) -> Self:
        """Lay out a new devnet, or take up the one in `folder`. What is None was not asked for."""
        asked = {name: value for name, value in asked.items() if value is not None}
        if "batches" in asked:
            asked.setdefault("miners", len(asked["batches"]))
        if not (folder / PLAN_FILE).exists():
            (plan := cls(**{"spec": load_spec("demo"), "commit_reveal": True} | asked))._lay_out(folder)
            return plan
        try:
            plan = cls.decode((folder / PLAN_FILE).read_bytes())
        except BadMessage as error:
            raise WaggleError(f"{folder / PLAN_FILE}: {error}. Restore it, or name a new --dir.") from error
        for name in asked.keys() - {"block_time", "commit_reveal"}:
            if asked[name] != getattr(plan, name):
                raise WaggleError(f"The devnet in {folder} differs in its {name}. Leave that out, or name a new --dir.")
        return plan.model_copy(update=asked)

    def _lay_out(self, path: Path) -> None:
        """Make the folder, with its data and its charter. Bad input leaves nothing behind."""
        for cheat in set(self.cheats) - set(CHEATS):
            raise WaggleError(f"There is no cheat {cheat!r}. {suggest(cheat, CHEATS)}")
        self._check_batches()
        if self.strategy and (not self.miners or self.ranks > 1):
            raise WaggleError("--strategy is compared with stock miners of one rank. Seat some, and leave out --ranks.")
        with new_folder(path) as folder:
            dataset = Dataset.open(find_data(self.spec, self.data, folder / "data"))
            charter = sign_charter(self.spec, dataset, throwaway_wallet("owner", folder / WALLETS), NETUID)
            (folder / CHARTER_FILE).write_bytes(charter.encode())
            (folder / PLAN_FILE).write_bytes(self.encode())

    def _check_batches(self) -> None:
        if self.batches and len(self.batches) != self.miners:
            counts = f"{len(self.batches)} for {self.miners} miners"
            raise WaggleError(f"Give one --batch for each honest miner, not {counts}. Or leave out --miners.")
        most = self.spec.inner.max_batch
        for batch in (batch for batch in self.batches if not 1 <= batch <= most):
            raise WaggleError(f"--batch is {batch}, and the run allows 1 to {most}. Change it, or inner.max_batch.")

    def members(self, folder: Path) -> list[DevnetMember]:
        cast = [
            *({"name": f"validator-{n + 1}", "role": "validator"} for n in range(self.validators)),
            *({"name": f"miner-{n + 1}", "role": "miner"} for n in range(self.miners)),
            *({"name": f"cheat-{n + 1}-{c}", "role": "miner", "cheat": c} for n, c in enumerate(self.cheats)),
            *[{"name": GUEST, "role": "miner"}] * bool(self.strategy),
        ]
        return [DevnetMember.model_validate({**member, "dir": folder / member["name"]}) for member in cast]

    def command(
        self,
        member: DevnetMember,
        accomplice: DevnetMember,
        endpoint: str,
        last_round: int,
        new_port: Callable[[], int],
    ) -> list[str]:
        folder = member.dir.parent
        flags = {
            "--netuid": NETUID,
            "--subtensor.chain_endpoint": endpoint,
            "--wallet.path": folder / WALLETS,
            "--wallet.name": member.name,
            "--wallet.hotkey": "default",
            "--axon.ip": "127.0.0.1",
            "--axon.external_ip": "127.0.0.1",
            "--axon.port": new_port(),
            "--metrics.port": 0,
            "--neuron.dir": member.dir,
            "--neuron.last_round": last_round,
        }
        # Validators screen while the miners wait, so they can have all the cores.
        sharing = self.validators + (
            self.miners + len(self.cheats) + bool(self.strategy) if member.role == "miner" else 0
        )
        share = max(1, (os.cpu_count() or 1) // sharing)
        flags["--neuron.threads"] = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0] or share
        if member.role == "validator":
            flags["--neuron.charter"] = folder / CHARTER_FILE
            flags["--neuron.data"] = find_data(self.spec, self.data, folder / "data")
            flags["--neuron.keep_rounds"] = AUDITED_ROUNDS
        batches = {f"miner-{number}": batch for number, batch in enumerate(self.batches, 1)}
        if member.name in batches:
            flags["--neuron.batch"] = batches[member.name]
        program = [f"neurons.{member.role}"]
        if member.cheat:
            program = ["template.devnet.cheats", member.cheat, accomplice.hotkey, accomplice.peer_id]
        elif self.strategy and member.role == "miner":  # stock miners too, so that all compute is counted alike
            program = ["template.devnet.guest", self.strategy if member.name == GUEST else STOCK]
        if self.spec.model.path:
            flags["--neuron.model"] = self.spec.model.path
        if self.ranks > 1 and member.name == "miner-1":
            ranks = [f"--nproc-per-node={self.ranks}", "--master-addr=127.0.0.1", f"--master-port={new_port()}"]
            program = ["torch.distributed.run", *ranks, "-m", *program]
        return [sys.executable, "-m", *program, *(str(word) for pair in flags.items() for word in pair)]
