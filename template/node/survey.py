"""Asking peers where they stand, and answering them."""

import asyncio
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from template.errors import BadMessage, Setback
from template.node.bookmark import Bookmark
from template.protocol import Peer, Report, Request, Status, Survey
from template.storage.blobs import Blobs
from template.storage.checkpoints import Checkpoints
from template.swarm.link import Link
from template.tasks import together


@dataclass(frozen=True)
class Holdings:
    """What a node has. `data` is the digest of the shards that its operator gave it."""

    bookmark: Bookmark
    blobs: Blobs
    checkpoints: Checkpoints
    data: str | None
    has_model: bool

    def report(self, survey: Survey) -> Report:
        mark = self.bookmark.mark
        return Report(
            seal=mark.seal if mark else None,
            round=mark.round if mark else 0,
            has_data=survey.data is not None and survey.data == self.data,
            has_model=self.has_model,
            serves_state=survey.state is not None and survey.state in self.blobs,
            saved_state=survey.state is not None and survey.state in self.checkpoints.by_state(),
        )


async def reports(link: Link, peers: Iterable[Peer], survey: Survey, seconds: float) -> dict[Peer, Report | None]:
    """From those that answer in time. A node of 0.1.0 shows only that it is up, and has None."""
    found: dict[Peer, Report | None] = {}

    async def ask(peer: Peer) -> None:
        with suppress(Setback, BadMessage, TimeoutError):
            async with asyncio.timeout(seconds):
                status, body = await link.ask(peer, Request(survey=survey), Report.MAX_BYTES)
            found[peer] = Report.decode(body) if status is Status.OK else None

    asked = list(peers)
    await together(map(ask, asked))
    return {peer: found[peer] for peer in asked if peer in found}
