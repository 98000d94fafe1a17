"""What a record stands for, whatever its file and its shape. Each is plain JSON."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True)
class Document:
    """Running text. A long one comes in chunks."""

    text: str
    starts: bool = True
    ends: bool = True


@dataclass(frozen=True)
class Answer:
    """Of which only the answer is trained."""

    prompt: str
    answer: str


@dataclass(frozen=True)
class Chat:
    """In the form that chat templates take."""

    messages: list[Message]
    replies: list[int]  # the places of the messages that are trained
    extras: dict[str, Any]  # for the template, such as `tools`


@dataclass(frozen=True)
class Broken:
    """A record that cannot be used."""

    reason: str


Example = Document | Answer | Chat | Broken
KINDS: dict[str, type[Example]] = {kind.__name__: kind for kind in (Document, Answer, Chat, Broken)}
