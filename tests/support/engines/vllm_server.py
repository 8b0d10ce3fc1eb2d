"""Runs `vllm serve` on the CPU, on a loopback port."""

import contextlib
import json
import os
import signal
import socket
import subprocess
import sys
import urllib.error
import urllib.request

from support.engines.vllm_engines import ENGINE_ARGUMENTS, Completion
from support.waiting import wait_until

_TIMEOUT_SECONDS = 600


class Server:
    """A `vllm serve` process, with the keyword `arguments` of `vllm.LLM` as its options."""

    def __init__(self, model, environment=(), **arguments):
        with socket.create_server(("127.0.0.1", 0)) as reserved:
            port = reserved.getsockname()[1]
        command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", str(model)]
        command += [f"--port={port}", "--host=127.0.0.1", "--enable-prompt-tokens-details"]
        for key, value in (ENGINE_ARGUMENTS | arguments).items():
            command += [f"--{key}"] if value is True else [f"--{key}", json.dumps(value).strip('"')]
        self._url = f"http://127.0.0.1:{port}"
        self._process = subprocess.Popen(
            command, env=os.environ | dict(environment), start_new_session=True
        )
        try:
            wait_until(self._is_healthy, _TIMEOUT_SECONDS)
        except BaseException:
            self.kill()
            raise

    def _is_healthy(self):
        assert self._process.poll() is None, f"vLLM exited with status {self._process.returncode}"
        try:
            with urllib.request.urlopen(f"{self._url}/health", timeout=_TIMEOUT_SECONDS):
                return True
        except urllib.error.URLError:
            return False

    def generate(self, prompt, count=8, rank=None):
        """Returns the greedy `Completion` of `prompt`, from the data-parallel `rank` if given."""
        body = {"prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
        body |= {"logprobs": 0, "return_token_ids": True, "return_tokens_as_token_ids": True}
        headers = {"Content-Type": "application/json"}
        if rank is not None:
            headers["X-data-parallel-rank"] = str(rank)
        request = urllib.request.Request(
            f"{self._url}/v1/completions", json.dumps(body).encode(), headers
        )
        with urllib.request.urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
            result = json.load(response)
        (choice,) = result["choices"]
        cached_tokens = (result["usage"]["prompt_tokens_details"] or {}).get("cached_tokens", 0)
        return Completion(cached_tokens, choice["token_ids"], choice["logprobs"]["token_logprobs"])

    def kill(self):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.kill()
