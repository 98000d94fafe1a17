"""Every reply is trained, after the prompt that the model would see, under any template."""

import json
import tempfile
from itertools import groupby
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers.utils.chat_template_utils import render_jinja_template

from template.data.prepare.chat_templates import render_chat
from template.data.prepare.examples import read_chat
from template.data.shards import TRAINED
from template.data.tokenizers import load_folder, stored_tokenizer
from template.errors import WaggleError
from tests.data.kit import jsonl, parquet, prepared


def template(turn="{{ m.content }}", asking="", before="", after=""):
    turns = "{% for m in messages %}<{{ m.role }}>" + turn + "<end>{% endfor %}"
    return before + turns + "{% if add_generation_prompt %}<assistant>" + asking + "{% endif %}" + after


PLAIN = template()
LAST_THINKS = template("{{ '<think></think>' if loop.last and m.role == 'assistant' }}{{ m.content }}")
OPENS_A_THOUGHT = template("{{ m.content.split('</think>')[-1] }}", asking="<think>")
MOVES_THE_SYSTEM = template("{{ 'Be brief. ' if loop.last and m.role == 'user' }}{{ m.content }}")
ENDS_THE_CHAT = template(after="{{ '<bye>' if not add_generation_prompt }}")
TAKES_PARTS = template("{% for part in m.content %}{{ part['text'] }}{% endfor %}")
TOOLS = template(
    "{{ m.name }}{{ m.thinking }}{{ m.content }}{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}",
    before="{{ tools | tojson if tools }}{{ mood }}{{ documents[0].text if documents }}",
)


def chat(*contents, **fields):
    roles = ("user", "assistant")
    return {"messages": [{"role": roles[at % 2], "content": text} for at, text in enumerate(contents)], **fields}


TWO_TURNS = chat("A colour?", "Red.", "Another.", "Green.")
CALL = {"name": "tide", "arguments": {"port": "Oban"}}
OFFERED = [{"type": "function", "function": {"name": "tide"}}]
CALLING = {
    "tools": OFFERED,
    "messages": [
        {"role": "user", "content": "When?"},
        {"role": "assistant", "content": None, "tool_calls": [{"type": "function", "function": CALL}]},
        {"role": "tool", "content": "14:05"},
        {"role": "assistant", "content": "At two."},
    ],
}


@pytest.fixture
def rows(pretrained):
    """The distinct rows that some records give, with what is trained in brackets, and the counts."""

    def rows(records, chat_template, form=jsonl, marks=("<end>",), **flags):
        tokenizer = load_folder(pretrained)
        tokenizer.add_tokens(list(marks), special_tokens=True)
        tokenizer.chat_template = chat_template
        tokenizer.save_pretrained(folder := Path(tempfile.mkdtemp(dir=".")))
        files = {f"in.{form.__name__}": form(records * 2), "validation.jsonl": jsonl([{"text": "Held out."}])}
        data, counts = prepared(files, tokenizer=str(folder), **flags)
        counts.records -= 1
        counts.warnings.pop()
        decode = stored_tokenizer(data.index, data.read).decode

        def marked(row):
            stretches = groupby(zip(row.flags == TRAINED, row.tokens.tolist(), strict=True), lambda pair: pair[0])
            return "".join(("[%s]" if on else "%s") % decode([t for _, t in some]) for on, some in stretches)

        return {marked(row) for row in data.held_out(data.index.train)}, counts

    return rows


FIRST = "<user>A colour?<end><assistant>"
SECOND = FIRST + "Red.<end><user>Another.<end><assistant>"
IN_ONE_ROW = {FIRST + "[Red.<end>]<user>Another.<end><assistant>[Green.<end>]"}


@pytest.mark.parametrize(
    ("chat_template", "expected"),
    [
        (PLAIN, IN_ONE_ROW),
        (OPENS_A_THOUGHT, IN_ONE_ROW),
        (TAKES_PARTS, IN_ONE_ROW),
        (LAST_THINKS, {FIRST + "[<think></think>Red.<end>]", SECOND + "[<think></think>Green.<end>]"}),
        (ENDS_THE_CHAT, {FIRST + "[Red.<end><bye>]", SECOND + "[Green.<end><bye>]"}),
        (
            MOVES_THE_SYSTEM,
            {
                FIRST.replace("A c", "Be brief. A c") + "[Red.<end>]",
                SECOND.replace("An", "Be brief. An") + "[Green.<end>]",
            },
        ),
    ],
    ids=["plain", "opens", "parts", "rewrites", "ends", "moves"],
)
def test_both_replies_are_trained(rows, chat_template, expected):
    found, counts = rows([TWO_TURNS], chat_template)
    assert found == expected and counts.records == 2 and not counts.warnings


def test_a_reply_that_thinks_goes_on_from_the_thought_that_its_prompt_opens(rows):
    found, _ = rows([chat("A colour?", "<think>Hm.</think>Red.")], OPENS_A_THOUGHT)
    assert found == {FIRST + "<think>[Hm.</think>Red.<end>]"}


