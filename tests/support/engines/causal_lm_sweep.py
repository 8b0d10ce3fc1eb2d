"""Compares each causal-LM type of transformers with and without a pool.

    PYTHONPATH=tests python -m support.engines.causal_lm_sweep [MODEL_TYPE...]

The default is all model types. The script prints each outcome and the count of each kind.
"""

import collections
import os
import sys
from collections.abc import Iterator
from typing import Any, NamedTuple

import kvkeep
from support.daemon.process import Daemon
from support.engines.language_models import make_random_tokens, pad_prompts, torch, transformers
from support.engines.tiny_causal_lms import create_tiny_model, list_model_types
from support.engines.transformers_adapter import make_cache_argument

_POOL_NAME = "sweep"
_TOLERANCE = 1e-3
# Both prompts are longer than the tiny models' windows.
_PROMPT = make_random_tokens(70)
_BATCHES = (
    [_PROMPT],
    [_PROMPT],
    [_PROMPT[:50] + make_random_tokens(9, 1), make_random_tokens(30, 2)],
)
FAILURES = ("wrong", "raises")


class Outcome(NamedTuple):
    """The result for one model type. `kind` is one of the following.

    correct: Equal logits, with a hit.
    bypassed: Equal logits, with a logged miss.
    rejected: A kvkeep.Error.
    build_failed: The tiny model also fails without kvkeep.
    wrong: Different logits, or a miss that is not logged.
    raises: Any other exception.
    """

    kind: str
    detail: str = ""


def _generate_logits(model: Any, prompts: list[list[int]]) -> Any:
    output = model.generate(
        **pad_prompts(prompts),
        max_new_tokens=4,
        do_sample=False,
        output_logits=True,
        return_dict_in_generate=True,
    )
    return torch.stack(output.logits).nan_to_num(neginf=0).clamp(min=-1e4)


def _list_pool_options(model: Any) -> Iterator[dict[str, Any]]:
    """Yields options in the order that a user would try them: none, a family, then a shape."""
    from transformers import DynamicCache

    yield {}
    for family in ("llama", "mistral", "gemma2", "deepseek_v3"):
        yield {"family": family}
    cache = DynamicCache(config=model.config)
    try:
        model(torch.tensor([_PROMPT[:3]]), use_cache=True, **make_cache_argument(cache))
        _, kv_heads, _, head_dim = cache.layers[0].keys.shape
    except Exception:
        kv_heads, head_dim = 2, 16
    shape = {"layers": max(len(cache.layers), 1), "kv_heads": kv_heads, "head_dim": head_dim}
    yield {"shape": shape}
    config = model.config.get_text_config(decoder=True)
    if rank := getattr(config, "kv_lora_rank", None):
        rotary_dim = config.qk_rope_head_dim
        mla = {"head_dim": rank + rotary_dim, "rotary_dim": rotary_dim, "mla_rank": rank}
        yield {"shape": shape | mla, "pairing": "half"}
    elif heads := getattr(config, "num_attention_heads", None):
        yield {"shape": {**shape, "kv_heads": heads}}  # JetMoE repeats its KV heads.
    if window := max((getattr(x, "sliding_window", 0) for x in cache.layers), default=0):
        yield {"shape": {**shape, "window": window}}


def _compare_with_pool(model: Any, expected: list[Any], options: dict[str, Any]) -> Outcome:
    from kvkeep.transformers import attach

    adapter = attach(model, _POOL_NAME, pages=128, page_tokens=16, max_tokens=256, **options)
    try:
        for index, (prompts, logits) in enumerate(zip(_BATCHES, expected, strict=True)):
            error = (_generate_logits(model, prompts) - logits).abs().max() / logits.abs().max()
            if not error <= _TOLERANCE:
                return Outcome("wrong", f"relative error {error:.2g} in batch {index}")
        if adapter.pool.stats().hit_tokens >= 64:
            return Outcome("correct", f"{options or ''}")
        misses = adapter.misses
        return Outcome("bypassed", "; ".join(misses)) if misses else Outcome("wrong", "silent miss")
    finally:
        adapter.detach()


def check_model_type(model_type: str, client: kvkeep.Client) -> Outcome:
    """Returns the outcome for `model_type`. KVKEEP_RUNTIME_DIR must select `client`'s daemon."""
    try:
        model = create_tiny_model(model_type)
        expected = [_generate_logits(model, prompts) for prompts in _BATCHES[1:]]
    except Exception as error:
        return Outcome("build_failed", f"{type(error).__name__}: {error}")
    outcome = Outcome("rejected")
    # A failed `attach` leaves the model unchanged, so the next attempt can reuse it.
    for options in _list_pool_options(model):
        try:
            return _compare_with_pool(model, expected[:1] + expected, options)
        except kvkeep.Error as error:
            outcome = Outcome("rejected", str(error))
        except Exception as error:
            return Outcome("raises", f"{type(error).__name__}: {error}")
        finally:
            if _POOL_NAME in client.pools():
                client.delete_pool(_POOL_NAME, force=True)
    return outcome


def main() -> int:
    transformers.logging.set_verbosity_error()
    counts: collections.Counter[str] = collections.Counter()
    with Daemon() as daemon, daemon.connect() as client:
        os.environ["KVKEEP_RUNTIME_DIR"] = str(daemon.runtime_dir)
        for model_type in sys.argv[1:] or list_model_types():
            kind, detail = check_model_type(model_type, client)
            counts[kind] += 1
            print(f"{model_type:28} {kind:9} {' '.join(detail.split())[:200]}", flush=True)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    return int(any(counts[kind] for kind in FAILURES))


if __name__ == "__main__":
    sys.exit(main())
