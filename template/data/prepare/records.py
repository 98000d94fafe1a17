"""Records as text: templates, answers and chats."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from decimal import Decimal
from os.path import isfile
from pathlib import Path
from typing import Any, Self

import jinja2

from template.data.prepare.sources import MAX_RECORD, BadRecord, check_text
from template.data.tokenizers import Tokenizer
from template.errors import WaggleError, suggest

MAX_TEMPLATE_BYTES = 1 << 20
_NAME = r"\w[\w -]*(?:\.\w[\w -]*)*"
_FIELD = re.compile(rf"\{{(\{{{_NAME}\}})\}}|\{{({_NAME})\}}")

Segment = tuple[str, bool]  # text, and whether it is trained


def find(record: Any, path: str) -> Any:
    """The value at a dotted path, or None. A key may differ in letter case, and a number picks from a list."""
    if isinstance(record, Mapping) and path in record:
        return record[path]
    step, _, rest = path.partition(".")
    value = None
    if isinstance(record, list) and step.isdecimal() and int(step) < len(record):
        value = record[int(step)]
    elif isinstance(record, Mapping):
        alike = (found for key, found in record.items() if key.strip().casefold() == step.strip().casefold())
        value = record[step] if step in record else next(alike, None)
    return find(value, rest) if rest else value


def field_text(record: Any, path: str) -> str:
    if (value := find(record, path)) is None:
        keys = list(record) if isinstance(record, Mapping) else []
        hint = f" ({suggest(path, keys)})" if keys and path.partition(".")[0] not in keys else ""
        raise BadRecord(f"it has no value for the field {path!r}{hint}")
    if isinstance(value, bytes | str) and len(value) > MAX_RECORD:  # which only Parquet lets through
        raise BadRecord(f"its field {path!r} is over {MAX_RECORD >> 20} Mi characters")
    if isinstance(value, bytes):
        value = value.decode(errors="surrogateescape")
    if isinstance(value, bool | list | dict):
        value = json.dumps(
            value, ensure_ascii=False, default=lambda odd: float(odd) if isinstance(odd, Decimal) else str(odd)
        )
    return check_text(str(float(value) if isinstance(value, Decimal) else value))


def _message(record: Any, at: int) -> dict[str, str]:
    """Content is a string, or a list of parts with text."""
    content = f"messages.{at}.content"
    parts = find(record, content)
    paths = [f"{content}.{n}.text" for n in range(len(parts))] if isinstance(parts, list) else [content]
    text = "".join(field_text(record, path) for path in paths)
    return {"role": field_text(record, f"messages.{at}.role").lower(), "content": text}


@dataclass(frozen=True)
class Template:
    """Text with `{field}` and `{nested.field}`. Other braces are text, and `{{field}}` gives `{field}`."""

    text: str

    @classmethod
    def parse(cls, given: str) -> Self:
        """From a string, or from the file of that name less its last line break."""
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

    def fill(self, record: Any) -> str:
        return _FIELD.sub(lambda match: match[1] or field_text(record, match[2]), self.text)


def chat_segments(record: Any, tokenizer: Tokenizer) -> list[Segment]:
    """A chat through the tokenizer's own template, with the assistant's turns trained.

    Many templates do not mark those turns, so each is found as the text that it adds to the prompt before it.
    """
    turns = find(record, "messages")
    if not isinstance(turns, list):
        raise BadRecord("its field 'messages' is not a list")
    messages = [_message(record, at) for at in range(len(turns))]
    ends = [at for at, message in enumerate(messages) if at and message["role"] == "assistant"]
    if not ends:
        raise BadRecord("its field 'messages' has no reply from the assistant")
    segments = []
    done = 0
    try:
        whole = tokenizer.render_chat(messages[: ends[-1] + 1], then_prompt=False)
        for at in ends:
            prompt = tokenizer.render_chat(messages[:at], then_prompt=True)
            answered = tokenizer.render_chat(messages[: at + 1], then_prompt=False)
            if whole.startswith(answered) and answered.startswith(prompt):  # some templates rewrite earlier turns
                segments += [(whole[done : len(prompt)], False), (whole[len(prompt) : len(answered)], True)]
                done = len(answered)
    except jinja2.TemplateError as error:
        raise BadRecord(f"the chat template refuses its field 'messages': {error}") from error
    if not segments:
        raise BadRecord("the chat template does not put a reply after its prompt; use --template and --answer")
    return segments
