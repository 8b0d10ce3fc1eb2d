"""A tiny model with random weights for each causal-LM type of the installed transformers."""

import dataclasses
from typing import Any

from support.engines.language_models import torch, transformers

VOCABULARY_SIZE = 256
WINDOW_TOKENS = 24
_MAX_PARAMETERS = 30_000_000
# Maps each size to the names of the config fields that are set to it.
_FIELD_NAMES_BY_SIZE = {
    VOCABULARY_SIZE: "vocab_size vocab_size_per_layer_input encoder_vocab_size",
    512: "max_position_embeddings n_positions max_target_positions max_seq_len n_ctx",
    64: "hidden_size n_embd d_model embed_dim emb_dim embedding_size word_embed_proj_dim "
    "embedding_dim lru_width output_hidden_size",
    32: "intermediate_size ffn_dim n_inner d_inner dff decoder_ffn_dim encoder_ffn_dim "
    "ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size dim_ff "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size kv_lora_rank "
    "q_lora_rank dense_intermediate_size prefix_dense_intermediate_size",
    WINDOW_TOKENS: "sliding_window attention_chunk_size window_size attention_window_size",
    16: "head_dim v_head_dim qk_nope_head_dim qk_rope_head_dim kv_channels global_head_dim "
    "swa_head_dim hidden_size_per_layer_input index_head_dim",
    8: "rotary_dim mamba_n_heads",
    4: "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers "
    "num_attention_heads n_head n_heads attention_heads decoder_attention_heads "
    "encoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts "
    "zero_expert_num swa_num_attention_heads",
    2: "num_key_value_heads swa_num_key_value_heads num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    0: "pad_token_id num_kv_shared_layers",
}
_FIELD_VALUES: dict[str, Any] = {
    **{name: value for value, names in _FIELD_NAMES_BY_SIZE.items() for name in names.split()},
    # With large weights, each logit depends measurably on all earlier tokens.
    **dict.fromkeys(("initializer_range", "init_std"), 0.12),
    "bos_token_id": 1,
    "eos_token_id": 2,
    "is_decoder": True,
}
# Per-type overrides for the configs that are inconsistent with only `_FIELD_VALUES` applied.
_HYBRID_LAYERS = {"layer_types": ["linear_attention", "full_attention"] * 2}
_ROPE = {"rope_type": "default", "rope_theta": 10000.0}
_TYPE_FIELDS: dict[str, dict[str, Any]] = {
    "bailing_hybrid": {"layer_group_size": 2},
    "bamba": {"attn_layer_indices": [1]},
    "blt": {"encoder_hash_byte_group_vocab": 64, "num_hidden_layers": 4},
    "cohere_compass_text": {"rope_parameters": {"full_attention": _ROPE}},
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 10000.0, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 32, "hidden_size": 64},
    },
    "dory": {"n_input_layers": 1, "n_output_layers": 1},
    "dots1": {"n_shared_experts": 1},
    "dots3_note_text": {"per_layer_config": {}, "sliding_window": WINDOW_TOKENS, "head_dim": 32},
    "dots3_note_vision_encoder": {"per_layer_config": {}},
    "gemma3n_text": {
        "num_kv_shared_layers": 2,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granitemoehybrid": _HYBRID_LAYERS,
    "inkling2_loop_text": {"unpadded_vocab_size": VOCABULARY_SIZE},
    "inkling2_text": {"unpadded_vocab_size": VOCABULARY_SIZE},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kimi_linear": {**_HYBRID_LAYERS, "linear_head_dim": 16, "linear_num_heads": 4},
    "kolibri1_1": {"num_hidden_layers": 5, "index_num_heads": 2, "index_topk": 16},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"num_heads": 8},
    "modernbert-decoder": {"local_attention": 512},
    "qwen4_exp_text": {
        **{"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16},
        **{"indexer_budget": 16, "indexer_compress_ratio": 4},
    },
    "reformer": {"axial_pos_embds": False, "attn_layers": ["local"] * 2},
    "xlstm": {"hidden_size": 512, "embedding_dim": 512},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 1},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2},
    "zaya": {"num_experts_per_tok": 1},
}


def list_model_types() -> list[str]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    return sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)


def _make_tiny_fields(default_config: Any) -> dict[str, Any]:
    names = {field.name for field in dataclasses.fields(default_config)}
    fields = {name: _FIELD_VALUES[name] for name in names & _FIELD_VALUES.keys()}
    for name in ("sliding_window", "attention_chunk_size", "q_lora_rank", "rotary_dim"):
        if name in fields and getattr(default_config, name, None) is None:
            del fields[name]
    if "kv_lora_rank" in fields and "num_key_value_heads" in fields:
        fields["num_key_value_heads"] = 4
    for name in default_config.sub_configs:
        if isinstance(
            sub_config := getattr(default_config, name, None), transformers.PreTrainedConfig
        ):
            fields[name] = type(sub_config)(**_make_tiny_fields(sub_config))
    return fields | _TYPE_FIELDS.get(default_config.model_type, {})


def create_tiny_model(model_type: str) -> Any:
    """Returns a tiny model of `model_type`. Raises if its config cannot be made small."""
    config_class = transformers.CONFIG_MAPPING[model_type]
    config = config_class(**_make_tiny_fields(config_class()))
    with torch.device("meta"):
        parameter_count = transformers.AutoModelForCausalLM.from_config(config).num_parameters()
    if parameter_count > _MAX_PARAMETERS:
        raise ValueError(f"{model_type} still has {parameter_count} parameters")
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    model.generation_config.update(eos_token_id=None, forced_eos_token_id=None, pad_token_id=0)
    return model.eval()
