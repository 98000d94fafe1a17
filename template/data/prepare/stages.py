"""Tasks that are done once, however often their job is started."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import TypeAdapter

from template import __version__
from template.data.pace import Pace, Report
from template.data.places import Place, reaching, write
from template.data.prepare.engines import Engine
from template.errors import WaggleError
from template.protocol import digest_of

R = TypeVar("R")
_adapter = cache(TypeAdapter[Any])


def key_of(*terms: object) -> str:
    """A name for work that depends on just these. Another release starts afresh."""
    return digest_of(repr((__version__, terms)).encode())[:32]


class Job(Generic[R]):
    """A task that writes its files, and returns a small result that can be kept as JSON."""

    RESULT: ClassVar[Any]

    @property
    def key(self) -> str:
        raise NotImplementedError

    @property
    def weight(self) -> int:
        """Its part in its stage's progress."""
        raise NotImplementedError

    def run(self) -> R:
        raise NotImplementedError

    def accepts(self, kept: R) -> bool:
        return True


def _once(job: Job[R], folder: Place) -> tuple[R, int, bool]:
    """With its weight, and whether it had been done before."""
    with reaching(folder, "use"):
        if not (folder / "begun").exists():
            raise WaggleError(f"A worker cannot see {folder}. Give a cluster a shared disk or s3://… to work in.")
        file = folder / "done" / f"{job.key}.json"
        if file.exists() and job.accepts(kept := _adapter(job.RESULT).validate_json(file.read_bytes())):
            return kept, job.weight, True
        result = job.run()
        write(file, _adapter(job.RESULT).dump_json(result))
        return result, job.weight, False


@dataclass(frozen=True)
class Stages:
    """Runs a job's stages on one engine, and reports how each goes."""

    engine: Engine
    report: Report

    def run(self, stage: str, jobs: Iterable[Job[R]], total: int, folder: Place) -> Iterator[R]:
        """The results in order. They are kept in `folder`."""
        write(folder / "begun", b"")
        pace = Pace(stage, total, self.report)
        for result, weight, earlier in self.engine.run(partial(_once, job, folder) for job in jobs):
            pace.add(weight, earlier=earlier)
            yield result
