"""Model shapes and configs that are small enough for the float64 oracle."""

from support import reference
from support.oracle.pool import Oracle

GQA = {"layers": 2, "q_heads": 4, "kv_heads": 2, "head_dim": 16, "rotary_dim": 16}
MLA = {"layers": 2, "q_heads": 4, "kv_heads": 1, "head_dim": 48, "rotary_dim": 16, "mla_rank": 32}
_BASE_CONFIG = {
    "hidden_size": 64,
    "head_dim": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "num_hidden_layers": 4,
    "max_position_embeddings": 512,
    "rope_theta": 10000,
}
_DEFAULT_FREQUENCIES = reference.compute_inv_freq(16)
# Models with windowed layers: name -> (config, per-layer windows, per-layer RoPE frequencies).
WINDOWED = {
    "gemma3": (
        {
            **_BASE_CONFIG,
            "model_type": "gemma3_text",
            "num_hidden_layers": 3,
            "sliding_window": 24,
            "sliding_window_pattern": 3,
            "rope_local_base_freq": 100,
            "rope_scaling": {"rope_type": "linear", "factor": 8},
        },
        [24, 24, 0],
        [reference.compute_inv_freq(16, 100)] * 2 + [_DEFAULT_FREQUENCIES / 8],
    ),
    "gpt-oss": (
        {
            **_BASE_CONFIG,
            "model_type": "gpt_oss",
            "sliding_window": 16,
            "rope_scaling": {"rope_type": "default"},
        },
        [16, 0, 16, 0],
        [_DEFAULT_FREQUENCIES] * 4,
    ),
    "llama4": (
        {**_BASE_CONFIG, "model_type": "llama4_text", "attention_chunk_size": 40},
        [40, 40, 40, 0],
        [_DEFAULT_FREQUENCIES] * 3 + [None],
    ),
}


def create_oracle(make_pool, arrays, model=GQA, launch="worker", attach_options=None, **options):
    """Creates a pool and returns its Oracle. `model` is a shape, or a key of WINDOWED."""
    options = {"max_tokens": 512, **options}
    if isinstance(model, str):
        config, _, frequencies = WINDOWED[model]
        first_layer = options.get("first_layer", 0)
        pool, frequencies = make_pool(config, **options), frequencies[first_layer:]
    else:
        pool, frequencies = make_pool(shape=model, **options), None
    return Oracle(pool, arrays, launch, frequencies, **attach_options or {})
