"""Any family of causal LM, built tiny, from its folder through `prepare` and LoRA to `export`."""

import shutil
from pathlib import Path

import numpy as np
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM

from template.data.prepare.pipeline import Recipe, prepare
from template.data.shards import TRAINED
from template.settings import Compute
from template.spec import load_spec
from template.workbench.export import export
from template.workbench.saved import Saved
from template.workbench.train import train_locally
from tests.data.kit import jsonl
from tests.pretrained import RECORDS, lora_spec

FAMILIES = sorted(transformers.models.auto.modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
MOST_WEIGHTS = 20_000_000
SIZES = {  # A model keeps its depth, and so every kind of layer that it has.
    700: "vocab_size vocab_size_per_layer_input",
    128: "max_position_embeddings",
    32: "hidden_size d_model n_embd embed_dim emb_dim word_embed_proj_dim attention_hidden_size lru_width",
    48: "intermediate_size ffn_dim decoder_ffn_dim d_ff ffn_hidden_size moe_intermediate_size intermediate_size_mlp "
    "shared_expert_intermediate_size shared_intermediate_size moe_shared_expert_intermediate_size dff",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts mamba_n_heads mamba_num_heads",
    2: "num_attention_heads num_key_value_heads decoder_attention_heads num_experts_per_tok linear_num_key_heads "
    "linear_num_value_heads moe_k",
    16: "head_dim kv_lora_rank q_lora_rank v_head_dim mamba_d_head mamba_head_dim mamba_d_state linear_key_head_dim "
    "linear_value_head_dim mamba_chunk_size chunk_size hidden_size_per_layer_input global_head_dim ssm_state_size",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    1: "n_group topk_group mamba_n_groups n_groups first_k_dense_replace eos_token_id",
    699: "pad_token_id",
    0: "bos_token_id num_kv_shared_layers",
}
TINY = {name: size for size, names in SIZES.items() for name in names.split()}
OTHERS = {"is_decoder": True, "full_attn_idxs": [1]}
HYBRID = {"num_hidden_layers": 4, "layers_block_type": ["linear_attention", "hybrid"] * 2, "attention_hidden_size": 64}
SLIDING = {"swa_num_attention_heads": 2, "swa_num_key_value_heads": 2, "swa_head_dim": 16, "unpadded_vocab_size": 700}
INDEXER = {f"indexer_{name}": 2 for name in ("n_heads", "compress_ratio")}
ROBERTAS = ["camembert", "data2vec-text", "roberta", "roberta-prelayernorm", "xlm-roberta", "xlm-roberta-xl"]
PARTICULAR = {  # by the config's model_type
    **{family: {"pad_token_id": 1} for family in [*ROBERTAS, "xglm"]},  # from which their positions count
    "cpmant": {"dim_head": 16, "dim_ff": 48},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}},
    "deepseek_v4": {"head_dim": 16, "o_lora_rank": 8, "o_groups": 2, "index_n_heads": 2, "index_head_dim": 16},
    "dots1": {"n_shared_experts": 1},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"intermediate_size": 48},
    "inkling_text": SLIDING,
    "inkling2_text": SLIDING,
    "inkling2_loop_text": SLIDING,
    "kimi_linear": {"linear_head_dim": 16, "linear_num_heads": 2},
    "kolibri1_1": {"index_num_heads": 1},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 16},
    "longcat_flash": {"head_dim": 8, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": 48},
    "mamba2": {"num_heads": 4, "state_size": 16},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "prophetnet": {"pad_token_id": 1, "num_decoder_layers": 2},
    "qwen4_exp_text": INDEXER | {"indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 64},
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xmod": {"pad_token_id": 1, "default_language": "en_XX"},
    "zamba": HYBRID,
    "zamba2": HYBRID,
    "zaya": {"num_experts_per_tok": 1},
}


def _shrunk(usual):
    """The fields to change in a config, and in those within it."""
    fields = usual.to_dict()
    names = {usual.attribute_map.get(name, name): size for name, size in TINY.items()}
    changes = {name: size for name, size in names.items() if name in fields and type(fields[name]) in (int, type(None))}
    if "qk_rope_head_dim" in changes:
        changes.pop("head_dim", None)
    changes |= {name: value for name, value in OTHERS.items() if name in fields}
    inner = {name: own for name in usual.sub_configs if (own := getattr(usual, name, None)) is not None}
    changes |= {name: type(own)(**_shrunk(own)) for name, own in inner.items()}
    return changes | PARTICULAR.get(usual.model_type, {})


def save_tiny(family, pretrained, folder):
    """Raises unless transformers itself can build, save, load and run it at this size."""
    config = AutoConfig.for_model(family, **_shrunk(AutoConfig.for_model(family)))
    with torch.device("meta"):
        assert AutoModelForCausalLM.from_config(config).num_parameters() < MOST_WEIGHTS, "it does not shrink"
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.float32).save_pretrained(folder)
    for path in pretrained.glob("tokenizer*"):
        shutil.copy(path, folder)
    assert AutoModelForCausalLM.from_pretrained(folder)(torch.arange(9)[None], use_cache=False).logits.isfinite().all()


def tuned(folder):
    """On packed documents. Raises WaggleError for a model that is refused."""
    Path("in.jsonl").write_text(jsonl({"text": record["answer"]} for record in RECORDS[:400]))
    prepare(["in.jsonl"], "data", Recipe(str(folder), max_length=24))
    Path("run.toml").write_text(lora_spec(f'path = "{folder}"'))
    spec = load_spec("run.toml").changed(inner={"steps": 2, "batch": 2, "max_batch": 2})
    compute = Compute.parse(["--neuron.threads", "1"])
    train_locally(Path("run"), spec, Path("data"), 1, compute, lambda: False, own_process=False)
    return Saved.open(Path("run"), compute)


@torch.no_grad()
def assert_exports_what_was_trained(saved):
    """The export, in plain transformers and on each document alone, has the losses of Waggle's packed rows."""
    rows = saved.dataset.held_out(saved.dataset.index.validation, 3)
    ours = saved.learner.losses(rows).each
    documents = [document for row in rows for document in row.documents()]
    assert len(documents) > len(rows)
    export(saved, Path("model"), adapter=False)
    model = AutoModelForCausalLM.from_pretrained("model").eval()
    theirs = []
    for document in documents:
        tokens = torch.from_numpy(document.tokens).long()
        logits = model(input_ids=tokens[None], use_cache=False).logits[0, :-1]
        theirs += torch.nn.functional.cross_entropy(logits, tokens[1:], reduction="none")[document.flags[1:] == TRAINED]
    np.testing.assert_allclose(ours, theirs, atol=2e-4)
