"""Kills vLLM replicas and the daemon's server at random while two replicas replay a trace.

A request whose replica is killed is resent with its partial answer, to whichever replica is free.
The daemon is also restarted once. Every token and logprob is then compared with plain vLLM's, and
the pool must have no leaked page. The seed determines the faults, but not their timing.
"""

import argparse
import collections
import contextlib
import itertools
import random
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from soak.deployment import kill_server
from support.daemon.process import replace_server
from support.paths import ROOT
from support.serving.launcher import Launcher, get_pool
from support.serving.models import MODELS, prepare_model
from support.serving.replica import START_TIMEOUT_SECONDS, ReplicaExitedError, Request, Response
from support.serving.traces import AGENT_TRACE_PATH, read_requests
from support.waiting import wait_until

REPLICA_COUNT, BATCH_SIZE = 2, 4
INPUT_DIVISOR, OUTPUT_DIVISOR = 256, 16
MAX_REQUEST = (960, 48)
# The pool is smaller than two batches of the longest requests, so the replicas compete for pages.
POOL_TOKENS, HOST_TOKENS = 6144, 16384
SPARE_PAGE_COUNT = 4  # The pages that an idle replica keeps of a pool of that size.
# On the CPU, float32 rounding depends on the batch. On a GPU, vLLM's kernels are batch-invariant.
LOGPROB_TOLERANCE = 2e-3


@dataclass
class Job:
    """A request, and the parts of its answer that one or more replicas have generated."""

    request: Request
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)

    def get_remaining_request(self):
        remaining_count = self.request.output_token_count - len(self.tokens)
        return Request(self.request.prompt + self.tokens, remaining_count)


class JobQueue:
    """The trace's requests in a cycle, preceded by the jobs that a kill interrupted."""

    def __init__(self, requests):
        self._requests, self._interrupted_jobs = itertools.cycle(requests), collections.deque()
        self._lock = threading.Lock()
        self.jobs, self.totals = [], collections.Counter()
        self.is_closed = False

    def take_jobs(self):
        with self._lock:
            while len(self._interrupted_jobs) < BATCH_SIZE:
                self.jobs.append(Job(next(self._requests)))
                self._interrupted_jobs.append(self.jobs[-1])
            return [self._interrupted_jobs.popleft() for _ in range(BATCH_SIZE)]

    def return_job(self, job, response):
        with self._lock:
            if response.tokens:
                self.totals["prompt tokens"] += len(job.request.prompt) + len(job.tokens)
                self.totals["cached prompt tokens"] += response.cached_token_count
                self.totals["resumed answers"] += bool(job.tokens)
            job.tokens += response.tokens
            job.logprobs += response.logprobs
            if len(job.tokens) < job.request.output_token_count:
                self._interrupted_jobs.append(job)


class ReplicaSupervisor:
    """Keeps one replica busy with jobs, and starts a new one whenever it is killed."""

    def __init__(self, start_replica, queue):
        self._start_replica, self._queue = start_replica, queue
        self._lock = threading.Lock()
        self._replica = start_replica()
        self.step_count = 0  # The number of steps of the current replica.

    def kill_replica(self, should_restart=True):
        with self._lock:
            if self._replica:
                self._replica.kill()
            self._replica = self._start_replica() if should_restart else None
            self.step_count = 0

    def _serve_jobs(self, replica):
        replica.wait_until_ready()
        jobs = self._queue.take_jobs()
        requests = [job.get_remaining_request() for job in jobs]
        responses = [Response() for _ in jobs]
        try:
            for _ in replica.stream_responses(requests, responses, with_logprobs=True):
                with self._lock:
                    self.step_count += replica is self._replica
        finally:
            for job, response in zip(jobs, responses, strict=True):
                self._queue.return_job(job, response)

    def serve_jobs_until_closed(self):
        while (replica := self._replica) and not self._queue.is_closed:
            try:
                self._serve_jobs(replica)
            except ReplicaExitedError:
                with self._lock:
                    if replica is self._replica:  # The replica exited without being killed.
                        raise


