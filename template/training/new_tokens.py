"""Tokens that the data's tokenizer has, and a pretrained model has not learned."""

from collections.abc import Iterator, Sequence
from itertools import compress
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from template.data.dataset import Dataset
from template.data.tokenizers import has_tokenizer, load_folder, stored_tokenizer
from template.spec import Lora

SAMPLED_ROWS = 4096  # of a table, or of the data
TWIN_COSINE = 0.99  # of two rows. In SmolLM2, those of unseen tokens have 0.9998.
FADED = 1e-3  # of the median row's norm


@torch.no_grad()
def _start_at_the_mean(table: torch.Tensor, new: range) -> None:
    """Rows are added one at a time in fp64, so that every node gets the same bytes."""
    sample = table[: new.start : max(1, new.start // SAMPLED_ROWS)].cpu().double()
    mean = sum(sample, torch.zeros_like(sample[0])) / len(sample)
    table[new.start : new.stop] = mean.to(table.dtype).to(table.device)


def added_tokens(folder: Path, rows: int, vocab_size: int) -> range:
    """Those of the data's that are new to the model in `folder`, whose embedding has `rows`."""
    if not has_tokenizer(folder):  # then nothing tells added tokens from another vocabulary
        return range(0)
    return range(min(rows, len(load_folder(folder))), vocab_size)


def make_room(model: Any, new: range) -> None:
    if new.stop > model.config.get_text_config().vocab_size:
        with torch.random.fork_rng([]):
            model.resize_token_embeddings(new.stop, mean_resizing=False)
    for table in {*model.get_input_embeddings().parameters(), *model.get_output_embeddings().parameters()}:
        _start_at_the_mean(table, new)


def _blank(table: torch.Tensor, tokens: Sequence[int]) -> list[int]:
    """Pretraining moves all tokens that it never sees alike, or lets their rows decay to nothing."""
    rows = table[list(tokens)].float()
    parts = [(part.float() @ rows.T, part.float().norm(dim=1)) for part in table.split(SAMPLED_ROWS)]
    products, norms = (torch.cat(each) for each in zip(*parts, strict=True))
    own = rows.norm(dim=1)
    has_twin = (products > TWIN_COSINE * norms.outer(own)).sum(0) > 1
    return list(compress(tokens, has_twin | (own < FADED * norms.median())))


def _tables(folder: Path, rows: int) -> Iterator[torch.Tensor]:
    """The embedding and the head, read from a model's files."""
    for path in folder.glob("model*.safetensors"):
        with safetensors.safe_open(path, "pt") as file:
            shapes = {name: file.get_slice(name).get_shape() for name in file.keys()}  # noqa: SIM118 - it is no dict
            yield from (file.get_tensor(name) for name, shape in shapes.items() if shape[:-1] == [rows])


def untrained_tokens(folder: Path, rows: int, dataset: Dataset) -> tuple[int, ...]:
    """The marks in the data, such as a chat's, that a base model has `rows` for but cannot tell apart.

    With those rows frozen, no adapter could teach it to end a reply.
    """
    marks = stored_tokenizer(dataset.index, dataset.read).added_tokens_decoder
    sample = dataset.rows(dataset.draw(min(SAMPLED_ROWS, dataset.train_rows), "marks"))
    found = np.unique(np.concatenate([row.tokens for row in sample])).tolist()
    used = [token for token in found if token in marks and token < rows]
    return tuple(sorted({token for table in _tables(folder, rows) for token in _blank(table, used)}))


def rows_to_train(model: Any, tokens: Sequence[int], lora: Lora) -> dict[str, list[int]]:
    """For peft: the tokens whose rows an adapter trains, by layer. A layer among the targets learns them anyway."""
    if not tokens:
        return {}
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    names = [next(name for name, layer in model.named_modules() if layer is end) for end in ends]
    frozen = [name for name in names if not any(f".{name}".endswith(f".{target}") for target in lora.targets)]
    if ends[0].weight is ends[1].weight and names[0] in frozen:  # peft gives a tied head the embedding's rows
        frozen = names[:1] if frozen == names else []
    return {name: list(tokens) for name in frozen}