@given(
    st.lists(st.text("ab<>/ \n", max_size=6), min_size=2, max_size=7),
    st.sampled_from([PLAIN, LAST_THINKS, OPENS_A_THOUGHT, MOVES_THE_SYSTEM, ENDS_THE_CHAT, TAKES_PARTS]),
)
def test_each_reply_is_trained_once_and_no_text_of_the_users(noise, chat_template):
    def render(messages, then_prompt, _):
        return render_jinja_template([messages], chat_template=chat_template, add_generation_prompt=then_prompt)[0][0]

    record = chat(*(f"{text}{'UR'[at % 2]}{at}{text}" for at, text in enumerate(noise)))
    found = render_chat(read_chat(record, record["messages"]), render)
    replies = [text for row in found.rows for text, is_trained in row if is_trained]
    assert len(replies) == len(noise) // 2 and not any("U" in reply or reply.count("R") > 1 for reply in replies)
    assert all(message["content"] in reply for message, reply in zip(record["messages"][1::2], replies, strict=True))


def test_every_shape_of_a_chat_with_a_call_gives_the_same_row(rows):
    as_text = json.loads(json.dumps(CALLING))
    as_text["messages"][1]["tool_calls"][0]["function"]["arguments"] = json.dumps(CALL["arguments"])
    turns = {"human": "When?", "function_call": json.dumps(CALL), "observation": "14:05", "gpt": "At two."}
    sharegpt = {"tools": json.dumps(OFFERED), "conversations": [{"from": k, "value": v} for k, v in turns.items()]}
    legacy = {"functions": [{"name": "tide"}], "messages": json.loads(json.dumps(CALLING["messages"]))}
    legacy["messages"][1] = {"role": "assistant", "function_call": CALL}
    found, counts = rows([CALLING, as_text, sharegpt, legacy], TOOLS)
    calling = f"{json.dumps(OFFERED)}<user>When?<end><assistant>[{json.dumps(CALL)}<end>]"
    assert found == {calling + "<tool>14:05<end><assistant>[At two.<end>]"} and not counts.warnings


def test_the_nulls_that_parquet_pads_with_do_not_reach_the_template(rows):
    other = json.loads(json.dumps(CALLING).replace('"port"', '"beach"'))
    assert rows([CALLING, other], TOOLS, parquet)[0] == rows([CALLING, other], TOOLS)[0]


def test_every_field_reaches_the_template_but_none_can_replace_it(rows):
    options = {"mood": "Calm. ", "chat_template": "taken over"}
    record = chat("Hi.", "Yes.", system="Be kind.", documents=[{"text": "A fact."}], chat_template_kwargs=options)
    record["messages"][0]["name"] = "first:"
    record["messages"][1]["reasoning_content"] = "Hm. "
    expected = "Calm. A fact.<system>Be kind.<end><user>first:Hi.<end><assistant>[Hm. Yes.<end>]"
    assert rows([record], TOOLS)[0] == {expected}


def test_a_reply_with_no_weight_or_in_a_prompt_is_not_trained(rows):
    weighted = json.loads(json.dumps(TWO_TURNS))
    weighted["messages"][1]["weight"] = 0
    completion = {"prompt": TWO_TURNS["messages"][:3], "completion": TWO_TURNS["messages"][3:]}
    assert rows([weighted, completion], PLAIN)[0] == {SECOND + "[Green.<end>]"}


def test_an_empty_reply_is_not_trained(rows):
    found, counts = rows([chat("A colour?", " ", "Another.", "Green."), chat("Nothing?", "")], PLAIN)
    assert found == {SECOND.replace("Red.", " ") + "[Green.<end>]"}
    assert (counts.dropped, counts.left_out) == (2, {"empty answers": 4})


def test_replies_that_end_in_plain_text_are_each_given_a_token_to_stop_at(rows):
    assert rows([TWO_TURNS], PLAIN, marks=())[0] == {FIRST + "[Red.<end></s>]", SECOND + "[Green.<end></s>]"}


def test_a_greeting_is_trained(rows):
    record = {"messages": TWO_TURNS["messages"][1:]}
    assert rows([record], PLAIN)[0] == {"<assistant>[Red.<end>]<user>Another.<end><assistant>[Green.<end>]"}


def test_what_a_template_or_a_row_has_no_place_for_is_counted_and_said(rows):
    found, counts = rows([CALLING], PLAIN)
    assert found == {"<user>When?<end><assistant><end><tool>14:05<end><assistant>[At two.<end>]"}
    assert [(what.partition(" that")[0], n) for what, n in counts.left_out.items()] == [
        ("lists of tools", 2),
        ("tool calls", 2),
    ]
    counts = rows([TWO_TURNS], LAST_THINKS, max_length=48)[1]
    assert counts.left_out == {"replies that do not fit in a row": 2} and "Raise --max-length" in counts.warnings[-1]


def test_the_day_does_not_change_the_data(rows):
    assert rows([chat("a", "b")], template(before="{{ strftime_now('%Y') }}"))[0] == {
        "2025<user>a<end><assistant>[b<end>]"
    }


@pytest.mark.parametrize(
    ("record", "cause"),
    [
        (chat("Only this."), "no reply"),
        (chat([{"type": "image_url"}], "A cat."), "part of type 'image_url'"),
        ({"messages": [{"role": "assistant", "content": "a", "weight": 0.5}]}, "make it 0 or 1"),
        ({"messages": [{"role": "assistant", "says": "a"}]}, "no field 'content'"),
        (chat(*"ab" * 1001), "over 2,000 messages"),
        (chat("a", "b", system="c"), "refuses its messages: No system"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_chat_that_cannot_be_trained_is_located(rows, record, cause):
    with pytest.raises(WaggleError, match=f"line 1: .*{cause}"):
        rows([record], template("{{ raise_exception('No system') if m.role == 'system' }}"))
