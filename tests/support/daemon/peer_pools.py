"""Pools on two peer daemons, with random rows that can be compared bit for bit."""

import itertools

import numpy as np

from support.waiting import wait_until

SMALL_SHAPE = {"layers": 2, "kv_heads": 2, "head_dim": 16}
# This shape has pages of 256 KiB, which a pool on the cpu device sends without staging.
LARGE_SHAPE = {"layers": 4, "kv_heads": 8, "head_dim": 128}
_POOL_NUMBERS = itertools.count()


def make_pools(pair, config=None, name=None, receiver_options=None, **options):
    """Returns (sender pool, receiver pool). `receiver_options` apply only to the receiver."""
    name = name or f"pool-{next(_POOL_NUMBERS)}"
    options = {"dtype": "fp16", "pages": 128, "max_tokens": 8192, **options}
    if config is None:
        options.setdefault("shape", SMALL_SHAPE)
    return (
        pair.sender.connect().create_pool(name, config, **options),
        pair.receiver.connect().create_pool(
            name, config, **{**options, **(receiver_options or {})}
        ),
    )


def make_random_rows(pool, count, seed=0):
    """Returns `count` random rows in the layout that Sequence.write takes."""
    shape = (1 if pool.info.mla else 2, pool.num_layers, count, pool.kv_heads, pool.head_dim)
    bits = np.random.default_rng(seed).integers(0x4800, size=shape, dtype=np.uint16)
    return bits.view(np.float16)


def prefill_sequence(pool, tokens, scope="s", **options):
    seq = pool.admit(tokens, scope=scope, **options)
    seq.write(*make_random_rows(pool, len(tokens) - seq.cached_tokens, seed=tokens[0]))
    return seq


def read_row_bytes(seq, layer, begin=0, end=None):
    parts = seq.read(layer, begin, end)
    return [np.asarray(part).tobytes() for part in (parts if isinstance(parts, tuple) else [parts])]


def assert_same_rows(pool, copy, original, begin=0):
    assert copy.length > begin
    for layer in range(pool.num_layers):
        is_equal = read_row_bytes(copy, layer, begin) == read_row_bytes(
            original, layer, begin, copy.length
        )
        assert is_equal, f"layer {layer} differs"


def assert_no_pages_held(*pools):
    """Releases all sequences, and waits until the asynchronous transfers release their pages."""
    for pool in pools:
        pool.clear(keep_index=True)
        wait_until(
            lambda pool=pool: (stats := pool.stats()).free + stats.cached == stats.capacity, 60
        )
