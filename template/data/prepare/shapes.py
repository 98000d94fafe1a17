"""Telling what a record is by its fields."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from template.data.prepare.chats import read_chat
from template.data.prepare.examples import Answer, Broken, Document, Example
from template.data.prepare.formats import COLUMNAR, TEXT
from template.data.prepare.limits import BadRecord
from template.data.prepare.reader import Reader
from template.data.prepare.records import Template, field_text, find, has
from template.errors import WaggleError

NOT_AN_OBJECT = "it is not an object with fields (a file that is one list of records ends in .json)"
SHAREGPT = ("conversations", "conversation")


def _completion(record: Mapping[str, Any], padded: bool) -> Example:
    prompt = find(record, "prompt")
    completion = find(record, "completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return Answer(field_text(record, "prompt"), field_text(record, "completion"))
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    completion = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    return read_chat(record, completion, prompt=prompt, padded=padded)


def _usual_shape(record: Mapping[str, Any], padded: bool) -> Example:
    """A table gives every record every field, so one that is null or empty does not decide."""
    if (turns := find(record, "messages")) not in (None, ""):
        return read_chat(record, turns, padded=padded)
    if find(record, "text") not in (None, ""):
        return Document(field_text(record, "text"))
    for name in SHAREGPT:
        if (turns := find(record, name)) not in (None, ""):
            return read_chat(record, turns, padded=padded)
    if has(record, "prompt") and has(record, "completion"):
        return _completion(record, padded)
    if has(record, "text"):
        return Document("")
    raise BadRecord(
        "it has no field 'text', 'messages' or 'conversations', nor 'prompt' and 'completion'; "
        f"name its fields {list(record)[:8]} in --template"
    )


@dataclass(frozen=True)
class Shaper:
    """Turns a source into examples, as the flags say."""

    template: Template | None
    answer: str | None
    paragraphs: bool

    def examples(self, reader: Reader) -> Iterator[Example]:
        """Raises WaggleError if the file cannot be read on."""
        with reader.failures():
            if reader.source.format == TEXT:
                yield from self._documents(reader)
                return
            padded = reader.source.format in COLUMNAR
            for record in reader.records():
                try:
                    yield self._example(record, padded)
                except BadRecord as error:
                    yield Broken(str(error))
                except RecursionError:
                    yield Broken("it is nested too deep")

    def _documents(self, reader: Reader) -> Iterator[Document]:
        starts = True
        for text, ends in reader.documents(paragraphs=self.paragraphs):
            if self.template:  # only now, since reading may have found a truer cause
                raise WaggleError(
                    f"--template is for records, and the ending of {reader.source.name} is not that of JSONL, JSON, "
                    "CSV, TSV, Parquet or Arrow. Rename it, or pass --format."
                )
            yield Document(text, starts, ends)
            starts = ends

    def _example(self, record: Any, padded: bool) -> Example:
        if not isinstance(record, Mapping):
            raise record if isinstance(record, BadRecord) else BadRecord(NOT_AN_OBJECT)
        if self.template is None:
            return _usual_shape(record, padded)
        text = self.template.fill(record)
        return Answer(text, field_text(record, self.answer)) if self.answer else Document(text)