def inject_faults(daemon, supervisors, futures, kill_count, rng):
    """Returns the number of faults of each kind."""

    def wait_for_steps(candidates, step_count):
        targets = [(candidate, candidate.step_count + step_count) for candidate in candidates]

        def has_progressed():
            for future in filter(lambda future: future.done(), futures):
                future.result()
            return any(supervisor.step_count >= target for supervisor, target in targets)

        wait_until(has_progressed, START_TIMEOUT_SECONDS)

    faults = rng.choices(["replica kills", "server kills"], k=kill_count)
    faults.insert(kill_count // 2, "restarts")
    for fault in faults:
        victim = rng.choice(supervisors)
        # Most kills of a replica interrupt its generation. The others may interrupt its startup.
        waits_for_victim = fault == "replica kills" and rng.random() < 0.85
        wait_for_steps([victim] if waits_for_victim else supervisors, rng.randint(1, 100))
        time.sleep(rng.uniform(0, 0.02))
        if fault == "replica kills":
            victim.kill_replica()
        elif fault == "server kills":
            kill_server(daemon)
        else:
            replace_server(daemon, "restart")
    for supervisor in supervisors:
        wait_for_steps([supervisor], 50)
    return collections.Counter(faults)


def check_pages_in_use(pool, max_page_count):
    """Waits until at most `max_page_count` pages are neither free nor cached."""

    def is_within_limit():
        stats = pool.stats()
        return stats.capacity - stats.free - stats.cached <= max_page_count

    with contextlib.suppress(AssertionError):
        wait_until(is_within_limit)
    assert is_within_limit(), f"expected at most {max_page_count} pages in use: {pool.stats()}"


def check_no_page_leaked(pool, supervisors):
    """Checks the pool while the replicas are idle, and again after killing them."""
    capacity = pool.stats().capacity
    check_pages_in_use(pool, REPLICA_COUNT * SPARE_PAGE_COUNT)
    for supervisor in supervisors:
        supervisor.kill_replica(should_restart=False)
    check_pages_in_use(pool, 0)
    pages = set(pool.allocate_pages(capacity))
    assert len(pages) == capacity, f"allocated {len(pages)} distinct pages of {capacity}"


def verify_answers(jobs, plain_replica):
    """Returns the totals of a comparison of each job's tokens with those of `plain_replica`."""
    totals, max_difference = collections.Counter(), 0
    jobs = [job for job in jobs if job.tokens]
    requests = [Request(job.request.prompt, len(job.tokens)) for job in jobs]
    responses = plain_replica.generate_responses(requests, concurrency=16, with_logprobs=True)
    for index, (job, expected) in enumerate(zip(jobs, responses, strict=True)):
        for position, token in enumerate(job.tokens):
            difference = abs(job.logprobs[position] - expected.logprobs[position])
            assert difference <= LOGPROB_TOLERANCE, (
                f"request {index}, position {position}: token {token} has logprob "
                f"{job.logprobs[position]}, expected token {expected.tokens[position]} with "
                f"{expected.logprobs[position]}"
            )
            max_difference = max(max_difference, difference)
            if token != expected.tokens[position]:  # Two tokens are equally likely.
                totals["answers that diverged at a tie"] += 1
                break
            totals["equal tokens"] += 1
    return {"requests": len(jobs), "max logprob difference": max_difference, **totals}


def run_soak(options):
    launcher = Launcher(options.device, options.log_directory)
    model_name = "tiny" if options.device == "cpu" else "dense"
    model, arguments = MODELS[model_name], prepare_model(launcher, model_name)
    arguments |= {"max_model_len": 1024, "max_num_seqs": 16, "enforce_eager": True}
    if options.device != "cpu":
        arguments["environment"] = {"VLLM_BATCH_INVARIANT": "1"}
    pool_bytes, host_bytes = POOL_TOKENS * model.token_bytes, HOST_TOKENS * model.token_bytes
    vocabulary_size = model.config["vocab_size"]
    queue = JobQueue(
        read_requests(options.trace, vocabulary_size, INPUT_DIVISOR, OUTPUT_DIVISOR, MAX_REQUEST)
    )
    with launcher.start_daemon("soak") as daemon, ThreadPoolExecutor() as executor:
        numbers = itertools.count()

        def start_replica():
            return launcher.start_pool_replica(
                f"replica{next(numbers)}", daemon, pool_bytes, host_bytes, **arguments
            )

        supervisors = [ReplicaSupervisor(start_replica, queue) for _ in range(REPLICA_COUNT)]
        futures = [executor.submit(each.serve_jobs_until_closed) for each in supervisors]
        try:
            rng = random.Random(options.seed)
            faults = inject_faults(daemon, supervisors, futures, options.kills, rng)
            queue.is_closed = True
            for future in futures:
                future.result()
            with daemon.connect() as client:
                check_no_page_leaked(get_pool(client), supervisors)
        finally:
            for supervisor in supervisors:
                supervisor.kill_replica(should_restart=False)
    assert queue.totals["cached prompt tokens"] > 0, "no request had a cache hit"
    with launcher.start_plain_replica("plain", 16 * pool_bytes, **arguments) as plain_replica:
        return {**faults, **queue.totals, **verify_answers(queue.jobs, plain_replica)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--device", choices=["cpu", "cuda:0"], default="cpu")
    parser.add_argument("--trace", type=Path, default=AGENT_TRACE_PATH)
    parser.add_argument("--log-directory", type=Path, default=ROOT / "build" / "replica-soak-logs")
    options = parser.parse_args()
    if not options.trace.exists():
        return f"--trace is {options.trace}, which does not exist"
    print(f"seed {options.seed}", flush=True)
    for name, value in run_soak(options).items():
        print(f"{value:12.6g}  {name}")
    return 0


if __name__ == "__main__":
    sys.exit(main())
