"""The shuffle's first pass: cells become rows, and rows are dealt into runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow

from template.data.places import Place, reading
from template.data.prepare.rows import Cells, flags_of
from template.data.prepare.runs import Fan, Rows, Run, keyed, write_run
from template.data.prepare.stages import Job, key_of
from template.data.shards import STARTS, TRAINED

CELL_BYTES = 4


@dataclass(frozen=True)
class CellFile:
    """A stretch of one piece's cells."""

    file: Place
    span: range
    rows: int = 0  # if they are answers

    def read(self, span: range) -> Cells:
        with reading(self.file, ahead=False) as file:
            file.seek(CELL_BYTES * span.start)
            return np.frombuffer(file.read(CELL_BYTES * len(span)), "<u4", len(span))


@dataclass(frozen=True)
class Dealing(Job[list[Run]]):
    """The rows in some files, the first of which has the number `first`."""

    RESULT = list[Run]
    files: Sequence[CellFile]
    first: int
    length: int | None  # to which running text is cut; None for answers, which are rows already
    run_tokens: int
    fan: Fan
    folder: Place

    @property
    def key(self) -> str:
        return key_of("deal", self.first, self.length)

    @property
    def weight(self) -> int:
        return sum(len(file.span) for file in self.files)

    def _packed(self, length: int) -> Iterator[Rows]:
        """A row with no token to train is left out."""
        cells = np.concatenate([file.read(file.span) for file in self.files])
        starts = np.arange(0, len(cells), length)
        trained = flags_of(cells) == TRAINED
        trained[starts] = False
        rows = keyed(cells, starts, self.first)
        useful = np.logical_or.reduceat(trained, starts)
        yield rows if useful.all() else rows.filter(pyarrow.array(useful))

    def _answers(self) -> Iterator[Rows]:
        """A row's first token is the only one that starts a document."""
        number = self.first
        cells = np.empty(0, np.uint32)
        for file in self.files:
            for at in range(0, len(file.span), self.run_tokens):
                cells = np.concatenate([cells, file.read(file.span[at : at + self.run_tokens])])
                if len(cells) >= self.run_tokens:
                    starts = np.flatnonzero(flags_of(cells) & STARTS)  # the last row may not be whole yet
                    yield keyed(cells[: starts[-1]], starts[:-1], number)
                    number += len(starts) - 1
                    cells = cells[starts[-1] :]
        yield keyed(cells, np.flatnonzero(flags_of(cells) & STARTS), number)

    def run(self) -> list[Run]:
        tables = self._packed(self.length) if self.length else self._answers()
        return [write_run(self.folder, f"{self.key}-{at}", rows, self.fan, 0) for at, rows in enumerate(tables)]


def text_stretches(files: Sequence[CellFile], tokens: int) -> Iterator[list[CellFile]]:
    """The files as one stream, in stretches of so many tokens. So a row may span pieces, and files."""
    stretch: list[CellFile] = []
    room = tokens
    for file in files:
        span = file.span
        while span:
            stretch.append(CellFile(file.file, span[:room]))
            span = span[room:]
            room -= len(stretch[-1].span)
            if not room:
                yield stretch
                stretch = []
                room = tokens
    if stretch:
        yield stretch
