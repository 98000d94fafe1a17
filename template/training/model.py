"""Finding and building the spec's model: from scratch or pretrained, whole or with a LoRA adapter."""

import logging
import re
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import nn

from template.data import hub
from template.data.dataset import Dataset
from template.data.tokenizers import has_tokenizer, load_folder, stored_tokenizer
from template.errors import WaggleError, suggest
from template.protocol import DataIndex
from template.spec import Lora, Model, Spec
from template.training.frozen import compute_in_fp32, matrices_in, stored_dtype
from template.training.new_tokens import added_tokens, make_room, rows_to_train, untrained_tokens
from template.training.sizing import check_size

CausalLM = Any  # a transformers model, or peft's wrapper of one
Load = Callable[[Path, Any], CausalLM]  # makes one from a pretrained model's folder and its config

# Config fields that could make transformers load code or another checkpoint. So could any that starts with "_".
_RESERVED = {"architectures", "auto_map", "custom_pipelines", "dtype", "torch_dtype", "model_type", "return_dict"}
_RESERVED |= {"attn_implementation", "experts_implementation", "transformers_version", "transformers_weights"}
_ODD_LAYERS = re.compile("Router|Grouped")  # linear by their class, but an adapter's output would not fit theirs
_building = threading.Lock()  # transformers replaces torch's initialisers while it builds, for every thread
log = logging.getLogger(__name__)


def _plain(key: str) -> bool:
    return key not in _RESERVED and not key.startswith("_")


def configure(architecture: str, base: dict[str, Any], changes: dict[str, Any]) -> "transformers.PreTrainedConfig":
    known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if architecture not in known:
        raise WaggleError(
            f"model: transformers has no causal LM called {architecture!r}. {suggest(architecture, known)}"
        )
    usual = transformers.AutoConfig.for_model(architecture)
    allowed = set(filter(_plain, (*usual.to_dict(), *usual.attribute_map)))
    for key in changes.keys() - allowed:
        raise WaggleError(f"model.config: {architecture} has no field {key!r}. {suggest(key, allowed)}")
    return transformers.AutoConfig.for_model(architecture, **(_plain_fields(base) | _plain_fields(changes)))


def _plain_fields(config: dict[str, Any]) -> dict[str, Any]:
    return {k: _plain_fields(v) if isinstance(v, dict) else v for k, v in config.items() if _plain(k)}


def _config_folder(model: Model) -> Path:
    """Of a pretrained model. Only its config.json is downloaded."""
    return hub.download(model.hub, model.revision, ["config.json"]) if model.hub else Path(str(model.path))


def stored_config(model: Model) -> dict[str, Any]:
    """A pretrained model's config.json. Raises WaggleError."""
    folder = _config_folder(model)
    with model_errors():
        return _read_config(folder)


def _read_config(folder: Path) -> dict[str, Any]:
    """By transformers' own reader, since it writes an infinite value in a way of its own."""
    return transformers.PreTrainedConfig._dict_from_json_file(folder / "config.json")  # type: ignore[no-any-return]


def config_of(model: Model, vocab_size: int = 0) -> "transformers.PreTrainedConfig":
    """With the spec's changes. `vocab_size` is the data's, for a model from scratch. Raises WaggleError."""
    with model_errors():
        if model.architecture:
            base = {"vocab_size": vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
            return configure(model.architecture, base, model.config)
        return _config_in(_config_folder(model), model)


def model_folder(model: Model) -> Path:
    """Where a pretrained model's files are, once they have been downloaded or checked against their digest."""
    if model.hub is not None:
        with matrices_in(torch.bfloat16 if model.lora else torch.float32):
            check_size(config_of(model))  # before its weights are downloaded
        return hub.download(model.hub, model.revision, hub.WEIGHT_FILES + hub.TOKENIZER_FILES)
    if model.path is None:
        raise WaggleError("The run starts from a model that is not on the Hub. Pass its folder as --neuron.model.")
    folder = Path(model.path)
    if not (folder / "config.json").is_file():
        raise WaggleError(
            f"{folder} is not a model's folder: it has no config.json. Correct model.path or --neuron.model."
        )
    if model.digest is not None and model.digest != hub.folder_digest(folder):
        raise WaggleError(f"{folder} does not hold the model that the run started from. Name the one that does.")
    return folder


def load_whole(folder: Path, config: "transformers.PreTrainedConfig", device: torch.device | None = None) -> CausalLM:
    """Each tensor goes from its file to `device`, so the host never holds them all."""
    loaded, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder,
        config=config,
        dtype=torch.float32,
        device_map=None if device is None or device.type == "cpu" else {"": device},
        use_safetensors=True,
        use_kernels=False,  # or on a GPU it would download code from the Hub, and fail where there is no network
        trust_remote_code=False,
        output_loading_info=True,
    )
    if missing := report["missing_keys"]:  # they would be drawn at random, and not alike on every node
        raise WaggleError(f"{config.name_or_path} has no weights for {min(missing)}. Use a causal language model.")
    return loaded


