"""Finding each reply of a chat in what its template writes. Few templates mark them."""

import json
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

import jinja2

from template.data.prepare.examples import Chat, Message
from template.data.prepare.records import BadRecord, Segment, find
from template.errors import first_line

MARK = "WaggleMarkQ7xZ"  # put into a message to see where the template writes it
PROBE = "WaggleProbeK3vY"  # a whole reply, to see what the template writes after one
UNWRITTEN = "{} that the chat template does not write"
TEMPLATE_FAULTS = (jinja2.TemplateError, TypeError, ValueError, LookupError, AttributeError, RecursionError)
_HALF_A_TAG = re.compile(r"[<\[][^<>\[\]]*\Z")

Render = Callable[[Sequence[Message], bool, dict[str, Any]], str]  # messages, whether a prompt follows, and extras


@dataclass(frozen=True)
class RenderedChat:
    """A chat's rows, and what of the chat the template left out of them."""

    rows: list[list[Segment]]
    left_out: list[str]


class _Turns:
    """One chat under one template."""

    def __init__(self, chat: Chat, render: Render) -> None:
        self._messages = chat.messages
        self._text = lambda messages, then_prompt=False: render(messages, then_prompt, chat.extras)

    def at(self, position: int) -> tuple[str, str] | None:
        """The prompt that the model would see before the reply at `position`, and the text of that reply."""
        answered = self._text(self._messages[: position + 1])
        if not position:
            return self._greeting(answered)
        prompt = self._text(self._messages[:position], True)
        if answered.startswith(prompt):
            return prompt, answered[len(prompt) :]
        return self._spliced(position, prompt, answered)

    def _greeting(self, answered: str) -> tuple[str, str] | None:
        first = self._messages[0]
        before, found, _ = self._text([first | {"content": MARK + first["content"]}]).partition(MARK)
        return (before, answered[len(before) :]) if found and answered.startswith(before) else None

    def _spliced(self, position: int, prompt: str, answered: str) -> tuple[str, str] | None:
        """Split prompt and reply where the template rewrites the history after a reply, or its prompt opens a thought.

        So the two are compared only from the end of the last message before the reply.
        """
        reply = self._messages[position]
        marked = [each | {"content": each["content"] and each["content"] + MARK} for each in self._messages[:position]]
        _, in_prompt, asking = self._text(marked, True).rpartition(MARK)
        _, in_answered, answering = self._text([*marked, reply]).rpartition(MARK)
        if not (in_prompt and in_answered and prompt.endswith(asking) and answered.endswith(answering)):
            return None
        shared = _HALF_A_TAG.sub("", commonprefix([asking, answering]))  # noqa: RUF071 - they are not paths
        opened = asking[len(shared) :]
        content = reply["content"].lstrip()
        if opened.strip() and content.startswith(opened.strip()) and not reply.get("tool_calls"):
            closing = self._text([*self._messages[:position], reply | {"content": MARK}]).rpartition(MARK)[2]
            return prompt, content.removeprefix(opened.strip()).lstrip() + closing
        return prompt.removesuffix(opened), answering[len(shared) :]


def _shows(text: str, value: Any) -> bool:
    """Whether `value` is in `text`. A template may trim it, or write it as JSON."""
    wanted = str(value or "").strip()
    return wanted in text or any(json.dumps(wanted, ensure_ascii=kind)[1:-1] in text for kind in (False, True))


def _lacks_calls(message: Message, reply: str) -> bool:
    return not all(_shows(reply, call["function"].get("name")) for call in message.get("tool_calls", ()))


def _lost_from_reply(message: Message, prompt: str, reply: str) -> Iterator[str]:
    if _lacks_calls(message, reply):
        yield UNWRITTEN.format("tool calls")
    if not _shows(reply, message.get("reasoning_content")):
        yield UNWRITTEN.format("stretches of reasoning")
    if not all(_shows(prompt + reply, line) for line in message["content"].splitlines()[:2]):
        yield UNWRITTEN.format("starts of replies")


def _lost_from_prompt(chat: Chat, position: int, prompt: str) -> Iterator[str]:
    for message in chat.messages[:position]:
        if message["role"] != "assistant" and not _shows(prompt, message["content"]):
            role = message["role"] if message["role"] in ("system", "user", "tool") else "other"
            yield UNWRITTEN.format(f"{role} messages")
    tools = chat.extras.get("tools", ())
    if not all(_shows(prompt, find(tool, "function.name") or find(tool, "name")) for tool in tools):
        yield UNWRITTEN.format("lists of tools")
    if not all(_shows(prompt, find(document, "text")) for document in chat.extras.get("documents", ())):
        yield UNWRITTEN.format("lists of documents")


