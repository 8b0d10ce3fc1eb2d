"""Writes and verifies prefixes without a worker. Each row is a function of its token id."""

import contextlib
import mmap
import os

import numpy as np

from support.procfs import list_open_files

SHAPE = {"layers": 2, "kv_heads": 2, "head_dim": 16}
PAGE_TOKENS = 16
PAGE_BYTES = 2 * 2 * PAGE_TOKENS * 2 * 16 * 2  # The page size of the default SHAPE in fp16.


def make_prompt(number, page_count):
    """Returns `page_count` pages of token ids and one more token, so that every page can be hit."""
    return list(range(1000 * number, 1000 * number + page_count * PAGE_TOKENS + 1))


def make_rows(pool, tokens):
    """Returns rows with shape [2 (K and V), layers, tokens, heads, head_dim]."""
    shape = (2, pool.num_layers, 1, pool.kv_heads, pool.head_dim)
    element_indices = np.arange(np.prod(shape)).reshape(shape)
    return ((np.reshape(tokens, (-1, 1, 1)) * 7 + element_indices) % 2039).astype(np.float16)


def assert_rows_match(pool, seq, tokens):
    expected = make_rows(pool, tokens[: seq.length])
    for layer in range(pool.num_layers):
        keys, values = map(np.asarray, seq.read(layer))
        retained = expected[
            :, layer, seq.length - len(keys) :
        ]  # Windowed layers keep only a suffix.
        np.testing.assert_array_equal(keys, retained[0])
        np.testing.assert_array_equal(values, retained[1])


def admit_and_write_prompt(pool, tokens, scope="s"):
    """Admits `tokens`, writes their uncached rows, and returns the live sequence."""
    seq = pool.admit(tokens, scope)
    seq.write(*make_rows(pool, tokens[seq.cached_tokens :]))
    return seq


def store_prefix(pool, tokens, scope="s"):
    """Caches the full pages of `tokens`, and waits until every tier has written them."""
    admit_and_write_prompt(pool, tokens, scope).release()
    pool.sync()


def create_pool_with_prefix(daemon, name="p", **options):
    """Creates a pool of 16 pages in which make_prompt(1, 3) is cached."""
    pool = daemon.connect().create_pool(name, shape=SHAPE, dtype="fp16", pages=16, **options)
    store_prefix(pool, make_prompt(1, 3))
    return pool


def count_hit_pages(pool, tokens, scope="s", **keywords):
    """Returns the number of cached pages that admitting `tokens` hits, and checks the rows."""
    seq = pool.admit(tokens, scope, **keywords)
    assert_rows_match(pool, seq, tokens)
    seq.release()
    return seq.cached_tokens // PAGE_TOKENS


def evict_all_pages(pool):
    """Evicts all cached pages by writing rows without token ids, which tiers do not store."""
    seq = pool.admit([], "filler")
    seq.write(*make_rows(pool, range(pool.stats().capacity // pool.info.groups * PAGE_TOKENS)))
    seq.release()
    assert pool.stats().cached < pool.info.groups


def get_tier_status(pool, name):
    return next(tier_status for tier_status in pool.describe().tiers if tier_status.name == name)


@contextlib.contextmanager
def open_host_tier(daemon, slot_count):
    """Yields a writable mapping of the slots of the daemon's only host tier.

    The tier must have `slot_count` slots of PAGE_BYTES each.
    """
    directory_bytes = 2 << 20
    file_bytes = directory_bytes + -(-slot_count * PAGE_BYTES // 65536) * 65536
    (path,) = (
        path
        for path, target in list_open_files(daemon.process.pid).items()
        if "memfd:" in target and os.path.getsize(path) == file_bytes
    )
    with (
        path.open("r+b") as file,
        mmap.mmap(file.fileno(), slot_count * PAGE_BYTES, offset=directory_bytes) as slots,
    ):
        yield slots
