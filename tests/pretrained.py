"""A tiny stand-in for a pretrained model, with the awkward traits of real ones.

Its embeddings are tied, its tokenizer adds a BOS, its pad token is its EOS, and its chat template has no markers for
the assistant's turns.
"""

import random

import tokenizers
import torch
from transformers import AutoModelForCausalLM, LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from template.data.shards import TRAINED

_random = random.Random(0)
_WORDS = ["".join(_random.choices("abcdefghijklmnop", k=4)) for _ in range(150)]
RECORDS = [
    {"question": " ".join(_random.choices(_WORDS, k=_random.randint(1, 4))), "answer": f" {answer} yes"}
    for answer in (" ".join(_random.choices(_WORDS, k=_random.randint(4, 9))) for _ in range(3000))
]
CHAT = (
    "{{ bos_token }}{% for m in messages %}[{{ m.role }}] {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)


def make_pretrained(folder):
    inner = tokenizers.Tokenizer(tokenizers.models.BPE())
    inner.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    inner.decoder = tokenizers.decoders.ByteLevel()
    alphabet = tokenizers.pre_tokenizers.ByteLevel.alphabet()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=700, special_tokens=["<s>", "</s>"], initial_alphabet=alphabet, show_progress=False
    )
    inner.train_from_iterator([record["answer"] for record in RECORDS], trainer)
    inner.post_processor = tokenizers.processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=inner, bos_token="<s>", eos_token="</s>", pad_token="</s>")
    tokenizer.chat_template = CHAT
    tokenizer.save_pretrained(folder)
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=len(tokenizer), tie_word_embeddings=True, initializer_range=0.15, **sizes)
    LlamaForCausalLM(config).save_pretrained(folder)
    return folder


def lora_spec(source, targets='["all-linear"]', dropout=0.0):
    return f"""
name = "adapter"
rounds = 3
save_every = 1
[model]
{source}
lora = {{ rank = 8, targets = {targets}, dropout = {dropout} }}
[inner]
optimizer = "adamw"
lr = 5e-3
steps = 8
batch = 6
max_batch = 12
[outer]
momentum = 0.5
[codec]
part_size = 4096
"""


@torch.no_grad()
def plain_loss(folder, rows):
    """The loss on the rows' trained tokens, by transformers alone."""
    model, total = AutoModelForCausalLM.from_pretrained(folder), 0.0
    for row in rows:
        tokens = torch.tensor(row.tokens)[None].long()
        labels = tokens.where(torch.tensor(row.flags == TRAINED), -100)
        total += model(tokens, labels=labels).loss.item() * row.targets
    return total / sum(row.targets for row in rows)
