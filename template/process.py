"""How a Waggle program starts, stops and reports a refusal."""

import asyncio
import signal
import sys
from collections.abc import Coroutine, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

import uvloop

from template.errors import EXIT_BAD_INPUT, Setback, WaggleError
from template.report.logs import as_text

T = TypeVar("T")


@contextmanager
def refusals() -> Iterator[None]:
    """Turn a refusal, or a file that cannot be used, into one message and an exit status."""
    try:
        yield
    except WaggleError as error:
        print(f"Error: {as_text(str(error))}", file=sys.stderr)
        sys.exit(1 if isinstance(error, Setback) else EXIT_BAD_INPUT)
    except OSError as error:
        cause = as_text(f"{error.filename}: {error.strerror}" if error.filename else str(error))
        print(f"Error: {cause}. Check the path, its permissions and the free space.", file=sys.stderr)
        sys.exit(1)


def run_until_stopped(work: Coroutine[Any, Any, T]) -> T | None:
    """Run `work` on uvloop. A stop signal cancels it once, so that it can clean up; the result is then None."""

    async def supervise() -> T | None:
        task = asyncio.create_task(work)
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            asyncio.get_running_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel())
        await asyncio.wait([task])
        return None if task.cancelled() else task.result()

    return uvloop.run(supervise())
