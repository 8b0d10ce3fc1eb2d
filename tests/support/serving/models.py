"""Model configurations for vLLM replicas with seeded random weights."""

from typing import NamedTuple


class Model(NamedTuple):
    """A config.json, and additional engine arguments. `draft_config` is that of a draft model."""

    config: dict
    arguments: dict = {}  # noqa: RUF012
    draft_config: dict | None = None

    @property
    def token_bytes(self):
        """The KV cache size of one token, for a model whose layers all have full GQA attention."""
        element_bytes = 4 if self.config["dtype"] == "float32" else 2
        head_count = self.config["num_hidden_layers"] * self.config["num_key_value_heads"]
        return 2 * head_count * self.config["head_dim"] * element_bytes


_LLAMA = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "dtype": "bfloat16",
    "initializer_range": 0.02,
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "max_position_embeddings": 131072,
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}


def _make_small_config(architecture, model_type, **fields):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "dtype": "bfloat16",
        "initializer_range": 0.03,
        "vocab_size": 8192,
        "hidden_size": 1024,
        "intermediate_size": 2048,
        "num_hidden_layers": 4,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 16384,
        "tie_word_embeddings": False,
    } | fields


def _make_speculation_arguments(method, **fields):
    return {"speculative_config": {"method": method, "num_speculative_tokens": 2} | fields}


_SMALL_DENSE = _make_small_config("MistralForCausalLM", "mistral", sliding_window=None)
_SMALL_GATED_DELTANET = _make_small_config(
    "Qwen3_5ForCausalLM",
    "qwen3_5_text",
    layer_types=["linear_attention", "full_attention"] * 2,
    linear_num_key_heads=4,
    linear_num_value_heads=8,
    mtp_num_hidden_layers=1,
)
_TRITON_GATED_DELTANET = {"gdn_prefill_backend": "triton"}

MODELS = {
    "llama-8b": Model(_LLAMA),
    "dense": Model(_SMALL_DENSE),
    "fp8": Model(_SMALL_DENSE, {"kv_cache_dtype": "fp8", "attention_backend": "TRITON_ATTN"}),
    "sliding": Model(
        _make_small_config(
            "Gemma3ForCausalLM",
            "gemma3_text",
            layer_types=["sliding_attention", "full_attention"] * 2,
            sliding_window=512,
        )
    ),
    "mla": Model(
        _make_small_config(
            "DeepseekV3ForCausalLM",
            "deepseek_v3",
            num_attention_heads=16,
            num_key_value_heads=16,
            head_dim=64,
            q_lora_rank=512,
            kv_lora_rank=512,
            qk_nope_head_dim=64,
            qk_rope_head_dim=64,
            v_head_dim=128,
            first_k_dense_replace=4,
        ),
        {"attention_backend": "TRITON_MLA"},
    ),
    "mamba": Model(
        _make_small_config(
            "GraniteMoeHybridForCausalLM",
            "granitemoehybrid",
            layer_types=["mamba", "attention"] * 2,
            shared_intermediate_size=2048,
            num_local_experts=0,
            num_experts_per_tok=0,
            position_embedding_type="nope",
            attention_multiplier=128**-0.5,
            mamba_n_heads=32,
            mamba_d_head=64,
            mamba_d_state=128,
        )
    ),
    "gated-deltanet": Model(_SMALL_GATED_DELTANET, _TRITON_GATED_DELTANET),
    "mtp": Model(
        _SMALL_GATED_DELTANET, _TRITON_GATED_DELTANET | _make_speculation_arguments("mtp")
    ),
    # The draft has the target's weights, so its tokens are accepted only if its cache is intact.
    "draft-model": Model(_SMALL_DENSE, _make_speculation_arguments("draft_model"), _SMALL_DENSE),
    "eagle": Model(
        _SMALL_DENSE,
        _make_speculation_arguments("eagle"),
        _make_small_config("LlamaForCausalLM", "llama", num_hidden_layers=1),
    ),
    "ngram": Model(_SMALL_DENSE, _make_speculation_arguments("ngram", prompt_lookup_max=3)),
    # This model is fast on a CPU. Its large weights make each token depend on all earlier tokens.
    "tiny": Model(
        _make_small_config(
            "LlamaForCausalLM",
            "llama",
            dtype="float32",
            initializer_range=0.2,
            vocab_size=512,
            hidden_size=128,
            intermediate_size=128,
            num_hidden_layers=2,
            num_attention_heads=2,
            num_key_value_heads=1,
            head_dim=64,
        )
    ),
}


def prepare_model(launcher, name):
    """Saves the configurations of MODELS[name], and returns the engine arguments that load it."""
    model = MODELS[name]
    arguments = model.arguments | {"model": launcher.save_config(name, model.config)}
    if model.draft_config:
        draft_directory = launcher.save_config(f"{name}-draft", model.draft_config)
        arguments["speculative_config"] = arguments["speculative_config"] | {
            "model": draft_directory
        }
    return arguments
