"""Small transformers models with random weights, and the pretrained SmolLM2."""

import functools
import os
from pathlib import Path

import pytest

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

VOCABULARY_SIZE = 200
_BASE_CONFIG = {
    "vocab_size": VOCABULARY_SIZE,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "max_position_embeddings": 512,
    "initializer_range": 0.1,
    "pad_token_id": 0,
    "bos_token_id": None,
    "eos_token_id": None,
}
_WINDOW_CONFIG = {"sliding_window": 24, "layer_types": ["sliding_attention", "full_attention"]}
_MLA_CONFIG = {
    "head_dim": 64,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "num_key_value_heads": 4,
}
LONG_ROPE_SWITCH = 64
# The head dimensions are those of the published models, because they select the GPU kernel.
FAMILIES = {
    "llama": {},
    "qwen3": {},
    "gemma3_text": _WINDOW_CONFIG,
    "phi3": {
        "head_dim": 96,
        "hidden_size": 4 * 96,
        "initializer_range": 0.04,
        "original_max_position_embeddings": LONG_ROPE_SWITCH,
        "rope_parameters": {
            "rope_type": "longrope",
            "rope_theta": 10000.0,
            "short_factor": [1.0] * 48,
            "long_factor": [1.0 + i for i in range(48)],
        },
    },
    "deepseek_v3": {**_MLA_CONFIG, "q_lora_rank": 32, "qk_nope_head_dim": 32, "v_head_dim": 24},
    "gemma2": {**_WINDOW_CONFIG, "attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 16},
    "gpt_oss": {**_WINDOW_CONFIG, "num_local_experts": 2, "num_experts_per_tok": 2},
}


def create_small_model(family="llama", device="cpu", seed=0, **settings):
    config = transformers.AutoConfig.for_model(family, **_BASE_CONFIG | FAMILIES[family] | settings)
    torch.manual_seed(seed)
    # Only eager attention applies Gemma 2's soft cap.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return model.to(device).eval()


def make_random_tokens(count, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return torch.randint(1, VOCABULARY_SIZE, (count,), generator=generator).tolist()


def pad_prompts(prompts, device="cpu", side="left"):
    """Returns the `input_ids` and `attention_mask` of `prompts`."""
    rows = [torch.tensor(prompt) for prompt in prompts]
    ids = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_side=side).to(device)
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


@functools.cache
def download_smollm():
    if os.environ.get("HF_HUB_OFFLINE"):
        pytest.skip("needs a model from Hugging Face")
    from huggingface_hub import snapshot_download

    name, patterns = "HuggingFaceTB/SmolLM2-135M-Instruct", ["*.json", "model.safetensors"]
    return Path(snapshot_download(name, allow_patterns=patterns))


@functools.cache
def load_smollm():
    """Returns SmolLM2 and its tokenizer. In float32, rounding cannot change a greedy token."""
    model_directory = download_smollm()
    model = transformers.AutoModelForCausalLM.from_pretrained(model_directory, dtype=torch.float32)
    return model, transformers.AutoTokenizer.from_pretrained(model_directory, padding_side="left")


def encode_chats(*questions):
    """Returns a padded batch of chats, which all start with the template's system prompt."""
    chats = [[{"role": "user", "content": question}] for question in questions]
    return load_smollm()[1].apply_chat_template(
        chats, add_generation_prompt=True, padding=True, return_tensors="pt"
    )
