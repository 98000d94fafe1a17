"""Counting what became of the input, and warning when much of it is lost."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field

MUCH = 0.05  # of the records
ADVISED_SHARE = 0.99  # of the rows, which the length that a warning names would hold whole
LOST_REPLIES = "replies that do not fit in a row"


@dataclass
class Counts:
    """What became of the input."""

    records: int = 0  # documents and records that were kept
    dropped: int = 0  # too short, with nothing to train, or with a prompt that fills the row
    skipped: int = 0  # broken
    truncated: int = 0
    tokens: int = 0
    left_out: dict[str, int] = field(default_factory=dict)  # files, and parts of chats, by what they are
    warnings: list[str] = field(default_factory=list)


@dataclass
class Tally:
    """The same while it is counted, with what the warnings need."""

    records: int = 0
    short: int = 0
    too_long: int = 0
    skipped: int = 0
    truncated: int = 0
    text_tokens: int = 0
    answer_tokens: int = 0
    answer_rows: int = 0
    first_skipped: str = ""
    left_out: Counter[str] = field(default_factory=Counter)
    lengths: Counter[int] = field(default_factory=Counter)  # rows of answers, by the power of two that holds them

    def __add__(self, other: "Tally") -> "Tally":
        sums = {name: value + getattr(other, name) for name, value in vars(self).items()}
        sums["first_skipped"] = self.first_skipped or other.first_skipped
        return Tally(**sums)

    def _advised_length(self) -> int:
        held = 0
        for length in sorted(self.lengths):
            held += self.lengths[length]
            if held >= ADVISED_SHARE * self.lengths.total():
                break
        return length

    def warnings(self, length: int) -> Iterator[str]:
        total = self.records + self.short + self.too_long + self.skipped
        if self.too_long + self.truncated > MUCH * total:
            yield (
                f"Of {total:,} records, {self.too_long:,} were dropped and {self.truncated:,} cut, as a row holds "
                f"{length:,} tokens. Pass --max-length {max(self._advised_length(), length + 1)} to keep nearly all."
            )
        if self.short > MUCH * total:
            yield (
                f"Of {total:,} records, {self.short:,} were dropped as too short or with nothing to train. "
                "Check --min-length, and that the right fields are read."
            )
        if self.skipped > MUCH * total:
            yield f"Of {total:,} records, {self.skipped:,} were skipped. Correct the first: {self.first_skipped}."
        for what, number in sorted(self.left_out.items()):
            cure = "Raise --max-length" if what == LOST_REPLIES else "Use a --tokenizer whose template has them"
            yield f"Left out {number:,} {what}. {cure}."

    def counts(self, length: int, tokens: int, files: list[str]) -> Counts:
        """`files` are those that were left out."""
        what = "files that hold no records"
        said = [f"Left out {len(files):,} {what}, such as {files[0]}. To read one, name it."] if files else []
        left_out = dict(sorted(self.left_out.items())) | ({what: len(files)} if files else {})
        dropped = self.short + self.too_long
        warnings = [*self.warnings(length), *said]
        return Counts(self.records, dropped, self.skipped, self.truncated, tokens, left_out, warnings)