def _config_in(folder: Path, model: Model) -> "transformers.PreTrainedConfig":
    with model_errors():
        stored = _read_config(folder)
        return configure(stored["model_type"], stored, model.config)


def _embedding_rows(folder: Path, model: Model) -> int:
    return int(_config_in(folder, model).get_text_config().vocab_size)


def tokens_to_learn(folder: Path, model: Model, data: DataIndex) -> tuple[range, list[int]]:
    """Those that are new to the pretrained model in `folder`; and those, with any that the spec names."""
    added = added_tokens(folder, _embedding_rows(folder, model), data.vocab_size)
    return added, sorted({*added, *((model.lora and model.lora.tokens) or ())})


def _pretrained(model: Model, data: DataIndex, load: Load) -> tuple[CausalLM, list[int]]:
    """With room for the data's tokens. Also returns those that it has yet to learn."""
    folder = model_folder(model)
    name = model.hub or model.path
    if "quantization_config" in _read_config(folder) or not any(folder.glob("model*.safetensors")):
        raise WaggleError(f"{name} has no plain safetensors weights. Use a model that has, and is not quantized.")
    config = _config_in(folder, model)
    with matrices_in(stored_dtype(folder) if model.lora else torch.float32):
        check_size(config)
        config.name_or_path = name
        loaded = load(folder, config)
    loaded.name_or_path = loaded.config.name_or_path = name
    added, tokens = tokens_to_learn(folder, model, data)
    if added:
        make_room(loaded, added)
    if tokens:
        loaded.get_input_embeddings().float()
        loaded.get_output_embeddings().float()
    return loaded, tokens


def _from_scratch(model: Model, data: DataIndex) -> CausalLM:
    config = config_of(model, data.vocab_size)
    check_size(config)
    return transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32, trust_remote_code=False)


def adapt(model: CausalLM, lora: Lora, revision: str | None, tokens: Sequence[int] = ()) -> CausalLM:
    """The embedding's and the head's rows for `tokens` are trained too."""
    import peft

    conv = transformers.pytorch_utils.Conv1D
    layers = {name: m for name, m in model.named_modules() if isinstance(m, nn.Linear | nn.Embedding | conv)}
    for target in set(lora.targets) - {"all-linear"}:  # peft is content if just one of them matches
        if not any(f".{name}".endswith(f".{target}") for name in layers):
            names = {name.rpartition(".")[2] for name in layers}
            raise WaggleError(f"model.lora.targets: the model has no layer {target!r}. {suggest(target, names)}")
    odd = [name for name, layer in layers.items() if _ODD_LAYERS.search(type(layer).__name__)]
    config = peft.LoraConfig(
        task_type="CAUSAL_LM",
        r=lora.rank,
        lora_alpha=lora.alpha,
        lora_dropout=lora.dropout,
        target_modules="all-linear" if "all-linear" in lora.targets else list(lora.targets),
        exclude_modules=odd or None,
        fan_in_fan_out=any(isinstance(layer, conv) for layer in layers.values()),
        trainable_token_indices=rows_to_train(model, tokens, lora) or None,
    )
    adapted = peft.get_peft_model(model, config, revision=revision)
    _check_mergeable(adapted)
    return adapted


def _check_mergeable(model: CausalLM) -> None:
    """Layers that share a weight get an adapter each, and an export can part only the embedding and the head."""
    seen = set()
    for name, layer in model.named_modules():
        if hasattr(layer, "lora_A") and isinstance(layer.base_layer, nn.Linear):
            if layer.base_layer.weight in seen:
                short = name.rpartition(".")[2]
                raise WaggleError(f"The model's {short} layers share their weights. Name others in model.lora.targets.")
            seen.add(layer.base_layer.weight)


def _note_what_is_not_adapted(model: CausalLM) -> None:
    """`all-linear` finds layers, and the experts of a mixture may be slices of one tensor."""
    stacked = [
        name
        for name, each in model.named_parameters()
        if each.ndim == 3 and "expert" in name and "base_layer" not in name and not each.requires_grad
    ]
    if kinds := sorted({".".join(name.split(".")[-2:]) for name in stacked}):
        log.warning("all-linear does not reach fused experts, so these stay frozen: %s", ", ".join(kinds))


@contextmanager
def model_errors() -> Iterator[None]:
    try:
        yield
    except WaggleError:
        raise
    except Exception as error:  # each architecture refuses bad sizes with an exception of its own
        cause = " ".join(str(error).split())[:300]
        raise WaggleError(f"The spec does not make a working model: {cause}. Correct its [model].") from error


