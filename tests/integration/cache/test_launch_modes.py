"""Compares the three kernels with a float64 reference, with worker and daemon launches."""

import numpy as np
import pytest

import kvkeep
from support import reference
from support.model_configs import DEEPSEEK, LLAMA

each_launch = pytest.mark.parametrize("launch", ["worker", "daemon"])


class RandomModel:
    """Runs steps with random tensors, and records the expected rows of each sequence."""

    def __init__(self, pool, worker, arrays, rng, dtype):
        self.pool, self.worker, self.arrays, self.rng, self.dtype = pool, worker, arrays, rng, dtype
        self.mla = pool.info.mla
        self.frequencies = reference.compute_inv_freq(*((64, 10000) if self.mla else (128, 500000)))
        self.rows = {}

    def make_random_tensor(self, *shape):
        values = reference.generate_random_values(self.rng, shape, self.dtype)
        return values, self.arrays.make_array(values, self.dtype)

    def run_layer(self, layer, angles):
        """Launches one layer, and returns (q, expected q, expected cache rows)."""
        token_count = len(angles)
        if self.mla:
            (q, q_array), (row, row_array) = (
                self.make_random_tensor(token_count, 128, 64),
                self.make_random_tensor(token_count, 576),
            )
            self.worker.mla_rope_append(layer, q_array, row_array)
            row = reference.apply_rope_to_tail(row[:, None], angles)[:, 0]
            return q_array, reference.apply_rope_to_tail(q, angles), row
        (q, q_array), (k, k_array), (v, v_array) = (
            self.make_random_tensor(token_count, heads, 128) for heads in (32, 8, 8)
        )
        self.worker.rope_append(layer, q_array, k_array, v_array)
        return (
            q_array,
            reference.apply_rope(q, angles),
            np.stack([reference.apply_rope(k, angles), v], axis=1),
        )

    def run_forward_pass(self, items):
        positions = np.concatenate([np.arange(n) + seq.length for seq, n in items])
        step = self.pool.step(items)
        angles = reference.compute_angles(positions, self.frequencies)
        with self.worker.run(step), self.worker.batch():
            layers = [self.run_layer(layer, angles) for layer in range(self.pool.num_layers)]
        step.commit()
        for q, expected, _ in layers:
            reference.assert_close(self.arrays.to_numpy(q), expected, self.dtype)
        new_rows = np.stack([rows for _, _, rows in layers], axis=1)
        for seq, count in items:
            self.rows[seq] = np.concatenate([self.rows.get(seq, new_rows[:0]), new_rows[:count]])
            new_rows = new_rows[count:]

    def fork_sequence(self, parent, length=None):
        child = parent.fork(length)
        self.rows[child] = self.rows[parent][:length]
        return child

    def check_sequences(self):
        for seq, rows in self.rows.items():
            assert seq.length == len(rows)
            for layer in range(self.pool.num_layers):
                stored_rows = seq.read(layer)
                stored_rows = np.asarray(stored_rows) if self.mla else np.stack(stored_rows, axis=1)
                reference.assert_close(stored_rows.astype(np.float64), rows[:, layer], self.dtype)


@each_launch
@pytest.mark.parametrize(
    ("config", "dtype", "layout"),
    [
        (LLAMA, "bf16", "page-major"),
        (LLAMA, "fp16", "page-major-hnd"),
        (LLAMA, "fp32", "layer-major"),
        (DEEPSEEK, "bf16", "page-major"),
        (DEEPSEEK, "fp16", "layer-major"),
    ],
    ids=lambda value: value["model_type"] if isinstance(value, dict) else value,
)
def test_prefill_decode_and_fork_match_float64(
    make_pool, arrays, rng, launch, config, dtype, layout
):
    pool = make_pool(config, dtype=dtype, layout=layout)
    model = RandomModel(pool, pool.attach(launch), arrays, rng, dtype)
    first, second = (pool.admit(range(n, 2 * n), scope="s") for n in (70, 9))
    model.run_forward_pass([(first, 70), (second, 9)])
    model.run_forward_pass([(first, 1), (second, 1)])
    children = [model.fork_sequence(first) for _ in range(4)] + [model.fork_sequence(first, 20)]
    for _ in range(2):
        model.run_forward_pass([(seq, 1) for seq in [*children, second, first]])
    model.check_sequences()
    for seq in model.rows:
        seq.release()
    stats = pool.stats()
    assert (stats.held, stats.quarantined) == (0, 0)
    assert stats.free + stats.cached == stats.capacity == 64


