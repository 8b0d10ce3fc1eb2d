"""Runs the example engine's workers on seeded random weights."""

import json

import torch

import kvkeep
from kvkeep.attention import PagedAttention
from llama_engine import worker as example
from llama_engine.llama import Llama

# These standard deviations make incorrect keys change the next token, while rounding seldom does.
STANDARD_DEVIATIONS = {"embed_tokens": 4, "q_proj": 0.025, "k_proj": 0.025, "o_proj": 0.03}


def make_random_weights(model_directory, device):
    config = json.loads((model_directory / "config.json").read_text())
    width, intermediate_size = config["hidden_size"], config["intermediate_size"]
    kv_width = width * config["num_key_value_heads"] // config["num_attention_heads"]
    layer = {
        **{f"self_attn.{x}_proj": (width if x in "qo" else kv_width, width) for x in "qkvo"},
        **{"mlp.gate_proj": (intermediate_size, width), "mlp.up_proj": (intermediate_size, width)},
        **{"mlp.down_proj": (width, intermediate_size)},
        **{"input_layernorm": (width,), "post_attention_layernorm": (width,)},
    }
    shapes = dict.fromkeys(("model.embed_tokens", "lm_head"), (config["vocab_size"], width))
    shapes["model.norm"] = (width,)
    for i in range(config["num_hidden_layers"]):
        shapes |= {f"model.layers.{i}.{name}": shape for name, shape in layer.items()}
    torch.manual_seed(0)
    weights = {}
    for name, shape in shapes.items():
        weight = torch.empty(shape, dtype=torch.bfloat16, device=device)
        standard_deviation = STANDARD_DEVIATIONS.get(name.rpartition(".")[2], 0.01)
        weights[f"{name}.weight"] = weight.normal_(1 if len(shape) == 1 else 0, standard_deviation)
    return weights


def run_kvkeep_worker(*arguments):
    example.main(*arguments, load_weights=make_random_weights)


def run_private_worker(make_worker, pipe, model_directory, pool_name, max_sequences):
    """Runs a baseline worker. It uses only the geometry and the RoPE table of the daemon's pool."""
    pool = kvkeep.connect().pool(pool_name)
    worker = make_worker(
        pool.info, torch.from_dlpack(pool.attach().cos_sin(0)).clone(), max_sequences
    )
    attention = PagedAttention(pool, worker)
    config = json.loads((model_directory / "config.json").read_text())
    model = Llama(config, make_random_weights(model_directory, attention.device), attention.dtype)
    torch.cuda.empty_cache()
    example.serve_steps(
        pipe, example.StepRunner(model, worker, attention, max_sequences), "private"
    )
