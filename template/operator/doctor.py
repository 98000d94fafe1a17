"""`waggle doctor`: all that can be checked before a registration is paid for."""

import asyncio
import math
import secrets
import shutil
from collections.abc import Awaitable, Callable
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

import psutil
from rich.filesize import decimal

from template import __version__, consensus
from template.averaging.state import BYTES_PER_VALUE, State
from template.chain.client import Chain
from template.chain.keys import open_wallet
from template.chain.limits import too_short_for_tempo
from template.errors import BadMessage, Setback, WaggleError
from template.miner import pacing
from template.miner.trainer import time_steps
from template.node.run import settle_in
from template.operator.footprint import STATES_HELD, Footprint
from template.operator.immunity import Immunity
from template.operator.pay_estimate import PayEstimate, Terms, estimate_pay
from template.operator.subnet_reader import SubnetReader
from template.operator.timing import typical_rows
from template.protocol import Request
from template.report.journal import latest_events
from template.settings import Settings, host_of
from template.storage.bucket import Bucket
from template.storage.web import Network, NotYet, Web
from template.training.devices import device_name, pick_device
from template.training.learner import Learner
from template.training.model import located
from template.validator.budget import Backlog, Budget, Capacity, Disk, overrun_blocks
from template.validator.reference import THINNEST
from template.validator.timings import Speeds

Outcome = Literal["ok", "todo", "warn", "fail", "skip"]
Found = tuple[Outcome, str]
FASTER = "Use a faster device, or several."
BUCKET_SECONDS = 30
CHECK_THE_LINK = "Try again. If it goes on, check this machine's link, and any proxy or firewall before the bucket."
RAISE_CAPACITY = {
    "device": FASTER,
    "link": "Use a faster link.",
    "disk": "Name a larger or faster disk with --neuron.dir.",
    "spec": "Only the owner can raise scoring.max_screened.",
}


@dataclass(frozen=True)
class Check:
    """One line of the doctor's report."""

    name: str
    outcome: Outcome
    detail: str  # with the fix, unless all is well