@pytest.mark.parametrize("config", [LLAMA, DEEPSEEK], ids=["llama", "deepseek"])
def test_launch_modes_are_bitwise_identical(make_pool, arrays, config):
    stored_rows = []
    for launch in ("worker", "daemon"):
        pool = make_pool(config, dtype="bf16")
        model = RandomModel(pool, pool.attach(launch), arrays, np.random.default_rng(3), "bf16")
        seq = pool.admit(range(100), scope="s")
        model.run_forward_pass([(seq, 100)])
        stored_rows.append(np.asarray(seq.read(1)))
    np.testing.assert_array_equal(*stored_rows)


@each_launch
def test_slices_of_packed_tensor_are_rotated_in_place(make_pool, arrays, rng, launch):
    pool = make_pool()
    worker = pool.attach(launch, external_writes=True)
    seq = pool.admit(range(5), scope="s")
    # The slice starts 512 KiB into the allocation, and the surrounding rows must not change.
    values = reference.generate_random_values(rng, (2056, 8, 16), "fp16")
    allocation = arrays.make_array(values, "fp16")
    packed = allocation[2048:2053]
    step = pool.step([(seq, 5)])
    with worker.run(step):
        worker.rope_append(0, packed[:, :4], packed[:, 4:6], packed[:, 6:], k_in_place=True)
    step.commit()
    angles = reference.compute_angles(range(5), reference.compute_inv_freq(16))
    values[2048:2053, :6] = reference.apply_rope(values[2048:2053, :6], angles)
    reference.assert_close(arrays.to_numpy(allocation), values, "fp16")
    reference.assert_close(np.concatenate(seq.read(0), axis=1), values[2048:2053, 4:], "fp16")


@each_launch
def test_q_k_and_v_may_alias(make_pool, arrays, rng, launch):
    pool = make_pool()
    worker = pool.attach(launch, external_writes=True)
    seq = pool.admit([], scope="s")
    values = reference.generate_random_values(rng, (5, 2, 16), "fp16")
    rows = arrays.make_array(values, "fp16")
    step = pool.step([(seq, 5)])
    with worker.run(step):
        worker.rope_append(0, rows, rows, rows)
    step.commit()
    rotated = reference.apply_rope(
        values, reference.compute_angles(range(5), reference.compute_inv_freq(16))
    )
    for actual, expected in zip([rows, *seq.read(0)], [rotated, rotated, values], strict=True):
        reference.assert_close(arrays.to_numpy(actual), expected, "fp16")


