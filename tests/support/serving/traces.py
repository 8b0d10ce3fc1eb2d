"""Converts a request trace in Mooncake's format to smaller requests with the same prefix tree."""

import json
import lzma
import math

import numpy as np

from support.paths import SHARED
from support.serving.replica import Request

AGENT_TRACE_PATH = SHARED / "traces" / "agent_trace.jsonl.xz"
TRACE_BLOCK_TOKENS = 512


def make_tokens(seed, token_count, vocabulary_size):
    return np.random.default_rng(seed).integers(8, vocabulary_size, token_count).tolist()


def read_requests(path, vocabulary_size, input_divisor, output_divisor, max_request):
    """Yields the requests of the xz-compressed trace at `path`, with their lengths divided.

    `input_divisor` must divide TRACE_BLOCK_TOKENS. `max_request` is the pair of the maximum
    prompt length and the maximum output length, to which longer requests are truncated.
    """
    block_tokens, blocks = TRACE_BLOCK_TOKENS // input_divisor, {}
    max_prompt_tokens, max_output_tokens = max_request
    with lzma.open(path) as lines:
        for record in map(json.loads, lines):
            for hash_id in set(record["hash_ids"]) - blocks.keys():
                blocks[hash_id] = make_tokens(hash_id, block_tokens, vocabulary_size)
            prompt = [token for hash_id in record["hash_ids"] for token in blocks[hash_id]]
            prompt_tokens = math.ceil(record["input_length"] / input_divisor)
            output_tokens = max(1, round(record["output_length"] / output_divisor))
            yield Request(
                prompt[: min(prompt_tokens, max_prompt_tokens)],
                min(output_tokens, max_output_tokens),
            )
