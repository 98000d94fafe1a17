"""Choosing what is held out, and taking it and all its copies out of the training input.

The unit is a *passage*: a record with answers, a document, or a row's length of a long document.
Passages are chosen by a hash of their tokens, so all copies of one fall on the same side.
"""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import pairwise, starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from template.data.paths import AnyPath, open_to_read, open_to_write, write
from template.data.prepare.rows import CELL_BYTES, FLAG_SHIFT, Cells, tokens_of
from template.data.prepare.workers import StageRunner, StageTask, key_of
from template.data.shards import HELD_OUT_ROWS, STARTS

PASSAGE = np.dtype([("hash", "<u8"), ("tokens", "<u4"), ("rows", "<u4")])  # running text has no rows yet
KINDS = ("text", "answers")  # of a piece's files of cells
# Held-out passages that fill a row come before the others, so that packing leaves each a row of its own.
SIDES = ("train", "whole", "packed")
HELD_OUT_FILE = "held-out"  # all the hashes that must not be trained on
AT_ONCE = 1 << 18  # tokens, about

Passages = NDArray[np.void]
Mask = NDArray[np.bool_]
Passage = tuple[int, int, int]


def _hash(data: bytes) -> int:
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest())


def text_passages(cells: Cells, length: int) -> Iterator[Passage]:
    """Of one document's cells. Each is hashed with all before it, or short endings would pass for copies."""
    last = 0
    for at in range(0, len(cells), length):
        passage = cells[at : at + length]
        last = _hash(last.to_bytes(8) + passage.astype("<u4").tobytes())
        yield last, len(passage), 0


def record_passage(rows: Sequence[Cells]) -> Passage:
    """All rows of one chat go together, since each has the replies before it."""
    cells = np.concatenate(rows)
    return _hash(cells.astype("<u4").tobytes()), len(cells), len(rows)


@dataclass(frozen=True)
class CellFiles:
    """One piece on disk: its running text, its rows of answers, and the list of the passages in those."""

    folder: AnyPath
    name: str

    def file(self, kind: str) -> AnyPath:
        return self.folder / f"{self.name}.{kind}"

    def passages(self) -> Passages:
        return np.frombuffer(self.file("passages").read_bytes(), PASSAGE)


@dataclass(frozen=True, slots=True)
class CellCounts:
    """The sizes of a piece's files of cells."""

    text_tokens: int = 0
    answer_tokens: int = 0
    answer_rows: int = 0

    @classmethod
    def of(cls, passages: Passages) -> "CellCounts":
        tokens = passages["tokens"].astype(np.int64)
        is_text = passages["rows"] == 0
        return cls(int(tokens[is_text].sum()), int(tokens[~is_text].sum()), int(passages["rows"].sum()))


def _room(passages: Passages, length: int) -> NDArray[np.int64]:
    """The tokens' worth of rows that each takes."""
    return np.where(passages["rows"], passages["rows"].astype(np.int64) * length, passages["tokens"])


@dataclass(frozen=True)
class Choice:
    """The passages to hold out, by rising hash, each with the number of the first piece that has it."""

    passages: Passages
    pieces: NDArray[np.int64]

    def hashes_from(self, piece: int) -> NDArray[np.uint64]:
        return np.extract(self.pieces == piece, self.passages["hash"])


NO_CHOICE = Choice(np.empty(0, PASSAGE), np.empty(0, np.int64))


def choose(pieces: Iterable[CellFiles], given: NDArray[np.uint64], share: float, length: int) -> Choice:
    """The passages with the lowest hashes, but for those `given`. With their copies they are `share` of the rows."""
    lowest = NO_CHOICE
    copies: NDArray[Any] = np.empty(0)
    total = 0
    for number, piece in enumerate(pieces):
        own = piece.passages()
        total += int(_room(own, length).sum())
        own = own[(own["tokens"] > 1) & ~np.isin(own["hash"], given)]  # a lone token has nothing to predict
        both = np.concatenate([lowest.passages, own])
        _, first, which = np.unique(both["hash"], return_index=True, return_inverse=True)
        first = first[: 1 + np.searchsorted(np.cumsum(_room(both[first], length)), HELD_OUT_ROWS * length, "right")]
        copies = np.bincount(which, np.append(copies, np.ones(len(own))))[: len(first)]
        lowest = Choice(both[first], np.append(lowest.pieces, np.full(len(own), number))[first])
    room = _room(lowest.passages, length)
    fits = (np.cumsum(room * copies) <= share * total) & (np.cumsum(room) <= HELD_OUT_ROWS * length)
    count = max(1, int(fits.sum()))
    return Choice(lowest.passages[:count], lowest.pieces[:count])


@dataclass(frozen=True)
class Separated:
    """What a piece gave to each of `SIDES`."""

    sides: dict[str, CellCounts]
    copies: int  # of held-out passages, which went to none


