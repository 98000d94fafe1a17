import asyncio

import pytest

from template.errors import Setback
from template.tasks import together


async def fail():
    raise Setback("first")


async def test_results_come_in_order():
    assert await together(asyncio.sleep(delay, delay) for delay in (0.01, 0)) == [0.01, 0]


async def test_a_failure_ends_the_rest_and_leaves_the_caller_as_it_was():
    async def linger():
        try:
            await asyncio.Event().wait()
        finally:
            ended.append(True)

    ended = []
    with pytest.raises(Setback, match="first"):
        await together([linger(), fail()])
    assert ended and not asyncio.current_task().cancelling()


async def test_a_failure_does_not_hide_a_stop_that_came_with_it():
    async def stop_and_fail():
        caller.cancel()
        await fail()

    caller = asyncio.create_task(together([stop_and_fail()]))
    await asyncio.wait([caller])
    assert caller.cancelled()
