"""Tests that disk tiers written by earlier releases are still readable.

For a new format version, add to tests/data the files that this test's pool has after
`store_prefix(pool, make_prompt(1, 3))`.
"""

import lzma

import pytest

from support.daemon.process import Daemon
from support.paths import DATA
from support.prefixes import PAGE_BYTES, count_hit_pages, make_prompt

SHAPE = {"layers": 2, "kv_heads": 2, "head_dim": 16, "rotary_dim": 16}


def create_pool(daemon, directory):
    options = {"pairing": "half", "dtype": "fp16", "pages": 8, "disk_size": 4 * PAGE_BYTES}
    return daemon.connect().create_pool("p", shape=SHAPE, disk_dir=directory, **options)


@pytest.mark.parametrize("version", [1])
def test_stored_tier_of_each_format_is_fully_loaded(tmp_path, version):
    for compressed_file in (DATA / f"disk_format_{version}").iterdir():
        (tmp_path / compressed_file.stem).write_bytes(lzma.decompress(compressed_file.read_bytes()))
    with Daemon() as daemon:
        assert count_hit_pages(create_pool(daemon, tmp_path), make_prompt(1, 3)) == 3
