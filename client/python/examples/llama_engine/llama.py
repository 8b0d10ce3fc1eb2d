"""Llama's forward pass over one step's packed tokens."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

import kvkeep
from kvkeep.attention import PagedAttention

# The checkpoint weights that are concatenated into each tensor of a layer.
_FUSED_WEIGHTS = {
    "qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "o": ["self_attn.o_proj"],
    "gate_up": ["mlp.gate_proj", "mlp.up_proj"],
    "down": ["mlp.down_proj"],
    "attention_norm": ["input_layernorm"],
    "mlp_norm": ["post_attention_layernorm"],
}


def read_weights(model_directory: Path, device: torch.device) -> dict[str, Tensor]:
    files = sorted(model_directory.glob("model*.safetensors"))
    if not files:
        raise ValueError(f"{model_directory} has no model*.safetensors")
    return {name: x for file in files for name, x in load_file(file, str(device)).items()}


class Llama:
    def __init__(self, config: dict[str, Any], weights: dict[str, Tensor], dtype: torch.dtype):
        """Removes the tensors from `weights`, whose keys are the names in the checkpoint."""

        def pop_weights(*names: str) -> Tensor:
            return torch.cat([weights.pop(f"{name}.weight") for name in names]).to(dtype)

        architecture = config.get("model_type"), config.get("hidden_act", "silu")
        if architecture not in (("llama", "silu"), ("mistral", "silu")):
            raise ValueError(f"(model_type, hidden_act) is {architecture}, which is not a Llama")
        self.heads = int(config["num_attention_heads"])
        self.kv_heads = int(config.get("num_key_value_heads") or self.heads)
        self.epsilon = float(config.get("rms_norm_eps", 1e-6))
        self.embedding, self.norm = pop_weights("model.embed_tokens"), pop_weights("model.norm")
        self.head = pop_weights("lm_head") if "lm_head.weight" in weights else self.embedding
        self.layers = [
            {
                key: pop_weights(*(f"model.layers.{i}.{x}" for x in names))
                for key, names in _FUSED_WEIGHTS.items()
            }
            for i in range(int(config["num_hidden_layers"]))
        ]
        if unused := [name for name in weights if not name.endswith("inv_freq")]:
            raise ValueError(f"the checkpoint has weights that Llama does not use: {unused[:3]}")

    def list_tensors(self) -> Iterator[tuple[str, Tensor]]:
        """Yields every tensor that the keys and values depend on."""
        yield "embedding", self.embedding
        for i, layer in enumerate(self.layers):
            yield from ((f"{i}.{key}", tensor) for key, tensor in layer.items())

    def forward(
        self, ids: Tensor, last_indices: Tensor, worker: kvkeep.Worker, attention: PagedAttention
    ) -> Tensor:
        """Returns the logits at `last_indices`. The step's plan supplies positions and slots."""
        x = self.embedding[ids]
        heads = [self.heads, self.kv_heads, self.kv_heads]
        for i, layer in enumerate(self.layers):
            qkv = self._apply_rms_norm(x, layer["attention_norm"]) @ layer["qkv"].T
            q, k, v = qkv.view(len(x), sum(heads), -1).split_with_sizes(heads, 1)
            worker.rope_append(i, q, k, v)  # One kernel rotates q and k, and stores k and v.
            x.addmm_(attention(i, q).flatten(1), layer["o"].T)
            gate, up = (self._apply_rms_norm(x, layer["mlp_norm"]) @ layer["gate_up"].T).chunk(2, 1)
            x.addmm_(functional.silu(gate).mul_(up), layer["down"].T)
        return self._apply_rms_norm(x[last_indices], self.norm) @ self.head.T

    def _apply_rms_norm(self, x: Tensor, weight: Tensor) -> Tensor:
        return functional.rms_norm(x, weight.shape, weight, self.epsilon)
