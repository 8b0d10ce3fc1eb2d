"""The client processes of the soak test. Each exits with a traceback at its first failed check.

Every row is a function of its token and all preceding tokens, so any client can verify any hit.
"""

import contextlib
import itertools
import random
import re
import signal
import sys
import time
from pathlib import Path

import numpy as np

import kvkeep
from soak.lease_client import LeaseClient

LAYERS, HEAD_DIM, PAGE_TOKENS = 2, 16, 4
MAX_SEQUENCE_TOKENS = 40
# The max_sequences value that identifies workers shared by all schedulers, not owned by an engine.
SHARED_WORKER_MAX_SEQUENCES = 7
TOTALS = ("iterations", "steps", "checked_rows", "hit_tokens", "failed_steps", "abandoned_steps")
TOTALS += ("acquired_pages", "fences")
# The soak process sets "quit" and "suspend_process_during_step" to send requests to a client.
COUNTERS = ("quit", "suspend_process_during_step", "max_iteration_ms", *TOTALS)
CALL_TIMEOUT_SECONDS, LEASE_SECONDS = 60, 3
PRIVATE_PROMPT = list(range(3 * PAGE_TOKENS + 1))
# The only errors that the documentation permits a surviving client to receive.
WORKER_DIED = "detached before it had finished|has no worker"
LAUNCH_INTERRUPTED = "the server exited during a daemon launch"


def compute_rows(tokens):
    """Returns rows with shape [2 (K and V), layers, tokens, 1, HEAD_DIM]."""
    states = itertools.accumulate(tokens, lambda state, token: hash((state, token)), initial=0)
    token_hashes = np.array([state % 65521 for state in states][1:], np.float32).reshape(-1, 1, 1)
    return token_hashes * 64 + np.arange(2 * LAYERS * HEAD_DIM, dtype=np.float32).reshape(
        2, LAYERS, 1, 1, HEAD_DIM
    )


def assert_error_matches(message, pattern):
    assert re.search(pattern, str(message)), f"error {message!r} does not match {pattern!r}"


class Counters:
    """Counters in a memory-mapped file, which survive when the client is killed."""

    def __init__(self, directory, name):
        path = Path(directory) / f"{name}.counters"
        self.values = np.memmap(path, np.int64, "r+" if path.exists() else "w+", 0, len(COUNTERS))

    def __getitem__(self, name):
        return int(self.values[COUNTERS.index(name)])

    def increment_counter(self, name, count=1):
        self.values[COUNTERS.index(name)] += count

    @contextlib.contextmanager
    def record_iteration(self):
        start = time.monotonic()
        yield
        milliseconds = int((time.monotonic() - start) * 1e3)
        self.increment_counter("max_iteration_ms", max(milliseconds - self["max_iteration_ms"], 0))
        self.increment_counter("iterations")


def run_step(worker, step, rows, counters, rng):
    """Runs `step`, sleeping between layers so that signals are likely to arrive during the step."""
    try:
        with worker.run(step):
            if counters["suspend_process_during_step"]:
                counters.increment_counter("suspend_process_during_step", -1)
                signal.raise_signal(signal.SIGSTOP)
            for layer in range(LAYERS):
                time.sleep(rng.random() * 0.002)
                worker.append(layer, rows[0, layer], rows[1, layer])
    except kvkeep.Error as error:
        assert_error_matches(error, LAUNCH_INTERRUPTED)


def attach_worker(pool, launch, max_sequences):
    return pool.attach(launch, max_sequences=max_sequences, max_step_tokens=256, max_table_pages=32)


def run_worker_loop(pool, launch, directory, counters, rng):
    """Runs the steps of other schedulers, which pass each step's rows in a file.

    If a scheduler terminates before it writes the file, the daemon cancels the step.
    """
    worker = attach_worker(pool, launch, SHARED_WORKER_MAX_SEQUENCES)
    while not counters["quit"]:
        with counters.record_iteration():
            if (step := worker.next_step(timeout=0.02)) is None:
                continue
            if (path := directory / f"{step.id}.npy").exists():
                run_step(worker, step, np.load(path), counters, rng)
                path.unlink()
            else:
                time.sleep(0.001)


