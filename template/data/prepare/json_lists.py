"""Records out of a `.json` file of any size. The parser is that of JSONL, so both take the same values."""

import json
import re
from collections.abc import Iterator
from typing import IO, Any

from template.data.prepare import records
from template.data.prepare.records import BadRecord, record_limit

READ = 1 << 16  # characters at a time, at least
LONGEST_WORD = 16  # of JSON's own, such as -Infinity, which the end of a read may cut
_SPACE = re.compile(r"[\s\ufeff]*")
_DECODER = json.JSONDecoder()


class JsonFile:
    """A file of JSON lists or values, of which little more than one record is held at a time."""

    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self._text = ""
        self._at = 0

    def _read_more(self) -> bool:
        """The parser starts a record again after each read, so the reads grow."""
        held = len(self._text) - self._at
        if held > records.MAX_RECORD:
            raise BadRecord(
                f"it is over {record_limit()}; make the file a list of small records, with no object around the list"
            )
        if more := self._file.read(max(READ, held // 2)):
            self._text = self._text[self._at :] + more
            self._at = 0
        return bool(more)

    def _peek(self) -> str:
        """The next character that is not a space, or nothing at the end."""
        while True:
            self._at = _SPACE.match(self._text, self._at).end()  # type: ignore[union-attr]
            if self._at < len(self._text) or not self._read_more():
                return self._text[self._at : self._at + 1]

    def _takes(self, mark: str) -> bool:
        found = self._peek() == mark
        self._at += found
        return found

    def _value(self) -> Any:
        self._peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                may_be_cut = error.msg.startswith("Unterminated") or error.pos + LONGEST_WORD > len(self._text)
                if not (may_be_cut and self._read_more()):
                    raise BadRecord(f"it is not JSON ({error.msg.removesuffix(' at')})") from error
            except RecursionError as error:
                raise BadRecord("it is nested too deep") from error
            else:
                if end + LONGEST_WORD <= len(self._text) or not self._read_more():
                    self._at = end
                    return value

    def _items(self) -> Iterator[Any]:
        if self._takes("]"):
            return
        yield self._value()
        while self._takes(","):
            yield self._value()
        if not self._takes("]"):
            raise BadRecord("it is not JSON (a comma, or the end of the list, is missing)")

    def records(self) -> Iterator[Any]:
        """The items of each list, and each other value."""
        while True:
            yield from self._items() if self._takes("[") else [self._value()]
            if not self._peek():
                return
