"""Generating answers for held-out rows, and marking them."""

import re
import string
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from decimal import Decimal
from statistics import fmean
from typing import Any

import numpy as np
import torch
from transformers import GenerationConfig

from template.data.prepare.chat_templates import reply_ends
from template.data.shards import TRAINED, Row
from template.training.learner import Learner
from template.training.model import CausalLM

_LAST_NUMBER = re.compile(r"(-?\d[\d,]*(?:\.\d+)?)[\s.%]*$")
_PUNCTUATION = str.maketrans("", "", string.punctuation)


@dataclass(frozen=True)
class Sample:
    """A generated answer, beside the one that was expected."""

    prompt: str
    reference: str
    generated: str


def _words(text: str) -> list[str]:
    return text.lower().translate(_PUNCTUATION).split()


def final_answer(text: str) -> Decimal | list[str]:
    """The number that the text ends in, or else the words of its last line."""
    if number := _LAST_NUMBER.search(text[-200:]):
        return Decimal(number[1].replace(",", ""))
    return _words(text.strip().rpartition("\n")[2])


def f1(generated: str, reference: str) -> float:
    ours = Counter(_words(generated))
    theirs = Counter(_words(reference))
    return 2 * (ours & theirs).total() / (ours.total() + theirs.total()) if ours or theirs else 1.0


def marks(samples: Sequence[Sample]) -> dict[str, float]:
    return {
        "exact_match": fmean(s.generated.strip() == s.reference.strip() for s in samples),
        "accuracy": fmean(final_answer(s.generated) == final_answer(s.reference) for s in samples),
        "f1": fmean(f1(s.generated, s.reference) for s in samples),
    }


def _prompt_length(row: Row) -> int:
    """Up to the last answer. Running text has none, so its first half is the prompt."""
    untrained = np.flatnonzero(row.flags[: np.flatnonzero(row.flags == TRAINED)[-1]] == 0)
    return int(untrained[-1]) + 1 if len(untrained) else len(row) // 2


def end_tokens(model: CausalLM, tokenizer: Any) -> list[int]:
    """Each token at which generation stops: those that training puts after an answer, and those of the base."""
    named = [
        getattr(config, "eos_token_id", None) for config in (model.generation_config, model.config.get_text_config())
    ]
    base = [token for each in named if each is not None for token in np.atleast_1d(each).tolist()]
    return list(dict.fromkeys([*base, tokenizer.eos_token_id, *reply_ends(tokenizer)]))


@contextmanager
def generating_by(model: CausalLM, settings: GenerationConfig) -> Iterator[None]:
    """Whatever a call leaves unset, transformers takes from the model's own settings, such as a repetition penalty."""
    base = model.get_base_model() if hasattr(model, "peft_config") else model
    own = base.generation_config
    base.generation_config = settings
    try:
        yield
    finally:
        base.generation_config = own


def generate(learner: Learner, tokenizer: Any, rows: Iterable[Row], max_new_tokens: int) -> Iterator[Sample]:
    """Greedy, and one row at a time, so that padding has no say in the answer."""
    model = learner.model.eval()
    plain = GenerationConfig(eos_token_id=end_tokens(model, tokenizer), pad_token_id=tokenizer.eos_token_id)
    positions = getattr(model.config, "max_position_embeddings", 1 << 30)
    for row in rows:
        length = _prompt_length(row)
        prompt = torch.tensor(row.tokens[None, :length], dtype=torch.long, device=learner.device)
        with generating_by(model, plain):
            most = min(max_new_tokens, positions - length)
            output = model.generate(input_ids=prompt, attention_mask=torch.ones_like(prompt), max_new_tokens=most)
        answers = (row.tokens[length:].tolist(), output[0, length:].tolist())
        yield Sample(tokenizer.decode(prompt[0]), *(tokenizer.decode(a, skip_special_tokens=True) for a in answers))
