"""Real neurons with real peers and the real SDK, as tasks of one process, so that a test can reach into them."""

import asyncio
from contextlib import suppress

import psutil

from neurons.miner import MinerLoop
from neurons.validator import ValidatorLoop
from template.node.node import start_node
from template.operator.owner import sign_charter
from template.protocol import Seal
from template.report.journal import read_events, read_receipts
from template.settings import Settings
from template.storage.blobs import Blobs


class Net:
    """Wallet N has UID N. 0 is the owner, 1 and 2 hold permits, and the rest are miners."""

    def __init__(self, local, flags, folder, wallets, data):
        self.local, self.folder, self.wallets, self._flags, self._data = local, folder, wallets, flags, data
        self.nodes = {}  # by UID, once started
        self.neurons = {}  # once joined
        self.tasks = {}
        self.last_round = 10**6

    async def begin(self, spec, dataset, uids, rounds, kinds=None, flags=None):
        """Sign a charter, start the neurons, and wait for the genesis seal."""
        (self.folder / "charter.json").write_bytes(sign_charter(spec, dataset, self.wallets[0], 1).encode())
        self.last_round, self.local.quorum = rounds, len(uids)
        for uid in uids:
            self.start(uid, *(flags or {}).get(uid, ()), kind=(kinds or {}).get(uid))
        await self.until(lambda: self.neurons)
        self.calendar = self.head(next(iter(self.neurons))).calendar

    def start(self, uid, *more, kind=None):
        """`kind` joins a node to the run, and returns its loop."""
        flags = [*self._flags(self.local, f"w{uid}"), f"--neuron.last_round={self.last_round}", *more]
        if uid <= 2:
            flags += [f"--neuron.charter={self.folder / 'charter.json'}", f"--neuron.data={self._data}"]

        async def live():
            async with start_node(Settings.parse(flags)) as node:
                self.nodes[uid] = node
                self.neurons[uid] = await (kind or (ValidatorLoop if uid <= 2 else MinerLoop).joined)(node)
                await self.neurons[uid].run()

        self.tasks[uid] = asyncio.create_task(live())
        self.local.quorum = max(self.local.quorum, sum(not task.done() for task in self.tasks.values()))

    def head(self, uid):
        return self.neurons[uid].follower.head

    def daemon(self, uid):
        return psutil.Process(self.nodes[uid].swarm.link._p2p._child.pid)

    async def kill(self, uid):
        task = self.tasks.pop(uid)
        task.cancel()
        with suppress(asyncio.CancelledError):
            await task

    async def _watching(self, waiting):
        """A neuron that fails ends the wait."""
        waiting = asyncio.ensure_future(waiting)
        async with asyncio.timeout(240):
            while not waiting.done():
                alive = [task for task in self.tasks.values() if not task.done() or task.result()]
                await asyncio.wait([waiting, *alive], return_when=asyncio.FIRST_COMPLETED)
        waiting.result()

    async def until(self, condition):
        async def poll():
            while not condition():
                await asyncio.sleep(0.005)

        await self._watching(poll())

    async def at(self, number, point, action=None):
        """Wait for a named point. `action` is called before any neuron hears of that block."""
        block, reached = point.block(self.calendar.round(number)), asyncio.Event()
        assert self.local.ledger.finalized < block, "that point has passed"

        def listen(_):
            if self.local.ledger.finalized == block:
                reached.set()
                if action:
                    action()

        self.local.on_block.append(listen)
        await self._watching(reached.wait())

    async def kill_at(self, number, point, uid):
        await self.at(number, point, lambda: (self.daemon(uid).suspend(), self.tasks.pop(uid).cancel()))

    async def finish(self):
        await self._watching(asyncio.gather(*self.tasks.values(), return_exceptions=True))
        for task in self.tasks.values():
            task.result()

    def rounds(self, uid):
        return {event["round"]: event for event in read_events(self.folder / f"w{uid}", "round")}

    def receipts(self, uid, validator=1):
        return {r.round: r for r in read_receipts(self.folder / f"w{validator}") if r.uid == uid}

    def seals(self):
        """Those that count in the end, by round."""
        shelves = [Blobs(folder) for folder in self.folder.glob("w*/blobs")]
        digest, seals = self.head(min(self.tasks)).seal.digest, {}
        while digest:
            seal = Seal.decode(next(filter(None, (blobs.find(digest) for blobs in shelves))))
            seals[seal.round], digest = seal, seal.parent
        return seals

    def assert_one_hash(self, since=1):
        """From round `since` on, whoever finished a round held the same state, and all who live finished the last."""
        logs = [self.rounds(uid) for uid in self.nodes]
        for number in range(since, self.last_round + 1):
            assert len({log[number]["state_hash"] for log in logs if number in log}) == 1, f"round {number}"
        assert all(self.last_round in self.rounds(uid) for uid in self.tasks)
