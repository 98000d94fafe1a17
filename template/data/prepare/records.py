"""A record: the limits on its size, its fields as text, and the templates that name them."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from os.path import isfile
from pathlib import Path
from typing import Any, Self

from template.errors import WaggleError, suggest

MAX_RECORD = 16 << 20  # characters
MAX_COLUMNS = 4096
MAX_MESSAGES = 2000  # in a chat
NOT_UTF8 = "it is not UTF-8 text; save it as UTF-8, or pass --encoding, such as cp1252"
MAX_TEMPLATE_BYTES = 1 << 20
_NAME = r"\w[\w -]*(?:\.\w[\w -]*)*"
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")
_MISSING = object()

Segment = tuple[str, bool]  # text, and whether it is trained


@dataclass(frozen=True)
class Document:
    """Running text. A long one comes in chunks."""

    text: str
    starts: bool = True
    ends: bool = True


class BadRecord(Exception):
    """One record that cannot be used. The message says why, and the reader knows where."""


def check_text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BadRecord(NOT_UTF8) from error
    return text


def record_limit() -> str:
    return f"{MAX_RECORD >> 20} Mi characters"


def check_columns(count: int) -> None:
    if count > MAX_COLUMNS:
        raise BadRecord(f"it has {count:,} columns, and the limit is {MAX_COLUMNS:,}; save only those that are needed")


def _is_null(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    return value is None or (isinstance(value, float) and math.isnan(value))


def _look_up(record: Any, path: str) -> Any:
    if isinstance(record, Mapping) and path in record:
        return record[path]
    step, _, rest = path.partition(".")
    value = _MISSING
    if isinstance(record, list) and step.isdecimal() and int(step) < len(record):
        value = record[int(step)]
    elif isinstance(record, Mapping):
        alike = (found for key, found in record.items() if key.strip().casefold() == step.strip().casefold())
        value = record[step] if step in record else next(alike, _MISSING)
    return _look_up(value, rest) if rest and not _is_null(value) else value


def has(record: Any, path: str) -> bool:
    """Whether the record has that field, even if it is null."""
    return _look_up(record, path) is not _MISSING


def find(record: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key may differ in letter case, and a number picks from a list."""
    value = _look_up(record, path)
    return None if value is _MISSING or _is_null(value) else value


def _plain(odd: object) -> float | str:
    """A number or text in place of a value of a type that JSON lacks."""
    if isinstance(odd, bytes):
        return odd.decode(errors="surrogateescape")
    return float(odd) if isinstance(odd, Decimal) else str(odd)


def as_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=_plain)


def field_text(record: Any, path: str) -> str:
    """A field as text, which is empty for null. Raises BadRecord if the field is missing."""
    if (value := _look_up(record, path)) is _MISSING:
        keys = list(record) if isinstance(record, Mapping) else []
        hint = f" ({suggest(path, keys)})" if keys and path.partition(".")[0] not in keys else ""
        raise BadRecord(f"it has no value for the field {path!r}{hint}")
    if isinstance(value, bytes | str) and len(value) > MAX_RECORD:  # which only Parquet and Arrow let through
        raise BadRecord(f"its field {path!r} is over {record_limit()}")
    if _is_null(value):
        return ""
    return check_text(as_json(value) if isinstance(value, bool | list | dict) else str(_plain(value)))


@dataclass(frozen=True)
class Template:
    """Text with `{field}` and `{nested.field}`. Other braces are text, and `{{field}}` gives `{field}`."""

    text: str

    @classmethod
    def parse(cls, given: str) -> Self:
        """Read a template from a string, or from the file of that name less its last line break."""
        text = given
        if isfile(given):  # noqa: PTH113 - unlike Path.is_file, it takes a string too long to be a name
            if Path(given).stat().st_size > MAX_TEMPLATE_BYTES:
                raise WaggleError(f"{given} is over 1 MiB, the limit for a template. Is it the right file?")
            try:
                text = Path(given).read_text(encoding="utf-8-sig").removesuffix("\n")
            except UnicodeDecodeError as error:
                raise WaggleError(f"{given} is not UTF-8 text. Save it as UTF-8.") from error
        if not any(match[2] for match in _FIELD.finditer(text)):
            raise WaggleError(f"--template {given[:80]!r} is not a file or string with a {{field}} in it. Add one.")
        return cls(text)

    @property
    def fields(self) -> list[str]:
        return [match[2] for match in _FIELD.finditer(self.text) if match[2]]

    def fill(self, record: Any) -> str:
        return _FIELD.sub(lambda match: match[1] or field_text(record, match[2]), self.text)
