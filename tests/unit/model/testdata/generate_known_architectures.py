"""Writes known_architectures.json: small configs, and what transformers computes from them.

The expected values come from running each config as a randomly initialized transformers model, and
do not depend on kvkeep. Run this script after changing CONFIGS.
"""

import copy
import json
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModel, DynamicCache

SAMPLE_POSITIONS = (1, 100, 300)
BASE_CONFIG = {
    "num_hidden_layers": 2,
    "hidden_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 512,
    "intermediate_size": 8,
    "vocab_size": 8,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
CONFIGS = {
    "llama_default": {"model_type": "llama"},
    "llama_linear": {"model_type": "llama", "rope_scaling": {"type": "linear", "factor": 3.0}},
    "llama_dynamic": {
        "model_type": "llama",
        "max_position_embeddings": 128,
        "rope_scaling": {"type": "dynamic", "factor": 3.0},
    },
    "llama_llama3": {
        "model_type": "llama",
        "rope_theta": 2000.0,
        "rope_scaling": {
            "rope_type": "llama3",
            "factor": 4.0,
            "low_freq_factor": 1.0,
            "high_freq_factor": 5.0,
            "original_max_position_embeddings": 128,
        },
    },
    "mistral_sliding": {"model_type": "mistral", "sliding_window": 24},
    "qwen3_yarn": {
        "model_type": "qwen3",
        "head_dim": 24,
        "rope_scaling": {"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 256},
    },
    "gemma3_linear": {
        "model_type": "gemma3_text",
        "num_hidden_layers": 6,
        "head_dim": 8,
        "query_pre_attn_scalar": 12,
        "sliding_window": 16,
        "sliding_window_pattern": 3,
        "rope_theta": 5000.0,
        "rope_local_base_freq": 100.0,
        "rope_scaling": {"rope_type": "linear", "factor": 4.0},
    },
    "gpt_oss_yarn": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 4,
        "head_dim": 16,
        "sliding_window": 8,
        "num_local_experts": 2,
        "num_experts_per_tok": 1,
        "rope_parameters": {
            "rope_type": "yarn",
            "rope_theta": 3000.0,
            "factor": 4.0,
            "truncate": False,
            "original_max_position_embeddings": 128,
        },
    },
    "deepseek_v3_yarn": {
        "model_type": "deepseek_v3",
        "num_key_value_heads": 4,
        "kv_lora_rank": 32,
        "q_lora_rank": 12,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "v_head_dim": 10,
        "rope_scaling": {
            "type": "yarn",
            "factor": 8.0,
            "mscale": 0.5,
            "mscale_all_dim": 0.5,
            "original_max_position_embeddings": 64,
        },
    },
    "phi3_longrope": {
        "model_type": "phi3",
        "partial_rotary_factor": 0.5,
        "original_max_position_embeddings": 128,
        "rope_scaling": {
            "type": "longrope",
            "short_factor": [1.0, 1.1, 1.2, 1.3],
            "long_factor": [1.5, 2.0, 3.0, 4.0],
        },
    },
    "gpt_neox_partial": {
        "model_type": "gpt_neox",
        "num_key_value_heads": 4,
        "rotary_pct": 0.75,
        "rotary_emb_base": 700,
    },
    "glm4_partial": {"model_type": "glm4", "head_dim": 24},
    "cohere2_sliding": {"model_type": "cohere2", "num_hidden_layers": 8, "sliding_window": 32},
    "llama4_chunked": {
        "model_type": "llama4_text",
        "num_hidden_layers": 8,
        "head_dim": 8,
        "attention_chunk_size": 16,
        "intermediate_size_mlp": 8,
        "num_local_experts": 1,
    },
}


def compute_cache(model, position):
    """Returns the cache of one fixed token at `position`.

    A single token attends only to itself, so its unrotated keys do not depend on `position`.
    """
    cache = DynamicCache(config=model.config)
    model(torch.tensor([[3]]), position_ids=torch.tensor([[position]]), cache=cache)
    return cache


def get_key(model, cache, layer_index):
    """Returns the first KV head's key, or the RoPE part of an MLA key, in checkpoint order."""
    layer = cache.layers[layer_index]
    if not hasattr(model.config, "kv_lora_rank"):
        return layer.keys[0, 0, 0].double()
    # The MLA code caches the RoPE part as the values, with its pairs de-interleaved.
    return layer.values[0, 0, 0].double().view(2, -1).T.flatten()


def detect_pairing(unrotated, rotated):
    """Returns the pairing under which a rotation preserved the length of every pair."""
    lengths = {
        "half": lambda key: key.view(2, -1).norm(dim=0),
        "interleaved": lambda key: key.view(-1, 2).norm(dim=1),
    }
    (pairing,) = (
        name
        for name, compute_lengths in lengths.items()
        if torch.allclose(compute_lengths(unrotated), compute_lengths(rotated), rtol=1e-4)
    )
    return pairing


def round_values(tensor):
    return [float(f"{value:.8g}") for value in tensor.tolist()]


def describe_table(model, layer_index, layer_type):
    """Returns the expected description of a layer's cos/sin table, and the layer's pairing."""
    rotary, parameters = model.rotary_emb, model.config.rope_parameters
    prefix = f"{layer_type}_" if layer_type in parameters else ""
    rope_type = parameters.get(layer_type, parameters)["rope_type"]

    def get_frequencies(length):
        compute_cache(model, 0)  # Resets the frequencies of dynamic scaling.
        compute_cache(model, length - 1)
        return {
            "attention_factor": float(getattr(rotary, f"{prefix}attention_scaling")),
            "inv_freq": round_values(getattr(rotary, f"{prefix}inv_freq")),
        }

    switch_length, longer_lengths = None, []
    if rope_type == "dynamic":
        switch_length = model.config.max_position_embeddings
        longer_lengths = [switch_length + 1, 2 * switch_length]
    elif rope_type == "longrope":
        switch_length = parameters["original_max_position_embeddings"]
        longer_lengths = [switch_length + 1]
    table = {"rope_type": rope_type, **get_frequencies(1), "switch_length": switch_length}
    table["beyond"] = [{"seq_len": length, **get_frequencies(length)} for length in longer_lengths]

    unrotated, *rotated = (
        get_key(model, compute_cache(model, position), layer_index)[: 2 * len(table["inv_freq"])]
        for position in (0, *SAMPLE_POSITIONS)
    )
    scale = unrotated.abs().max()
    table["samples"] = [
        {
            "position": position,
            "input": round_values(unrotated / scale / table["attention_factor"]),
            "output": round_values(key / scale),
        }
        for position, key in zip(SAMPLE_POSITIONS, rotated, strict=True)
    ]
    return table, detect_pairing(unrotated, rotated[-1])


def describe_model(config_json):
    """Returns the expected output of `kvkeep model inspect --json`, with sample rotations."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(**copy.deepcopy(config_json))
    model = AutoModel.from_config(config, attn_implementation="eager").eval()
    first_cache, second_cache = compute_cache(model, 0), compute_cache(model, 1)
    layers, tables, table_indices = [], [], {}
    for index, cache_layer in enumerate(first_cache.layers):
        window = getattr(cache_layer, "sliding_window", None)
        layer_type = "sliding_attention" if window else "full_attention"
        if getattr(config, "layer_types", None):
            layer_type = config.layer_types[index]
        table_index = None
        if not torch.equal(get_key(model, first_cache, index), get_key(model, second_cache, index)):
            table, pairing = describe_table(model, index, layer_type)
            table_index = table_indices.setdefault(tuple(table["inv_freq"]), len(tables))
            if table_index == len(tables):
                tables.append(table)
        kind = layer_type.removesuffix("_attention")
        layers.append({"kind": kind, "window": window, "table": table_index})

    _, kv_head_count, _, head_dim = first_cache.layers[0].keys.shape
    mla = None
    if hasattr(config, "kv_lora_rank"):
        head_dim += first_cache.layers[0].values.shape[-1]
        keys = "kv_lora_rank", "q_lora_rank", "qk_nope_head_dim", "qk_rope_head_dim", "v_head_dim"
        mla = {key: getattr(config, key) for key in keys}
    attention = next(module for module in model.modules() if hasattr(module, "scaling"))
    return {
        "num_layers": len(layers),
        "num_q_heads": config.num_attention_heads,
        "num_kv_heads": kv_head_count,
        "head_dim": head_dim,
        "mla": mla,
        "rotary_dim": 2 * len(tables[0]["inv_freq"]),
        "pairing": pairing,
        "max_position_embeddings": config.max_position_embeddings,
        "softmax_scale": attention.scaling,
        "mrope_axes": None,
        "layers": layers,
        "tables": tables,
    }


@torch.no_grad()
def main():
    entries = []
    for name, overrides in CONFIGS.items():
        config = BASE_CONFIG | overrides
        entries.append(
            f'"{name}": {{\n  "config": {json.dumps(config)},\n'
            f'  "expected": {json.dumps(describe_model(config))}}}'
        )
    output_path = Path(__file__).with_name("known_architectures.json")
    output_path.write_text("{\n" + ",\n".join(entries) + "\n}\n")


if __name__ == "__main__":
    main()
