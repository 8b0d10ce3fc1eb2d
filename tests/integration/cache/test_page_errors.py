"""Tests that invalid page operations raise clear errors and have no effect."""

import numpy as np
import pytest

from support.errors import expect_error
from support.opaque_pools import SCOPE, get_page_counts, open_in_new_client

pytestmark = pytest.mark.parametrize("daemon", ["cpu"], indirect=True)

# Each call gets a pool in which the client has allocated only `page`.
INVALID_CALLS = [
    ("count must be an integer, not str", lambda pool, page: pool.allocate_pages("2")),
    ("count has 1099511627776", lambda pool, page: pool.allocate_pages(2**40)),
    ("-1", lambda pool, page: pool.allocate_pages(-1)),
    ("min_pages is -1", lambda pool, page: pool.reserve_pages(-1)),
    ("min_pages is 17", lambda pool, page: pool.reserve_pages(17)),
    ("keys must be a sequence.*not bytes", lambda pool, page: pool.acquire_pages(SCOPE, b"key")),
    ("keys must be a sequence.*not int", lambda pool, page: pool.acquire_pages(SCOPE, 1)),
    ("keys must be bytes, not str", lambda pool, page: pool.acquire_pages(SCOPE, ["key"])),
    ("keys must be bytes, not .*int8", lambda pool, page: pool.acquire_pages(SCOPE, np.int8([1]))),
    ("0 bytes", lambda pool, page: pool.acquire_pages(SCOPE, [b""])),
    ("257 bytes", lambda pool, page: pool.acquire_pages(SCOPE, [bytes(257)])),
    ("scope must be text", lambda pool, page: pool.acquire_pages([b"key"], SCOPE)),
    ("scope", lambda pool, page: pool.acquire_pages("", [b"key"])),
    ("unless keys is given", lambda pool, page: pool.match(scope=SCOPE)),
    ("has 2 fields", lambda pool, page: pool.publish_pages(SCOPE, [(b"key", page)])),
    ("item of entries must be", lambda pool, page: pool.publish_pages(SCOPE, (b"a", None, page))),
    ("parent_key must be bytes", lambda pool, page: pool.publish_pages(SCOPE, [(b"a", 0, page)])),
    ("page must be an integer", lambda pool, page: pool.publish_pages(SCOPE, [(b"a", None, 1.0)])),
    (
        "page 0",
        lambda pool, page: pool.publish_pages(SCOPE, [(b"a", None, page), (b"b", b"a", 0)]),
    ),
    (
        "two keys",
        lambda pool, page: pool.publish_pages(SCOPE, [(b"a", None, page), (b"b", b"a", page)]),
    ),
    ("page 1000", lambda pool, page: pool.release_pages([page, 1000])),
    ("page -1", lambda pool, page: pool.release_pages([page, -1])),
    ("more than 1 time", lambda pool, page: pool.release_pages([page, page])),
    ("pages must be integers, not float", lambda pool, page: pool.release_pages(np.ones(1))),
    ("fence is -1", lambda pool, page: pool.release_pages([page], fence=-1)),
    ("worker", lambda pool, page: pool.release_pages([page], fence=1)),
    ("workers must be a sequence", lambda pool, page: pool.bind_workers(7)),
    ("Worker.id", lambda pool, page: pool.bind_workers([pool.attach()])),
    ("worker 7", lambda pool, page: pool.bind_workers([7])),
    ("opaque", lambda pool, page: pool.admit([1, 2, 3], SCOPE)),
    ("opaque", lambda pool, page: pool.attach("daemon")),
]


@pytest.mark.parametrize(("message", "call"), INVALID_CALLS, ids=[row[0] for row in INVALID_CALLS])
def test_invalid_call_changes_nothing(make_opaque_pool, message, call):
    pool = make_opaque_pool()
    [page] = pool.allocate_pages(1)
    with expect_error(message):
        call(pool, page)
    pool.publish_pages(SCOPE, [(b"valid", None, page)])
    pool.release_pages([page])
    assert get_page_counts(pool) == (0, 0, 1)
    assert pool.acquire_pages(SCOPE, [b"valid", b"a"]) == [page, 0]


@pytest.mark.parametrize("page_bytes", [0, -16, 100, 2**31])
def test_invalid_page_size_is_rejected(make_opaque_pool, page_bytes):
    with expect_error(f"page_bytes.*{page_bytes}"):
        make_opaque_pool(page_bytes=page_bytes)


def test_client_cannot_use_pages_of_another_client(daemon, make_opaque_pool):
    pool = make_opaque_pool()
    private_page, shared_page = pool.allocate_pages(2)
    pool.publish_pages(SCOPE, [(b"key", None, shared_page)])
    with open_in_new_client(daemon, pool) as other_pool:
        with expect_error(f"cannot release page {private_page}"):
            other_pool.release_pages([private_page])
        with expect_error(f"cannot publish page {private_page}"):
            other_pool.publish_pages(SCOPE, [(b"other", None, private_page)])
        assert other_pool.acquire_pages(SCOPE, [b"key"]) == [shared_page]
        with expect_error("already published"):
            other_pool.publish_pages(SCOPE, [(b"other", None, shared_page)])
    assert get_page_counts(pool) == (2, 0, 0)


def test_rejected_order_leaves_later_orders_in_the_batch(make_opaque_pool):
    batch = make_opaque_pool().batch()
    rejected, accepted = batch.allocate_pages(-1), batch.allocate_pages(2)
    with expect_error("-1"):
        batch.send()
    batch.send()
    assert len(accepted.take()) == 2
    with expect_error("has not been applied"):
        rejected.take()


def test_fences_must_increase(make_opaque_pool):
    worker = make_opaque_pool().attach()
    with expect_error("fence is 0, but must be greater than 0"):
        worker.signal_fence(0)
    worker.signal_fence(5)
    with expect_error("fence is 5, but must be greater than 5"):
        worker.signal_fence(5)
    worker.detach()
    with expect_error("has detached"):
        worker.signal_fence(6)


def test_opaque_pool_has_no_step_methods(make_opaque_pool):
    worker = make_opaque_pool().attach()
    rows = np.zeros((1, 16), np.float16)
    for call in (
        lambda: worker.next_step(0),
        worker.run(1).__enter__,
        worker.dry_run().__enter__,
        lambda: worker.append(0, rows),
        lambda: worker.rope_append(0, rows, rows, rows),
        lambda: worker.pages(0),
        lambda: worker.cos_sin(0),
        lambda: worker.plan(padded=True),
    ):
        with expect_error("has opaque pages, and no steps or layers"):
            call()


def test_model_pool_rejects_what_its_layout_lacks(make_pool):
    worker = make_pool(layout="layer_major").attach()
    with expect_error("requires a page-major layout"):
        worker.get_page_buffer()
    with expect_error("use a dry run"), worker.redirect_to_scratch():
        pass