class Scheduler:
    """Issues random operations. It runs its own steps if `launch` is set."""

    def __init__(self, pool, launch, directory, counters, rng, peer):
        self.peer = peer
        self.pool, self.directory, self.counters, self.rng = pool, directory, counters, rng
        self.worker = (
            attach_worker(pool, launch, SHARED_WORKER_MAX_SEQUENCES + 1) if launch else None
        )
        self.allowed_errors = {
            None: f"{WORKER_DIED}|{LAUNCH_INTERRUPTED}",
            "daemon": LAUNCH_INTERRUPTED,
            "worker": "(?!)",
        }[launch]
        self.tokens = {}  # Maps each sequence to its acknowledged token ids.

    def run_actions(self):
        actions = [self.decode_tokens] * 6 + [self.admit_prompt, self.release_sequence] * 2
        actions += [
            self.fork_sequence,
            self.pop_tokens,
            self.write_rows,
            self.verify_rows,
            self.verify_rows,
            self.write_large_journal_record,
        ]
        while not self.counters["quit"]:
            seq = self.rng.choice(list(self.tokens)) if self.tokens else None
            is_over_limit = len(self.tokens) > 3 or (
                seq and len(self.tokens[seq]) > MAX_SEQUENCE_TOKENS
            )
            action = (
                self.release_sequence
                if is_over_limit
                else self.rng.choice(actions)
                if seq
                else self.admit_prompt
            )
            with self.counters.record_iteration():
                try:
                    action(seq)
                except kvkeep.OutOfPages:
                    time.sleep(0.001)
        for seq in self.tokens:
            self.verify_rows(seq)

    def generate_tokens(self, max_count):
        return [self.rng.randrange(2) for _ in range(self.rng.randint(1, max_count))]

    def verify_rows(self, seq):
        expected = compute_rows(self.tokens[seq])
        for layer in range(LAYERS):
            stored_rows = np.array([np.asarray(part) for part in seq.read(layer)])
            assert stored_rows.shape[1] == len(self.tokens[seq]), (
                f"read {stored_rows.shape[1]} rows, expected {len(self.tokens[seq])}"
            )
            assert np.array_equal(stored_rows, expected[:, layer]), (
                f"wrong bytes for {self.tokens[seq]}"
            )
        self.counters.increment_counter("checked_rows", len(self.tokens[seq]))

    def admit_prompt(self, _):
        prompt = [self.rng.randrange(8)] * self.rng.randrange(16) + self.generate_tokens(12)
        source = {"peer": self.peer} if self.peer and self.rng.random() < 0.5 else {}
        if self.rng.random() < 0.3:
            self.pool.prefetch(prompt, scope="soak", **source)
        seq = self.pool.admit(prompt, scope="soak", **source)
        self.tokens[seq] = prompt[: seq.cached_tokens]
        self.counters.increment_counter("hit_tokens", seq.cached_tokens)
        self.verify_rows(seq)
        with contextlib.suppress(kvkeep.OutOfPages):
            self.execute_step({seq: prompt[seq.cached_tokens :]})
        if self.tokens.get(seq, prompt) != prompt:  # The prompt determines the next token ids.
            self.release_sequence(seq)

    def decode_tokens(self, _):
        self.execute_step({seq: self.generate_tokens(2) for seq in self.tokens})

    def fork_sequence(self, seq):
        length = self.rng.randint(0, len(self.tokens[seq]))
        self.tokens[seq.fork(length)] = self.tokens[seq][:length]

    def pop_tokens(self, seq):
        count = self.rng.randint(0, min(len(self.tokens[seq]), 6))
        seq.pop(count)  # Unlike truncate, pop is not idempotent, so a duplicate is detected.
        self.tokens[seq] = self.tokens[seq][: len(self.tokens[seq]) - count]

    def write_rows(self, seq):
        new_tokens = self.generate_tokens(9)
        seq.write(
            *compute_rows(self.tokens[seq] + new_tokens)[:, :, -len(new_tokens) :], ids=new_tokens
        )
        self.tokens[seq] = self.tokens[seq] + new_tokens

    def release_sequence(self, seq):
        self.verify_rows(seq)
        seq.release()
        del self.tokens[seq]

    def write_large_journal_record(self, _):
        """Writes a large journal record, so that kills coincide with journal compaction."""
        self.pool.admit(np.arange(self.pool.max_tokens), scope="bulk").release()

    def start_step(self, new_tokens):
        """Starts a step for `new_tokens`, and returns it, or None if no worker is available."""
        rows = [
            compute_rows(self.tokens[seq] + ids)[:, :, -len(ids) :]
            for seq, ids in new_tokens.items()
        ]
        rows = np.concatenate(rows, axis=2)
        counts = {seq: len(ids) for seq, ids in new_tokens.items()}
        if self.worker:
            step = self.pool.step(counts)
            run_step(self.worker, step, rows, self.counters, self.rng)
            return step
        shared_worker_ids = [
            worker.id
            for worker in self.pool.workers()
            if worker.max_sequences == SHARED_WORKER_MAX_SEQUENCES
        ]
        try:
            step = (
                self.pool.step(counts, [self.rng.choice(shared_worker_ids)])
                if shared_worker_ids
                else None
            )
        except kvkeep.Error as error:
            if isinstance(error, kvkeep.OutOfPages):
                raise
            return assert_error_matches(error, WORKER_DIED)
        if step:
            np.save(temporary_path := self.directory / f"{step.id}.new.npy", rows)
            temporary_path.rename(self.directory / f"{step.id}.npy")
        return step

    def commit_step(self, step, new_tokens):
        try:
            step.commit(new_tokens)
        except kvkeep.Error as error:
            assert_error_matches(error, self.allowed_errors)

    def execute_step(self, new_tokens):
        if (step := self.start_step(new_tokens)) is None:
            return
        self.counters.increment_counter("steps")
        commits_early = self.rng.random() < 0.5
        if commits_early:
            self.commit_step(step, new_tokens)
        try:
            step.wait(timeout=0.03)
        except kvkeep.Error as error:
            # Release the pages while a stopped worker may still be about to write to them.
            assert_error_matches(error, "has not finished")
            self.counters.increment_counter("abandoned_steps")
            for seq in new_tokens:
                seq.release()
                del self.tokens[seq]
            return
        if not commits_early:
            self.commit_step(step, new_tokens)
        failures = self.pool.take_failures()
        for cause in failures.values():
            assert_error_matches(cause, self.allowed_errors)
        self.counters.increment_counter("failed_steps", step.id in failures)
        for seq, ids in new_tokens.items():
            if step.id in failures:
                seq.truncate(len(self.tokens[seq]))
            else:
                self.tokens[seq] = self.tokens[seq] + ids


def main(directory, name, seed):
    role, launch = name.split("-")[:2]
    client = kvkeep.connect(timeout=CALL_TIMEOUT_SECONDS, lease=LEASE_SECONDS)
    counters, rng = Counters(directory, name), random.Random(seed)
    arguments = (client.pool("soak"), launch if role != "scheduler" else None, Path(directory))
    if role == "worker":
        run_worker_loop(*arguments, counters, rng)
        return
    if role == "sender":
        Scheduler(*arguments, counters, rng, peer=None).run_actions()
        return
    # No other client uses the pool `name`, so the soak process can detect page reclamation.
    private_pool = client.pool(name)
    private_sequence = private_pool.admit(PRIVATE_PROMPT, scope="soak")
    private_sequence.write(*compute_rows(PRIVATE_PROMPT)[:, :, private_sequence.cached_tokens :])
    if role == "lease":
        _private_worker = private_pool.attach()
        assert private_pool.allocate_pages(1)
        LeaseClient(client.pool("leased"), counters, rng).run_requests()
        return
    Scheduler(*arguments, counters, rng, peer="a").run_actions()


if __name__ == "__main__":
    main(*sys.argv[1:])
