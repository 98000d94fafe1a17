"""Building the spec's model."""

import torch
import transformers
from torch import nn

from template.errors import WaggleError, suggest
from template.protocol import DataIndex
from template.spec import Model, Spec

# Fields that every config has, and that could make transformers load code or another checkpoint.
_RESERVED = {"architectures", "auto_map", "dtype", "model_type", "return_dict", "transformers_version"}


def _configure(model: Model, data: DataIndex) -> "transformers.PreTrainedConfig":
    known = transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    if model.architecture not in known:
        raise WaggleError(
            f"model.architecture: transformers has no causal LM called {model.architecture!r}. "
            + suggest(model.architecture, known)
        )
    usual = transformers.AutoConfig.for_model(model.architecture)
    allowed = {key for key in (*usual.to_dict(), *usual.attribute_map) if not key.startswith("_")} - _RESERVED
    for key in model.config.keys() - allowed:
        raise WaggleError(f"model.config: {model.architecture} has no field {key!r}. {suggest(key, allowed)}")
    from_data = {"vocab_size": data.vocab_size, "bos_token_id": None, "eos_token_id": None, "pad_token_id": None}
    return transformers.AutoConfig.for_model(model.architecture, **(from_data | model.config))


def build_model(spec: Spec, data: DataIndex) -> nn.Module:
    """The model in fp32 on the CPU, its weights drawn from the spec's seed. Raises WaggleError."""
    torch.manual_seed(spec.seed)
    try:
        model = transformers.AutoModelForCausalLM.from_config(_configure(spec.model, data), dtype=torch.float32)
        with torch.no_grad():  # some sizes are only found not to fit when tokens pass through
            model.eval()(input_ids=torch.zeros(1, 2, dtype=torch.long), use_cache=False)
    except WaggleError:
        raise
    except Exception as error:  # each architecture refuses bad sizes with an exception of its own
        cause = " ".join(str(error).split())
        raise WaggleError(f"model.config does not make a working model: {cause}. Correct the spec.") from error
    _check_fits(model.config, data)
    built: nn.Module = model
    return built


def _check_fits(config: "transformers.PreTrainedConfig", data: DataIndex) -> None:
    if config.vocab_size < data.vocab_size:
        raise WaggleError(
            f"The data's tokenizer ({data.tokenizer}) has {data.vocab_size} tokens and the model has "
            f"{config.vocab_size}. Prepare the data with the model's tokenizer."
        )
    positions = getattr(config, "max_position_embeddings", data.max_length)
    if positions < data.max_length:
        raise WaggleError(
            f"The data has rows of {data.max_length} tokens and the model has {positions} positions. "
            f"Prepare the data with --max-length {positions}."
        )


def embedding_ids(model: nn.Module) -> set[int]:
    """The `id` of each parameter in an embedding table or the output head."""
    tables = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    head = model.get_output_embeddings()  # type: ignore[operator]
    return {id(parameter) for module in (*tables, head) for parameter in module.parameters()}
