"""Turning a record into an example: a document, a prompt with its answer, or a chat.

The record's fields say which it is. The chats of OpenAI's, ShareGPT's and the Hub's datasets are read into one form.
"""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from template.data.prepare import records
from template.data.prepare.formats import COLUMNAR, TEXT
from template.data.prepare.reader import Reader
from template.data.prepare.records import (
    BadRecord,
    Document,
    Template,
    as_json,
    check_text,
    field_text,
    find,
    has,
    record_limit,
)
from template.errors import WaggleError

Message = dict[str, Any]
ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # whose content is a call
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these names
TRAINED_UNLESS_OFF = ("weight", "train", "training", "loss")
TRAINED_UNLESS_ON = ("mask", "masked")
NOT_AN_OBJECT = "it is not an object with fields (a file that is one list of records ends in .json)"
RATINGS = ("label", "kto_tag")  # fields that are false for a bad answer
SHAREGPT = ("conversations", "conversation")


@dataclass(frozen=True)
class Answer:
    """A prompt and its answer. Only the answer is trained."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Chat:
    """A conversation, in the form that chat templates take."""

    messages: list[Message]
    replies: list[int]  # the positions of the messages that are trained
    extras: dict[str, Any]  # for the template, such as `tools`
    empty_replies: int = 0  # which are not trained


@dataclass(frozen=True)
class Broken:
    """A record that cannot be used."""

    reason: str


@dataclass(frozen=True)
class Unwanted:
    """A record whose answer is marked as bad."""


Example = Document | Answer | Chat | Broken | Unwanted
KINDS: dict[str, type[Example]] = {kind.__name__: kind for kind in (Document, Answer, Chat, Broken, Unwanted)}


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _structured(value: Any, what: str, padded: bool) -> Any:
    """A field as plain JSON values. Tables keep lists and objects as JSON text, which is parsed."""
    if isinstance(value, str):
        try:
            return json.loads(check_text(value)) if value.strip() else None
        except ValueError as error:
            raise BadRecord(f"its {what} is text, and not JSON") from error
    if len(text := check_text(as_json(value))) > records.MAX_RECORD:
        raise BadRecord(f"its {what} is over {record_limit()}")
    return _without_nulls(json.loads(text)) if padded else json.loads(text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _content(content: Any) -> str:
    """The text of a message's content, which is a string or a list of parts."""
    if not isinstance(content, list):
        return field_text({"content": content}, "content")
    for part in content:
        if not isinstance(part, str) and find(part, "text") is None:
            raise BadRecord(f"a message has a part of type {str(find(part, 'type'))[:40]!r}, and only text is trained")
    return "".join(part if isinstance(part, str) else field_text(part, "text") for part in content)


def _call(call: Any) -> dict[str, Any]:
    """A tool call with its arguments as an object, as templates take them. OpenAI's files have them as JSON text."""
    if not isinstance(call, dict) or not isinstance(function := call.get("function", call), dict):
        raise BadRecord("a tool call is not an object")
    if isinstance(function.get("arguments"), str):
        with suppress(ValueError):
            function = function | {"arguments": json.loads(function["arguments"])}
    return (call if "function" in call else {"type": "function"}) | {"function": function}


def _message(turn: Any) -> Message:
    if not isinstance(turn, dict):
        raise BadRecord("a message is not an object with a role and content")
    message = {key.strip().casefold(): value for key, value in turn.items()}
    if not message.keys() & {"content", "value", "tool_calls", "function_call"}:
        raise BadRecord(f"a message has no field 'content' or 'value', among {list(turn)[:8]}")
    message = {key: value for key, value in message.items() if value is not None}
    if not (role := str(message.pop("role", None) or message.pop("from", "")).strip().casefold()):
        raise BadRecord(f"a message has no field 'role' or 'from', among {list(turn)[:8]}")
    content = _content(message.pop("content" if "content" in message else "value", None))
    calls = message.pop("tool_calls", None) or message.pop("function_call", None)
    if role in CALLING_ROLES:
        role = "assistant"
        calls = content
        content = ""
    if calls := _structured(calls, "tool call", padded=False):
        message["tool_calls"] = [_call(call) for call in _listed(calls)]
    if reasoning := next(filter(None, map(message.get, REASONING)), None):
        message = dict.fromkeys(REASONING, reasoning) | message
    return {"role": ROLES.get(role, role), "content": content} | message


def _switch(message: Message, key: str, usual: bool) -> bool:
    said = str(message.get(key, usual)).casefold()
    if said not in ("0", "0.0", "false", "1", "1.0", "true"):
        raise BadRecord(f"a message's {key!r} is {said[:20]!r}; a reply is trained or not, so make it 0 or 1")
    return said in ("1", "1.0", "true")


def _is_trained(message: Message) -> bool:
    return (
        message["role"] == "assistant"
        and all(_switch(message, key, True) for key in TRAINED_UNLESS_OFF)
        and not any(_switch(message, key, False) for key in TRAINED_UNLESS_ON)
    )


