"""Reading the chats of OpenAI's, ShareGPT's and the Hub's datasets into one form."""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from template.data.prepare import limits
from template.data.prepare.examples import Chat, Message
from template.data.prepare.limits import BadRecord, check_text, record_limit
from template.data.prepare.records import as_json, field_text, find

ROLES = {
    **dict.fromkeys(("human", "prompter"), "user"),
    **dict.fromkeys(("gpt", "chatgpt", "bing", "bard", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("function", "observation", "function_response", "tool_response"), "tool"),
}
CALLING_ROLES = ("function_call", "tool_call")  # whose content is a call
REASONING = ("reasoning_content", "reasoning", "thinking")  # each template reads one of these names
TRAINED_UNLESS_OFF = ("weight", "train", "training", "loss")
TRAINED_UNLESS_ON = ("mask", "masked")


def _without_nulls(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _structured(value: Any, what: str, padded: bool) -> Any:
    """As plain JSON values. Tables keep lists and objects as JSON text."""
    if isinstance(value, str):
        try:
            return json.loads(check_text(value)) if value.strip() else None
        except ValueError as error:
            raise BadRecord(f"its {what} is text, and not JSON") from error
    if len(text := check_text(as_json(value))) > limits.MAX_RECORD:
        raise BadRecord(f"its {what} is over {record_limit()}")
    return _without_nulls(json.loads(text)) if padded else json.loads(text)


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _content(content: Any) -> str:
    """It is a string, or a list of parts."""
    if not isinstance(content, list):
        return field_text({"content": content}, "content")
    for part in content:
        if not isinstance(part, str) and find(part, "text") is None:
            raise BadRecord(f"a message has a part of type {str(find(part, 'type'))[:40]!r}, and only text is trained")
    return "".join(part if isinstance(part, str) else field_text(part, "text") for part in content)


def _call(call: Any) -> dict[str, Any]:
    """Templates take the arguments as an object, and OpenAI's files have them as JSON text."""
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
    if len(turns) > limits.MAX_MESSAGES:
        raise BadRecord(f"its chat has over {limits.MAX_MESSAGES:,} messages")
    return [_message(turn) for turn in turns]


def read_chat(record: Mapping[str, Any], turns: Any, *, prompt: Any = (), padded: bool = False) -> Chat:
    """The messages of `prompt` come before `turns`, and are not trained. Raises BadRecord.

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
    replies = [at for at in range(untrained, len(messages)) if _is_trained(messages[at])]
    return Chat(messages, replies, _extras(record, padded))