@dataclass(frozen=True)
class SeparateTask(StageTask[Separated]):
    """Writes one piece of the training input again, with each passage on its side."""

    RESULT = Separated
    piece: CellFiles
    before: CellFiles | None  # the last earlier piece that has running text
    tokens: int
    folder: AnyPath
    giving: NDArray[np.uint64]  # those that this piece gives to the validation split
    length: int

    @property
    def key(self) -> str:
        return key_of("separate", self.piece.name, self.before and self.before.name, self.giving.tobytes())

    @property
    def weight(self) -> int:
        return self.tokens

    def side(self, name: str) -> CellFiles:
        return CellFiles(self.folder, f"{self.key}-{name}")

    def written(self, result: Separated) -> list[AnyPath]:
        return [self.side(name).file(kind) for name in SIDES for kind in KINDS]

    def _write(self, kind: str, sizes: NDArray[np.int64], sides: Mapping[str, Mask], starting: Mask) -> None:
        """Deal out one file of cells. The `starting` passages come to start a document."""
        cuts = [0, *(1 + np.flatnonzero(np.diff(np.cumsum(sizes) // AT_ONCE))), len(sizes)]
        with ExitStack() as stack:
            source = stack.enter_context(open_to_read(self.piece.file(kind)))
            files = {name: stack.enter_context(open_to_write(self.side(name).file(kind))) for name in sides}
            for some in starmap(slice, pairwise(cuts)):
                cells = np.frombuffer(source.read(CELL_BYTES * int(sizes[some].sum())), "<u4").copy()
                firsts = (np.cumsum(sizes[some]) - sizes[some])[starting[some]]
                cells[firsts] = tokens_of(cells[firsts]) | np.uint32(STARTS << FLAG_SHIFT)
                for name, own in sides.items():
                    files[name].write(cells[np.repeat(own[some], sizes[some])].tobytes())

    def _first_copies(self, hashes: NDArray[np.uint64]) -> Mask:
        copies = np.flatnonzero(np.isin(hashes, self.giving))
        firsts = np.zeros(len(hashes), bool)
        firsts[copies[np.unique(hashes[copies], return_index=True)[1]]] = True
        return firsts

    def _follow_a_gap(self, text: Passages, held_out: NDArray[np.uint64]) -> Mask:
        earlier = self.before.passages() if self.before else text[:0]
        last = earlier["hash"][earlier["rows"] == 0][-1:]
        return np.append(np.isin(last, held_out).any(), np.isin(text["hash"], held_out))[:-1]

    def run(self) -> Separated:
        passages = self.piece.passages()
        held_out = np.frombuffer((self.folder / HELD_OUT_FILE).read_bytes(), "<u8")
        sizes = passages["tokens"].astype(np.int64)
        is_text = passages["rows"] == 0
        trained = ~np.isin(passages["hash"], held_out)
        given = self._first_copies(passages["hash"])
        whole = is_text & (sizes == self.length)
        sides = dict(zip(SIDES, (trained, given & whole, given & ~whole), strict=True))
        starting = given & is_text
        starting[is_text] |= self._follow_a_gap(passages[is_text], held_out)
        for kind, own in zip(KINDS, (is_text, ~is_text), strict=True):
            self._write(kind, sizes[own], {name: side[own] for name, side in sides.items()}, starting[own])
        counts = {name: CellCounts.of(passages[side]) for name, side in sides.items()}
        return Separated(counts, int((~trained & ~given).sum()))


Split = list[tuple[CellFiles, CellCounts]]


def hold_out(
    splits: Mapping[str, Split], share: float, length: int, runner: StageRunner, folder: AnyPath
) -> tuple[dict[str, Split], int]:
    """The splits once no held-out passage is left for training, and the number of copies that were taken out.

    With no validation input, `share` of the training input is set aside.
    """
    train = splits["train"]
    given = [files.passages()["hash"] for name, own in splits.items() if name != "train" for files, _ in own]
    hashes = np.unique(np.concatenate([NO_CHOICE.passages["hash"], *given]))
    choice = NO_CHOICE if "validation" in splits else choose((files for files, _ in train), hashes, share, length)
    write(folder / HELD_OUT_FILE, np.append(hashes, choice.passages["hash"]).astype("<u8").tobytes())
    tasks = []
    before = None
    for number, (files, counts) in enumerate(train):
        tokens = counts.text_tokens + counts.answer_tokens
        tasks.append(SeparateTask(files, before, tokens, folder, choice.hashes_from(number), length))
        before = files if counts.text_tokens else before
    results = list(runner.run("Holding out", tasks, sum(task.weight for task in tasks), folder))
    given_to = [(task, result.sides) for task, result in zip(tasks, results, strict=True)]
    trained, whole, packed = (
        [(task.side(name), counts) for task, sides in given_to if (counts := sides[name]) != CellCounts()]
        for name in SIDES
    )
    return {"validation": whole + packed, **splits, "train": trained}, sum(result.copies for result in results)
