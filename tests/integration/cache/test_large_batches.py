"""Tests that a batch larger than the message limits is split without losing operations."""

import numpy as np
import pytest

import kvkeep
from support.prefixes import admit_and_write_prompt, make_prompt


def test_batch_exceeding_operation_limit_is_fully_applied(make_pool):
    pool = make_pool()
    worker, sequence = pool.attach(), admit_and_write_prompt(pool, make_prompt(1, 1))
    batch = pool.batch()
    for count in [1, *[0] * (1 << 17), 2]:
        batch.pop(sequence, count)
    step = batch.step([sequence], [worker.id])
    assert (len(batch), step.lengths) == (0, [15])


def test_batch_exceeding_byte_limit_is_fully_applied(make_pool):
    pool = make_pool(max_tokens=1 << 20)
    batch, tokens = pool.batch(), np.arange(1 << 20)
    sequences = [batch.admit(tokens, "s") for _ in range(17)]
    batch.send()
    assert (len(batch), pool.stats().sequences) == (0, len(sequences))


def test_batch_exceeding_field_limit_is_fully_applied(make_pool):
    pool = make_pool()
    batch, tokens = pool.batch(), np.arange(4000)
    media = [(index, 1, b"d") for index in range(1, 4000)]
    sequences = [batch.admit(tokens, "s", media=media) for _ in range(70)]
    batch.send()
    assert (len(batch), pool.stats().sequences) == (0, len(sequences))


@pytest.mark.parametrize(
    ("token_count", "span_count", "message"),
    [(17 << 20, 0, "the limit of a message is"), (1, 300_000, "limit of 1048576 fields")],
    ids=["bytes", "fields"],
)
def test_only_oversized_operation_is_discarded(make_pool, token_count, span_count, message):
    pool = make_pool()
    batch = pool.batch()
    before = batch.admit([1], "s")
    batch.admit(np.zeros(token_count, np.uint32), "s", media=[(1, 1, b"d")] * span_count)
    after = batch.admit([2], "s")
    with pytest.raises(kvkeep.Error, match=message):
        batch.send()
    assert (len(batch), before.cached_tokens) == (1, 0)
    batch.send()
    assert (after.cached_tokens, pool.stats().sequences) == (0, 2)


def test_rejected_message_keeps_all_operations_queued(client, make_pool):
    pool = make_pool()
    batch = pool.batch()
    batch.admit([1], "s")
    client.delete_pool(pool.name)
    with pytest.raises(kvkeep.Error, match="no pool"):
        batch.send()
    assert len(batch) == 1
