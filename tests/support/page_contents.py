"""Keys and bytes for leased pages. The soak's clients import this module, so it avoids PyTorch."""

import hashlib

import numpy as np


def make_chain_keys(chain_number, page_count):
    return [b"%d/%d" % (chain_number, index) for index in range(page_count)]


def compute_page_bytes(key, page_bytes, shard=0):
    """Returns bytes that depend on `key`, `shard` and their offset."""
    seed = int.from_bytes(hashlib.sha256(key).digest()[:8], "little")
    words = np.arange(page_bytes // 8, dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    return (words + np.uint64(seed ^ shard)).view(np.uint8)