class Doctor:
    """Runs the checks in order. One that raises has failed, and those that need it are skipped."""

    def __init__(self, settings: Settings, validating: bool) -> None:
        self._settings = settings
        self._validating = validating
        self._stack = AsyncExitStack()
        self.estimate: PayEstimate | None = None  # once a miner has been examined

    async def examine(self, tell: Callable[[Check], None]) -> list[Check]:
        order: list[tuple[str, tuple[str, ...], Callable[[], Awaitable[Found]]]] = [
            ("wallet", (), self._wallet),
            ("chain", (), self._chain),
            ("registration", ("wallet", "chain"), self._registration),
            ("version", ("chain",), self._version),
            ("emission", ("chain",), self._emission),
            ("spec", ("chain",), self._spec),
            ("immunity", ("spec",), self._immunity),
            ("device", (), self._device),
            ("model", ("spec", "device"), self._model),
            ("deadline", ("model",), self._deadline),
            ("capacity", ("model",), self._capacity) if self._validating else ("pay", ("deadline",), self._pay),
            ("disk", ("model",), self._disk),
            ("port", ("chain",), self._port),
            ("bucket", ("wallet",), self._bucket),
        ]
        checks: dict[str, Check] = {}
        async with self._stack:
            for name, needs, check in order:
                lacking = [need for need in needs if checks[need].outcome in ("fail", "skip")]
                try:
                    found: Found = ("skip", f"It needs the {lacking[0]} check to pass.") if lacking else await check()
                except (WaggleError, OSError) as error:
                    found = "fail", str(error)
                tell(checks.setdefault(name, Check(name, *found)))
        return list(checks.values())

    async def _wallet(self) -> Found:
        self._hotkey = open_wallet(self._settings).hotkey
        return "ok", f"The hotkey is {self._hotkey}."

    async def _chain(self) -> Found:
        endpoint = self._settings.endpoint
        netuid = self._settings.netuid
        self._client = await self._stack.enter_async_context(Chain.connect(endpoint, netuid))
        self._graph = await self._client.metagraph()
        return "ok", f"{host_of(endpoint)} is at block {self._graph.block}, with {len(self._graph.neurons)} UIDs."

    async def _registration(self) -> Found:
        if (me := self._graph.find(self._hotkey)) is None:
            cost = await self._client.registration_cost()
            stake = " A validator needs stake too." * (self._validating and self._hotkey != self._graph.owner)
            return "todo", f"It has no UID yet. `waggle register` buys one for {cost:g} TAO.{stake}"
        if self._validating and not me.permit:
            return "fail", f"UID {me.uid} has no validator permit. Add stake, and wait for the next epoch."
        return "ok", f"It holds UID {me.uid}{', with a permit' * self._validating}."

    async def _version(self) -> Found:
        if await self._client.takes_this_version():
            return "ok", f"The subnet takes Waggle {__version__}."
        return (
            "fail" if self._validating else "warn",
            f"The subnet asks for a later release than {__version__}. Upgrade.",
        )

    async def _emission(self) -> Found:
        if await self._client.has_started():
            return "ok", "The subnet has been started."
        return "warn", f"No one is paid until the owner runs: btcli hparams start --netuid {self._settings.netuid}"

    async def _spec(self) -> Found:
        async with SubnetReader.open(self._settings.endpoint, self._settings.netuid) as reader:
            self._charter, self._data = await reader.charter_and_data()
        if self._charter.ends:
            return (
                "warn",
                f"The run {self._charter.spec.name} has ended. No one is paid until the owner starts another.",
            )
        if fault := too_short_for_tempo(self._charter.spec.timing, await self._client.tempo()):
            return "fail", fault
        return "ok", f"The owner has signed the run {self._charter.spec.name}."

    async def _immunity(self) -> Found:
        immunity = await Immunity.read(self._client)
        if fault := immunity.too_short_for(self._charter.spec.timing):
            return "warn", fault
        return "ok", f"A newcomer's {immunity.blocks} blocks of immunity are time enough to be paid."

    async def _device(self) -> Found:
        return "ok", f"It will train on {device_name(pick_device(self._settings.device))}."

    async def _model(self) -> Found:
        spec = located(self._charter.spec, self._settings.model)
        settings = self._settings
        self._batch = spec.inner.batch if self._validating else settings.batch or spec.inner.batch
        if self._batch > spec.inner.max_batch:
            return "fail", f"--neuron.batch is {self._batch}, and the run allows {spec.inner.max_batch}. Lower it."
        learner = await asyncio.to_thread(Learner, spec, self._data, settings)
        self._layout = await asyncio.to_thread(settle_in, learner, self._data, settings)
        if (needed := int(STATES_HELD * BYTES_PER_VALUE * learner.size)) > psutil.virtual_memory().available:
            return "fail", f"The shared state needs {decimal(needed)} of memory beside the model. Free or add some."
        await asyncio.to_thread(self._time_the_model, learner)
        how = f"in {learner.precision}{', compiled' * learner.compiled}, {learner.micro_batch} rows at once"
        return "ok", f"{learner.size:,} weights train on {device_name(learner.device)}, {how}."

    def _time_the_model(self, learner: Learner) -> None:
        """As each does at its start, a miner times some steps, and a validator a whole round."""
        if self._validating:
            rows = typical_rows(self._data, self._batch)
            speeds = Speeds.measure(learner, State.at_rest(self._layout, learner.weights()), rows)
            self._step_seconds = speeds.step
            self._costs = speeds.costs(learner.spec)
        else:
            self._step = time_steps(learner, partial(typical_rows, self._data))
            self._step_seconds = self._step.of(self._batch)

    async def _deadline(self) -> Found:
        spec = self._charter.spec
        block = self._client.block_time
        training = self._step_seconds * spec.inner.steps
        if self._validating:
            return self._time_for_the_reference(training)
        room = spec.timing.blocks * block
        said = f"A round's training takes {training:.1f} s of {room:.0f} s."
        filling = pacing.batch_for(spec.inner, pacing.rows_in(room, spec.inner.steps, self._step))
        batch = self._settings.batch or filling
        self._rows = batch * min(spec.inner.steps, int(room / self._step.of(batch)))
        if not self._settings.batch and room < training <= pacing.THINNEST * room:
            return "warn", f"{said} So it will take {filling} rows in a step, of a stock miner's {self._batch}."
        if training > room:
            return "fail", f"{said} {FASTER} Or lower --neuron.batch, as small miners are paid too."
        if self._settings.batch and filling >= 2 * self._batch:
            said += f" A larger --neuron.batch, up to {filling}, would earn more."
        return "ok", said

    async def _pay(self) -> Found:
        if self._charter.ends:
            return "skip", "The run has ended."
        async with SubnetReader.open(self._settings.endpoint, self._settings.netuid) as reader:
            sealed = await reader.sealed_run()
            receipts = await reader.public_receipts(sealed, (await reader.reports()).get(sealed.claim.neuron.uid))
        terms = Terms(reader.hyperparameters, await self._client.weight_rules(), await self._client.registration_cost())
        self.estimate = estimate_pay(self._charter.spec, self._rows, self._hotkey, reader.metagraph, receipts, terms)
        return "ok" if self.estimate.is_paid_in_time else "warn", str(self.estimate)

    @property
    def _round(self) -> consensus.Round:
        return consensus.Calendar(self._charter.spec.timing, 0).round(0)

    @property
    def _folder(self) -> Path:
        return self._settings.folder(getattr(self, "_hotkey", "")).resolve()

    @property
    def _on_its_disk(self) -> Path:
        """The folder, or the nearest above it that exists."""
        return next(path for path in (self._folder, *self._folder.parents) if path.exists())

    def _budget(self) -> Budget:
        return Budget.at_the_deadline(self._costs, self._round, self._client.block_time, lanes=1)

    def _time_for_the_reference(self, training: float) -> Found:
        room = (self._round.commit + overrun_blocks(self._round)) * self._client.block_time
        said = f"A round's training takes {training:.1f} s of {room:.0f} s."
        if training > THINNEST * room:
            return "fail", f"{said} {FASTER}"
        if training > 2 * room:
            return "warn", f"{said} The reference will have under half of its rows. {FASTER}"
        return "ok", said + " So the reference will have fewer rows." * (training > room)

    async def _capacity(self) -> Found:
        """The link is known only from rounds that the validator has played."""
        budget = self._budget()
        disk = await asyncio.to_thread(Disk.timed, self._on_its_disk)
        rates = (event["link_rate"] for event in latest_events(self._folder, "round") if event.get("link_rate"))
        rate = next(rates, None)
        cap = self._charter.spec.scoring.max_screened
        capacity = Capacity.of(budget, self._layout, rate or math.inf, disk, cap)
        miners = len(consensus.miners(self._graph))
        said = f"With one rank, it {capacity}. The subnet has {miners} miners."
        if not capacity.updates:
            return "fail", f"{said} {RAISE_CAPACITY[capacity.limit]}"
        if rate is None:
            needed = min(miners, capacity.updates) * self._layout.update_size / budget.seconds_to_fetch(Backlog())
            said += f" Its link is measured once it runs, and needs {8 * needed / 1e6:.2g} Mbit/s down."
        if capacity.updates < miners:
            return "warn", f"{said} It will test a sample, and pay them all. {RAISE_CAPACITY[capacity.limit]}"
        return "ok", said

    def _disk_needed(self) -> float:
        spec = self._charter.spec
        miners = len(consensus.miners(self._graph))
        if not self._validating:
            return Footprint(spec, self._data, self._layout, miners, miners, self._settings).miner_disk()
        tested = min(miners, spec.scoring.max_screened, max(1, int(self._budget().room(Backlog()))))
        footprint = Footprint(spec, self._data, self._layout, miners, tested, self._settings)
        return footprint.validator_disk(has_shards=self._settings.data is not None)

    async def _disk(self) -> Found:
        folder = self._folder
        needed = round(self._disk_needed())
        used = sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
        free = shutil.disk_usage(self._on_its_disk).free
        said = f"The run needs up to {decimal(needed)} in {folder}, and {decimal(free)} is free."
        return ("ok", said) if needed <= free + used else ("fail", f"{said} Name another with --neuron.dir.")

    async def _port(self) -> Found:
        settings = self._settings
        failures = []
        port = settings.external_port or settings.port
        async with SubnetReader.open(settings.endpoint, settings.netuid, settings.ip, settings.port) as reader:
            published = settings.external_ip or await reader.link.public_ip()
            answering = await reader.reports()
            if not (up := [claim.peer for claim in reader.claims if claim.peer.uid in answering]):
                return "skip", f"No validator answers, so none can call port {port} back. Check again once one is up."
            for peer in up[:3]:
                try:
                    seen = (await reader.ask(peer, Request(dial_back=port), 45)).decode(errors="replace")
                except (Setback, BadMessage) as error:
                    failures.append(f"{peer}: {error}")
                    continue
                if seen == str(published):
                    return "ok", f"{peer} called back on {seen}, port {port}."
                return "fail" if self._validating else "warn", f"{peer} called back. Set --axon.external_ip {seen}."
        cause = "; ".join(failures)
        said = f"No validator could call back ({cause}). Open port {port}, or map it and set --axon.external_port."
        return ("fail", said) if self._validating else ("warn", f"{said} Until then a miner earns, but only calls out.")

    async def _bucket(self) -> Found:
        settings = self._settings
        if settings.bucket_name is None:
            return "skip", "None is set, and none is needed."
        name = secrets.token_hex(16)
        async with Bucket.open(settings, f"waggle/{settings.netuid}/{self._hotkey}/doctor") as bucket:
            await bucket.put(name, name.encode())
            try:
                await bucket.names()
                fault = await _why_unreadable(f"{bucket.url}/{name}", name.encode(), settings.private_buckets)
            finally:
                await bucket.delete(name)
        if fault:
            return "fail", fault
        if str(urlsplit(bucket.url).hostname).endswith(".r2.dev"):
            return "warn", "R2 limits requests to r2.dev addresses. Give the bucket a custom domain, for --bucket.url."
        return "ok", "It can be written, listed, read by anyone, and tidied."


async def _why_unreadable(url: str, data: bytes, allowed: Network | None) -> str | None:
    """What is wrong and what cures it, unless a stranger finds `data` there."""
    try:
        async with asyncio.timeout(BUCKET_SECONDS), Web.open(allowed) as web:
            if await web.get(url, len(data)) != data:
                raise BadMessage("other bytes came")
    except TimeoutError:
        return f"--bucket.url gave no answer in {BUCKET_SECONDS} s. {CHECK_THE_LINK}"
    except (Setback, BadMessage) as error:
        cure = CHECK_THE_LINK if _broke_off(error) else "Make its objects public, or correct --bucket.url."
        return f"Others cannot read it ({error}). {cure}"
    return None


def _broke_off(error: Exception) -> bool:
    """Whether a connection was made and then lost, which says nothing of who may read."""
    return isinstance(error, NotYet) and error.__cause__ is not None
