"""The collection of 0.1.0, which fetched every update before any was tested."""

import secrets

from template.incentive.screen import Refusal
from template.incentive.standings import Standings
from template.metagraph import Neuron
from template.protocol import Verdict
from template.validator.collecting import Collector, Entry
from template.validator.downlink import Downlink
from template.validator.intake import Intake


class Reveal(Collector):
    """An `Intake` with no budget."""

    async def collect(self, miners: list[Neuron], standings: Standings) -> dict[int, Entry]:
        intake = Intake(self, Downlink(), miners, standings, secrets.token_hex())
        await intake.run()
        skipped = Refusal(Verdict.SKIPPED, "the round's places were full, so its standing stays as it is")
        return {miner.uid: intake.entries.get(miner.uid) or Entry(miner, skipped) for miner in miners}