def _render_in_rows(chat: Chat, render: Render, apart: bool) -> RenderedChat:
    turns = _Turns(chat, render)
    rows: list[list[Segment]] = []
    left_out: list[str] = []
    text = ""  # of the last row
    for position in chat.replies:
        message = chat.messages[position]
        if (turn := turns.at(position)) is None or not turn[1]:
            left_out.append(UNWRITTEN.format("replies"))
            continue
        prompt, reply = turn
        left_out += _lost_from_reply(message, prompt, reply)
        if position == chat.replies[-1]:
            left_out += _lost_from_prompt(chat, position, prompt)
        if _lacks_calls(message, reply) and not message["content"].strip():
            continue  # it would teach the model to say nothing
        if apart or not (rows and prompt.startswith(text)):
            rows.append([])
            text = ""
        rows[-1] += [(prompt[len(text) :], False), (reply, True)]
        text = prompt + reply
    return RenderedChat(rows, left_out)


def _with_arguments_as_text(message: Message) -> Message:
    """The message with its calls' arguments as JSON text, for templates that join them to other text."""

    def as_text(call: dict[str, Any]) -> dict[str, Any]:
        arguments = json.dumps(call["function"].get("arguments", {}), ensure_ascii=False)
        return call | {"function": call["function"] | {"arguments": arguments}}

    return message | {"tool_calls": list(map(as_text, message["tool_calls"]))} if "tool_calls" in message else message


def _with_content_in_parts(message: Message) -> Message:
    """The message with its content as a list of parts, which the templates of some vision models need."""
    return message | {"content": [{"type": "text", "text": message["content"]}]}


def _in_form(render: Render, form: Callable[[Message], Message]) -> Render:
    return lambda messages, then_prompt, extras: render(list(map(form, messages)), then_prompt, extras)


def render_chat(chat: Chat, render: Render, *, apart: bool = False) -> RenderedChat:
    """Write a chat as rows of prompts and replies. Raises BadRecord.

    Unless they must be `apart`, replies share a row for as long as the template leaves the history as it was.
    """
    outcomes: list[RenderedChat | Exception] = []
    for form in (dict, _with_arguments_as_text, _with_content_in_parts):
        try:
            outcomes.append(found := _render_in_rows(chat, _in_form(render, form), apart))
        except TEMPLATE_FAULTS as error:
            outcomes.append(error)
        else:
            if UNWRITTEN.format("user messages") not in found.left_out:
                return found
    if isinstance(first := outcomes[0], Exception):
        raise BadRecord(f"the chat template refuses its messages: {first_line(first)}") from first
    return first


def _marks_after(reply: Message, tokenizer: Any) -> list[int]:
    """The tokenizer's own marks that its template writes after the PROBE in `reply`: the special ones, if any."""

    def render(messages: Sequence[Message], then_prompt: bool, extras: dict[str, Any]) -> str:
        return str(tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=then_prompt))

    try:
        rows = render_chat(Chat([{"role": "user", "content": "Hello."}, reply], [1], {}), render).rows
    except BadRecord:
        return []
    _, found, after = rows[-1][-1][0].rpartition(PROBE) if rows else ("", "", "")
    added = tokenizer.added_tokens_decoder
    tokens = tokenizer.encode(after, add_special_tokens=False) if found else []
    marks = [token for token in tokens if token in added and added[token].content.strip()]
    return [token for token in marks if added[token].special] or marks * ("tool_calls" not in reply)


def reply_ends(tokenizer: Any) -> list[int]:
    """The token with which a tokenizer's chat template ends a reply, and any other with which it ends a tool call.

    Empty if a reply ends in plain text.
    """
    if not getattr(tokenizer, "chat_template", None):
        return []
    call = {"id": "123456789", "type": "function", "function": {"name": PROBE, "arguments": {}}}
    plain = _marks_after({"role": "assistant", "content": PROBE}, tokenizer)
    calling = _marks_after({"role": "assistant", "content": "", "tool_calls": [call]}, tokenizer)
    return list(dict.fromkeys(plain[:1] + calling[-1:])) if plain else []
