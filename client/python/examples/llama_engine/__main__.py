"""Completes the prompts as one batch. A second run finds their prefixes in the pool."""

import argparse
import contextlib
import hashlib
import json
from pathlib import Path

from huggingface_hub import snapshot_download
from tokenizers import Tokenizer

import kvkeep
from kvkeep.pools import open_pool

from .scheduler import Engine, Request


def complete_prompts(options: argparse.Namespace) -> None:
    model_directory = Path(options.model)
    if not model_directory.is_dir():
        patterns = ["*.json", "model*.safetensors"]
        model_directory = Path(snapshot_download(options.model, allow_patterns=patterns))
    config = (model_directory / "config.json").read_bytes()
    # Models with the same config share a pool, in which their scopes separate their pages.
    pool_name = "llama-" + hashlib.sha256(repr((config, options.dtype)).encode()).hexdigest()[:12]
    pool = open_pool(
        kvkeep.connect(), pool_name, model_directory, size=options.size, dtype=options.dtype
    )
    tokenizer = Tokenizer.from_str((model_directory / "tokenizer.json").read_text("utf-8-sig"))
    eos_ids = json.loads(config).get("eos_token_id")
    stop_tokens = frozenset(eos_ids if isinstance(eos_ids, list) else [eos_ids])
    with contextlib.closing(Engine(pool, model_directory)) as engine:
        requests = [
            engine.submit(Request(tokenizer.encode(prompt).ids, options.new_tokens, stop_tokens))
            for prompt in options.prompts
        ]
        for _ in engine.run():
            pass
    for request in requests:
        print(f"[{request.cached_tokens} of {len(request.prompt)} prompt tokens were cached]")
        print(tokenizer.decode(request.output))


if __name__ == "__main__":
    parser = argparse.ArgumentParser("llama_engine", description=__doc__)
    parser.add_argument("model", help="a Llama model's directory or Hugging Face name")
    parser.add_argument("prompts", nargs="+", metavar="prompt")
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--size", default="2GiB", help="size of a new pool (default: %(default)s)")
    parser.add_argument("--dtype", choices=["fp16", "bf16", "fp32"], help="default: the config's")
    try:
        complete_prompts(parser.parse_args())
    except (kvkeep.Error, OSError, RuntimeError, ValueError) as error:
        parser.exit(1, f"llama_engine: {error}\n")
