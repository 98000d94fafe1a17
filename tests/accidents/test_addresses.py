"""Publishing an address within the chain's rate limit."""

from tests.simulated import simulated


@simulated()
async def test_a_corrected_port_is_published_as_soon_as_the_chain_allows(story):
    story.ledger.rules = story.ledger.rules.model_copy(update={"serving_interval": 90})
    await story.begin()
    assert not [line for line in story.lines if "address" in line.text]
    for name in ("validator-1", "miner-1"):
        await story.kill(name)
        story.world.flags[name].append(f"--axon.port={9000 + story.world[name].uid}")
        await story.start(name)
    due = story.ledger.slots[1].axon["block"] + 90
    await story.watch.until(due - 1)
    assert story.stuck_on("miner-1") >= {"address"} and len(story.said("miner-1", "no other address before")) == 1
    await story.watch.until(due + 3)
    assert [story.ledger.slots[uid].axon["port"] for uid in (1, 2)] == [9001, 9002]
    await story.all_is_well()