def _says_something(message: Message) -> bool:
    return bool(message["content"].strip() or message.get("tool_calls") or any(map(message.get, REASONING)))


def _extras(record: Mapping[str, Any], padded: bool) -> dict[str, Any]:
    def field(name: str) -> Any:
        return _structured(find(record, name), f"field {name!r}", padded)

    extras = field("chat_template_kwargs") or {}
    if not isinstance(extras, dict):
        raise BadRecord("its field 'chat_template_kwargs' is not an object")
    if tools := field("tools"):
        extras["tools"] = _listed(tools)
    elif functions := field("functions"):
        extras["tools"] = [{"type": "function", "function": function} for function in _listed(functions)]
    if documents := field("documents"):
        extras["documents"] = _listed(documents)
    return extras


def _messages(turns: Any, padded: bool) -> list[Message]:
    if not isinstance(turns := _structured(turns, "chat", padded), list):
        raise BadRecord("its chat is not a list of messages")
    if len(turns) > records.MAX_MESSAGES:
        raise BadRecord(f"its chat has over {records.MAX_MESSAGES:,} messages")
    return [_message(turn) for turn in turns]


def read_chat(record: Mapping[str, Any], turns: Any, *, prompt: Any = (), padded: bool = False) -> Chat:
    """Read `turns` as a chat. The messages of `prompt` come first, and are not trained. Raises BadRecord.

    Parquet and Arrow are `padded`: they give an object every key that any other in its column has, as null.
    """
    before = _messages(prompt, padded)
    messages = before + _messages(turns, padded)
    untrained = len(before)
    if not any(message["role"] == "assistant" for message in messages[untrained:]):
        raise BadRecord("its chat has no reply from the assistant")
    system = find(record, "system") or find(record, "system_prompt")
    if system and messages[0]["role"] != "system":
        messages.insert(0, {"role": "system", "content": _content(system)})
        untrained += 1
    meant = [at for at in range(untrained, len(messages)) if _is_trained(messages[at])]
    replies = [at for at in meant if _says_something(messages[at])]
    return Chat(messages, replies, _extras(record, padded), len(meant) - len(replies))


def _completion(record: Mapping[str, Any], padded: bool) -> Example:
    prompt = find(record, "prompt")
    completion = find(record, "completion")
    if not isinstance(prompt, list) and not isinstance(completion, list):
        return Answer(field_text(record, "prompt"), field_text(record, "completion"))
    prompt = prompt if isinstance(prompt, list) else [{"role": "user", "content": prompt}]
    completion = completion if isinstance(completion, list) else [{"role": "assistant", "content": completion}]
    return read_chat(record, completion, prompt=prompt, padded=padded)


def _usual_shape(record: Mapping[str, Any], padded: bool) -> Example:
    """The example that a record's fields imply. Null or empty fields do not count: a table gives a record all."""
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


def _rating(record: Mapping[str, Any], name: str) -> str:
    return str(find(record, name)).strip().casefold()


@dataclass(frozen=True)
class RecordParser:
    """Turns a source into examples, as the flags say."""

    template: Template | None
    answer: str | None
    paragraphs: bool

    def examples(self, reader: Reader) -> Iterator[Example]:
        """The examples in a file, in order. Raises WaggleError if the file cannot be read on."""
        with reader.failures():
            if reader.source.format == TEXT:
                yield from self._documents(reader)
                return
            padded = reader.source.format in COLUMNAR
            for record in reader.records(self._names_its_fields):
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

    @cached_property
    def _fields(self) -> list[str]:
        """Those that the flags name."""
        return [*self.template.fields, *filter(None, [self.answer])] if self.template else []

    def _names_its_fields(self, header: Mapping[str, Any]) -> bool:
        if self.template:
            return all(has(header, name) for name in self._fields)
        alone = any(has(header, name) for name in ("messages", "text", *SHAREGPT))
        return alone or (has(header, "prompt") and has(header, "completion"))

    def _is_marked_bad(self, record: Mapping[str, Any]) -> bool:
        """A field that the flags name is data, and no mark. Under a template, so is a number."""
        named = {name.casefold() for name in self._fields}
        for name in RATINGS:
            if self.template is None and _rating(record, name) in ("0", "0.0"):
                raise BadRecord(
                    f"its {name!r} is 0, which may be a class or mark a bad answer; write true or false, or rename it"
                )
        return any(_rating(record, name) == "false" for name in RATINGS if name not in named)

    def _example(self, record: Any, padded: bool) -> Example:
        if not isinstance(record, Mapping):
            raise record if isinstance(record, BadRecord) else BadRecord(NOT_AN_OBJECT)
        if self.template is None:
            example = _usual_shape(record, padded)
        else:
            text = self.template.fill(record)
            example = Answer(text, field_text(record, self.answer)) if self.answer else Document(text)
        return Unwanted() if not isinstance(example, Document) and self._is_marked_bad(record) else example
