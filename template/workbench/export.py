"""`waggle export`: a checkpoint as a folder that transformers or peft loads."""

import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import HfApi, ModelCardData, RepoUrl
from huggingface_hub.errors import StrictDataclassError
from transformers import GenerationConfig
from transformers.utils import GENERATION_CONFIG_NAME

from template import __version__
from template.data.hub import hub_errors
from template.data.paths import full_disk_errors
from template.errors import WaggleError, suggest
from template.files import new_folder
from template.storage.blobs import Blobs
from template.storage.checkpoints import keep_sample, keep_tokenizer
from template.training.generation import end_tokens, generating_by
from template.training.model import CausalLM
from template.workbench.saved import ABOUT_FILE, INPUTS_FOLDER, Saved

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
CARD = """---
{metadata}
---

# {name}

{origin}, with Waggle {version}, for {round} rounds.

{facts}

## Recipe

```json
{spec}
```
"""


def _card(saved: Saved, adapter: bool) -> str:
    about = saved.about
    model = saved.about.spec.model
    base = model.hub or "a local model"
    origin = f"Fine-tuned from {base}{' with LoRA' * bool(model.lora)}"
    library = "peft" if adapter else "transformers"
    metadata = ModelCardData(
        library_name=library, pipeline_tag="text-generation", base_model=model.hub, tags=["waggle"]
    )
    facts = {"Held-out loss": about.loss and f"{about.loss:.4f} nats a token", "State hash": about.state_hash}
    return CARD.format(
        metadata=metadata.to_yaml(),
        name=about.spec.name,
        origin=f"A {model.architecture} model trained from scratch" if model.architecture else origin,
        version=__version__,
        round=about.round,
        facts="\n".join(f"- {name}: {value}" for name, value in facts.items() if value),
        spec=json.dumps(about.spec.changed(model={"path": None}).model_dump(mode="json", exclude_none=True), indent=2),
    )


def _convert(parameters: Iterable[torch.nn.Parameter], dtype: str) -> None:
    """Convert the parameters one at a time and onto the host, so that a device needs no more room than it had."""
    for parameter in parameters:
        converted = parameter.data.to("cpu", DTYPES[dtype])
        if converted.isinf().any():
            raise WaggleError(f"The model has weights that are too large for {dtype}. Choose bf16 or fp32.")
        parameter.data = converted


def _plain_layer(layer: Any) -> Any:
    """Without peft's wrappers."""
    layer = getattr(layer, "token_adapter", layer)
    return getattr(layer, "base_layer", layer)


def _merged(model: CausalLM, dtype: str) -> CausalLM:
    """The model with its adapter merged in. Each layer is merged in fp32, since 16 bits would round much of it away."""
    from peft.tuners.lora import LoraLayer
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    embedding, head = (_plain_layer(end) for end in ends)
    if any(isinstance(end, LoraLayer) for end in ends) and embedding.weight is head.weight:
        head.weight = torch.nn.Parameter(head.weight.detach().clone())  # or merging into one would change both
        model.config.tie_word_embeddings = False
    for layer in [each for each in model.modules() if isinstance(each, LoraLayer | TrainableTokensLayer)]:
        layer.float().merge()
        _convert(layer.parameters(), dtype)
    return model.unload()


def _name_the_ends(model: CausalLM, tokenizer: Any) -> None:
    """In both files, since servers differ in which they read."""
    ends = end_tokens(model, tokenizer)
    model.generation_config.eos_token_id = ends if len(ends) > 1 else ends[0]
    model.generation_config._from_model_config = False  # or transformers would take the other file's
    config = model.config.get_text_config()
    with suppress(StrictDataclassError):  # some families' configs take only one
        config.eos_token_id = model.generation_config.eos_token_id


@contextmanager
def _write_errors(out: Path) -> Iterator[None]:
    """The Rust libraries report a full disk in exceptions of their own."""
    with full_disk_errors(out, "as much as the model's weights do"):
        try:
            yield
        except Exception as error:
            if not (found := re.search(r"\(os error (\d+)\)", str(error))):
                raise
            raise OSError(int(found[1]), os.strerror(int(found[1])), str(out)) from error


def _give_ordinary_permissions(folder: Path) -> None:
    """Give the weights the model card's permissions: safetensors writes files that only their owner can read."""
    for path in folder.glob("*.safetensors"):
        shutil.copymode(folder / "README.md", path)


def export(saved: Saved, out: Path, *, adapter: bool, dtype: str = "fp32", with_inputs: bool = False) -> None:
    """Write a model to the new folder `out`. This may change the learner's model.

    `with_inputs` adds the sample of the data if that is public, for `waggle eval`.
    """
    model = saved.learner.model
    is_lora = saved.about.spec.model.lora is not None
    if adapter and not is_lora:
        raise WaggleError("This run trained all the weights, so it has no adapter. Leave out --adapter.")
    if dtype not in DTYPES:
        raise WaggleError(f"There is no dtype {dtype!r}. {suggest(dtype, DTYPES)}")
    with _write_errors(out), new_folder(out) as folder:
        tokenizer = saved.tokenizer()
        _name_the_ends(model, tokenizer)
        if adapter:
            _convert(saved.learner.parameters.values(), dtype)
            model.save_pretrained(folder, save_embedding_layers=False)
        else:
            model = _merged(model, dtype) if is_lora else model
            _convert(model.parameters(), dtype)
            # transformers refuses to save some settings that it loads, such as a temperature with no sampling.
            with generating_by(model, GenerationConfig()):
                model.save_pretrained(folder)
        model.generation_config.to_json_file(folder / GENERATION_CONFIG_NAME)
        tokenizer.save_pretrained(folder)
        (folder / "README.md").write_text(_card(saved, adapter), encoding="utf-8")
        portable = saved.about.spec.changed(model={"path": None}) if saved.about.spec.model.digest else saved.about.spec
        (folder / ABOUT_FILE).write_bytes(saved.about.model_copy(update={"spec": portable}).encode())
        _give_ordinary_permissions(folder)
        if with_inputs and saved.about.spec.data.public:
            keep_tokenizer(blobs := Blobs(folder / INPUTS_FOLDER), saved.dataset)
            keep_sample(blobs, saved.dataset, saved.about.spec)


def open_repository(repository: str, *, public: bool) -> RepoUrl:
    """Open a repository on the Hub. One that is new is private unless `public`."""
    with hub_errors(f"open {repository} on the Hub"):
        return HfApi().create_repo(repository, private=not public, exist_ok=True)


def push(folder: Path, repository: str, *, public: bool, message: str = "Upload with Waggle") -> str:
    """Upload an export, and return its URL. A repository that is new is private unless `public`."""
    with hub_errors(f"push to {repository}, though the export is whole in {folder}"):
        api = HfApi()
        url = api.create_repo(repository, private=not public, exist_ok=True)
        left_out = [f"{INPUTS_FOLDER}/*"]
        api.upload_folder(repo_id=url.repo_id, folder_path=folder, commit_message=message, ignore_patterns=left_out)
    return str(url)
