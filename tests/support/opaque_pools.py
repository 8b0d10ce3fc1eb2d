"""Helpers for tests that lease the pages of opaque pools on either device."""

import contextlib

import numpy as np

from support.arrays import torch

SCOPE = "scope"


@contextlib.contextmanager
def open_in_new_client(daemon, pool):
    with daemon.connect() as client:
        yield client.pool(pool.name)


def view_pages(worker):
    """Returns the page buffer as a NumPy array or, on a GPU, as a PyTorch tensor."""
    return (np if worker.device == "cpu" else torch).from_dlpack(worker.get_page_buffer())


def fill_pages(worker, pages, values):
    """Sets every byte of each page to its value, and waits for the writes."""
    memory = view_pages(worker)
    for page, value in zip(pages, values, strict=True):
        memory[page] = value
    assert read_pages(worker, pages) == list(values)


def read_pages(worker, pages):
    """Returns the value of each page, whose bytes must all be equal."""
    memory = view_pages(worker)
    values = [int(memory[page].min()) for page in pages]
    assert values == [int(memory[page].max()) for page in pages]
    return values


def make_keys(count, prefix=b"key"):
    return [b"%b%d" % (prefix, index) for index in range(count)]


def make_entries(keys, pages):
    """Returns entries for publish_pages in which each key is the parent of the next."""
    return list(zip(keys, [None, *keys[:-1]], pages, strict=True))


def store_pages(pool, keys, scope=SCOPE, worker=None):
    """Caches one page for each key, and returns the pages. `worker` fills page i with i + 1."""
    pages = pool.allocate_pages(len(keys))
    if worker is not None:
        fill_pages(worker, pages, range(1, len(keys) + 1))
    pool.publish_pages(scope, make_entries(keys, pages))
    pool.release_pages(pages[::-1])
    return pages


def get_page_counts(pool):
    """Returns the (held, quarantined, cached) page counts, after checking the total."""
    stats = pool.stats()
    assert stats.free + stats.held + stats.cached + stats.quarantined == stats.capacity
    return stats.held, stats.quarantined, stats.cached