def build_model(spec: Spec, data: DataIndex, load: Load = load_whole) -> CausalLM:
    """The model, with what it trains in fp32. New weights are drawn on the CPU, from the spec's seed.

    Raises WaggleError.
    """
    transformers.logging.disable_progress_bar()
    with _building, model_errors():
        torch.manual_seed(spec.seed)
        lora = spec.model.lora
        is_new = spec.model.architecture is not None
        model, tokens = (_from_scratch(spec.model, data), []) if is_new else _pretrained(spec.model, data, load)
        compute_in_fp32(model)
        _check_fits(model.config.get_text_config(), data)
        if lora is not None:
            model = adapt(model, lora, spec.model.revision, tokens)
        if lora is not None and "all-linear" in lora.targets:
            _note_what_is_not_adapted(model)
        _check_trainable(model.eval())
        return model


def _check_fits(config: "transformers.PreTrainedConfig", data: DataIndex) -> None:
    if config.vocab_size < data.vocab_size:
        raise WaggleError(
            f"The data's tokenizer ({data.tokenizer}) has {data.vocab_size} tokens and the model has "
            f"{config.vocab_size}. Prepare the data with the model's tokenizer."
        )
    positions = getattr(config, "max_position_embeddings", data.max_length)
    if 0 < positions < data.max_length:
        raise WaggleError(
            f"The data has rows of {data.max_length} tokens and the model has {positions} positions. "
            f"Prepare the data with --max-length {positions}."
        )


@torch.enable_grad()
def _check_trainable(model: CausalLM) -> None:
    """Refuse a model whose loss or gradient would be wrong. Running it once also finds sizes that do not fit."""
    if any(hasattr(layer, "layers_are_rescaled") for layer in model.modules()):
        raise WaggleError("RWKV rescales its weights in place whenever it is measured. Use another model.")
    tokens = torch.tensor([[0, 0, 1, 1], [0, 0, 1, 0]], device=model.device)
    shapes = []
    with model.get_output_embeddings().register_forward_pre_hook(lambda _, given: shapes.append(given[0].shape[:-1])):
        logits = model(input_ids=tokens, use_cache=False).logits
    plain, later_changed = logits.detach()[:, 2]
    if not logits.requires_grad:
        raise WaggleError(f"No gradient reaches an adapter in this {model.config.model_type} model. Use another.")
    if shapes != [tokens.shape]:
        raise WaggleError(f"This {model.config.model_type} model's head does not take one vector a token. Use another.")
    if not torch.allclose(plain, later_changed, atol=1e-5 * float(plain.abs().max())):
        raise WaggleError(
            f"This {model.config.model_type} model sees the tokens that it should predict. Use a causal model."
        )


def embedding_ids(model: CausalLM) -> set[int]:
    """The `id` of each parameter in an embedding table or the output head, or in an adapter on one."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    ends = [model.get_input_embeddings(), model.get_output_embeddings()]
    return {id(parameter) for module in tables + ends for parameter in module.parameters()}


def blocks(model: CausalLM) -> list[nn.Module]:
    """The repeated layers, which are the units of compiling and of sharding."""
    names = set(model._no_split_modules or ())  # FSDP gives a block a new class, under its own
    return [module for module in model.modules() if names & {kind.__name__ for kind in type(module).__mro__}]


def located(spec: Spec, model: Path | None) -> Spec:
    """A pinned spec with its local model where this operator says that it is."""
    return spec.changed(model={"path": str(model.expanduser().resolve())}) if model and spec.model.digest else spec


def check_tokenizer(folder: Path, model: Model, dataset: Dataset) -> None:
    """Raises WaggleError unless the data's tokenizer is that of the model in `folder`, or that with added tokens."""
    if not has_tokenizer(folder):
        return
    own = load_folder(folder).get_vocab()
    if not own.items() <= stored_tokenizer(dataset.index, dataset.read).get_vocab().items():
        name = model.hub or model.path
        raise WaggleError(f"The data was tokenized with {dataset.index.tokenizer}. Prepare it with --tokenizer {name}.")


def pin(spec: Spec, dataset: Dataset, earlier: Spec | None = None) -> Spec:
    """The spec with its data named by digest, and its model by commit or digest. A local model keeps its path.

    `earlier` is the spec so far, of a run that goes on. That keeps its `lora.tokens`, as they are among its weights.
    """
    spec = spec.changed(data={"digest": dataset.index.digest, "path": None, "corpus": None})
    model = spec.model
    if model.architecture:
        return spec
    folder = model_folder(model)
    check_tokenizer(folder, model, dataset)
    if model.lora:
        tokens = model.lora.tokens
        if tokens is None and earlier is not None:
            tokens = earlier.model.lora.tokens if earlier.model.lora else None
        elif tokens is None:
            tokens = untrained_tokens(folder, _embedding_rows(folder, model), dataset)
        spec = spec.changed(model={"lora": model.lora.model_dump() | {"tokens": tokens or None}})
    name = {"revision": folder.name} if model.hub else {"digest": model.digest or hub.folder_digest(folder)}
    return spec.changed(model=name)