def test_daemon_launches_each_kernel_on_client_tensors(client, arrays, rng):
    frequencies = reference.compute_inv_freq(16)
    table = arrays.make_array(reference.compute_cos_sin_table(32, frequencies), "fp32")
    positions, slots = [3, 31, 0], [5, -1, 18]
    common_options = {
        "cos_sin": table,
        "positions": arrays.make_array(positions, "int64"),
        "slots": arrays.make_array(slots, "int32"),
        "daemon": client,
    }
    angles = reference.compute_angles(positions, frequencies)
    q, k, v = (reference.generate_random_values(rng, (3, 2, 16), "fp16") for _ in range(3))
    q_array, k_array, v_array = (arrays.make_array(x, "fp16") for x in (q, k, v))
    keys, values = (arrays.make_nan_array((4, 8, 2, 16), "fp16") for _ in range(2))
    kvkeep.ops.rope_append(
        q_array, k_array, v_array, key_cache=keys, value_cache=values, **common_options
    )
    reference.assert_close(arrays.to_numpy(q_array), reference.apply_rope(q, angles), "fp16")
    expected = reference.scatter_rows((4, 8, 2, 16), slots, reference.apply_rope(k, angles))
    reference.assert_close(arrays.to_numpy(keys), expected, "fp16")

    kvkeep.ops.copy_blocks([keys, values], [0], [1, 3], ends=[2], daemon=client)
    expected[[1, 3]] = expected[0]
    reference.assert_close(arrays.to_numpy(keys), expected, "fp16")
    np.testing.assert_array_equal(arrays.to_numpy(values)[3, 5], v[0])

    latent = reference.generate_random_values(rng, (3, 48), "fp16")
    cache = arrays.make_nan_array((4, 8, 48), "fp16")
    q_array = arrays.make_array(q, "fp16")
    kvkeep.ops.mla_rope_append(
        q_array,
        arrays.make_array(latent, "fp16"),
        cache=cache,
        pairing="interleaved",
        **common_options,
    )
    reference.assert_close(
        arrays.to_numpy(q_array), reference.apply_rope_to_tail(q, angles), "fp16"
    )
    rows = reference.apply_rope_to_tail(latent[:, None], angles)[:, 0]
    reference.assert_close(
        arrays.to_numpy(cache), reference.scatter_rows((4, 8, 48), slots, rows), "fp16"
    )


def test_daemon_writes_to_shared_buffer(client, arrays, rng):
    q = reference.generate_random_values(rng, (2, 1, 16), "fp32")
    out = client.buffer((2, 1, 16), "fp32")
    assert not arrays.to_numpy(out).any()
    frequencies = reference.compute_inv_freq(16)
    kvkeep.ops.rope_append(
        arrays.make_array(q, "fp32"),
        q_out=out,
        cos_sin=arrays.make_array(reference.compute_cos_sin_table(8, frequencies), "fp32"),
        positions=arrays.make_array([7, 2], "int32"),
        daemon=client,
    )
    expected = reference.apply_rope(q, reference.compute_angles([7, 2], frequencies))
    reference.assert_close(arrays.to_numpy(out), expected, "fp32")


WORKER_PROCESS = """
import sys
import numpy as np
import kvkeep

worker = kvkeep.connect().pool(sys.argv[1]).attach(sys.argv[2])
print(worker.id)
for _ in range(2):
    with worker.run(worker.next_step()):
        positions = np.asarray(worker.plan(host=True).positions)
        for layer in range(2):
            values = np.zeros((1, 2, 16)) + positions[:, None, None] + layer
            rows = values.astype(np.float16)
            if worker.device != "cpu":
                import torch  # The import takes seconds, so the cpu device skips it.
                rows = torch.from_numpy(rows).to(worker.device)
            worker.rope_append(layer, None, rows, rows)
worker.detach()
"""


@each_launch
def test_worker_in_other_process_receives_plans(daemon, make_pool, launch):
    pool = make_pool()
    with daemon.spawn_client(WORKER_PROCESS, pool.name, launch) as process:
        workers = [int(process.stdout.readline())]
        seq = pool.admit(range(40), scope="s")
        for count in (30, 10):
            pool.step([(seq, count)], workers).commit()
        keys, values = map(np.asarray, seq.read(1))
    assert process.returncode == 0
    rows = np.zeros((1, 2, 16)) + np.arange(1, 41)[:, None, None]
    np.testing.assert_array_equal(values, rows)
    angles = reference.compute_angles(range(40), reference.compute_inv_freq(16))
    reference.assert_close(keys, reference.apply_rope(rows, angles), "fp16")
    assert pool.admit(range(40), scope="s").cached_tokens == 32
