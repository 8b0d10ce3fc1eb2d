"""The wrappers of an attached model's `generate_batch` and `init_continuous_batching` methods.

transformers' continuous batching requires its own paged cache, so this module runs the requests
itself, in padded batches of similar lengths on a `PoolCache`.
"""

import functools
import inspect
import itertools
import time
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from transformers.utils.logging import tqdm

from kvkeep.transformers.attachment import Attachment
from kvkeep.transformers.cache import CACHE_NAME, PoolCache
from kvkeep.transformers.generation import Generation

# These limits of one padded batch bound the activation memory of its prefill.
_MAX_BATCH_ROWS = 256
_MAX_BATCH_TOKENS = 32768

_miss_reason = ContextVar("miss_reason", default="a ContinuousBatchingManager has its own cache")


def init_continuous_batching(
    model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Returns transformers' manager, whose requests bypass the pool and count as misses."""
    manager = original(*args, **kwargs)
    if "add_request" not in vars(manager):
        add_request = manager.add_request

        @functools.wraps(add_request)
        def count_request(input_ids: list[int], *arguments: Any, **keywords: Any) -> Any:
            if model._kvkeep is not None:
                model._kvkeep.connection.record_miss(_miss_reason.get(), [len(input_ids)])
            return add_request(input_ids, *arguments, **keywords)

        manager.add_request = count_request
    return manager


def generate_batch(model: Any, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Runs the requests on the pool, or calls `original` if the pool cannot serve them."""
    attachment: Attachment | None = model._kvkeep
    if attachment is None:
        return original(*args, **kwargs)
    arguments = inspect.signature(original).bind(*args, **kwargs).arguments
    job = _BatchJob(attachment, {**arguments, **arguments.get("kwargs", {})})
    reason = job.find_bypass_reason()
    if reason is None:
        return job.run_requests()
    token = _miss_reason.set(reason)
    try:
        return original(*args, **kwargs)
    finally:
        _miss_reason.reset(token)


class _BatchJob:
    """One `generate_batch` call. It interprets its arguments as transformers does."""

    def __init__(self, attachment: Attachment, arguments: dict[str, Any]) -> None:
        self._attachment, self._model = attachment, attachment.runner.model
        self._arguments = arguments
        config = self._config = arguments.get("generation_config") or self._model.generation_config
        self._batching_config = arguments.get("continuous_batching_config") or getattr(
            config, "continuous_batching_config", None
        )
        self._max_new_tokens = arguments.get("max_new_tokens")
        if self._max_new_tokens is None:
            self._max_new_tokens = config.max_new_tokens
        eos = config.eos_token_id
        self._eos_ids = set(eos) if isinstance(eos, list | tuple) else {eos}
        self._processors = self._model._get_logits_processor(config)

    def find_bypass_reason(self) -> str | None:
        if self._arguments.get("persistent_manager"):
            return "generate_batch was given persistent_manager"
        if not all(map(len, self._arguments["inputs"])) or self._max_new_tokens == 0:
            return "generate_batch was given an empty prompt, or max_new_tokens=0"
        if self._max_new_tokens is None and self._config.eos_token_id in (None, -1):
            return "generate_batch has neither max_new_tokens nor eos_token_id"
        if getattr(self._model, "_device_mesh", None) is not None:
            return "generate_batch runs on several ranks"
        # By default, transformers drops the processors that read earlier tokens.
        drops_processors = self._get_batching_option("drop_unsupported_processors", True)
        for processor in self._processors:
            is_supported = getattr(processor, "supports_continuous_batching", None)
            if is_supported is None or not (is_supported or drops_processors):
                return f"generate_batch uses {type(processor).__name__}"
        return None

    @torch.no_grad()
    def run_requests(self) -> dict[str, Any]:
        from transformers.generation.continuous_batching.requests import GenerationOutput

        self._model.eval()
        if (seed := self._get_batching_option("seed", None)) is not None:
            torch.manual_seed(seed)
        child_count = (self._config.num_return_sequences or 1) - 1
        suffixes = [*(f"__child#{child}" for child in range(child_count)), ""]
        requests = [
            GenerationOutput(f"req_{index}{suffix}", list(prompt))
            for index, prompt in enumerate(self._arguments["inputs"])
            for suffix in suffixes
        ]
        show_progress = self._arguments.get("progress_bar", False)
        progress = tqdm(total=len(requests), unit="request") if show_progress else None
        try:
            for batch in self._split_into_batches(requests):
                self._run_batch(batch)
                if progress is not None:
                    progress.update(len(batch))
        finally:
            if progress is not None:
                progress.close()
        return {request.request_id: request for request in requests}

    def _get_batching_option(self, name: str, default: Any) -> Any:
        return getattr(self._batching_config, name, default)

    def _split_into_batches(self, requests: list[Any]) -> Iterator[list[Any]]:
        max_rows = self._get_batching_option("max_requests_per_batch", None) or _MAX_BATCH_ROWS
        max_tokens = self._get_batching_option("max_batch_tokens", None) or _MAX_BATCH_TOKENS
        remaining = sorted(requests, key=lambda request: -len(request.prompt_ids))
        while remaining:
            row_count = max(1, min(max_rows, max_tokens // len(remaining[0].prompt_ids)))
            yield remaining[:row_count]
            del remaining[:row_count]

    def _run_batch(self, requests: list[Any]) -> None:
        cache = self._attachment.create_cache()
        cache.is_implicit = True
        with Generation(self._attachment, cache, 0, has_callbacks=False) as generation:
            try:
                generation.run_decode_loop(lambda: self._decode_batch(requests, cache))
            finally:
                cache.reset()
            if generation.needs_replay:
                prompts = _pad_rows([x.prompt_ids for x in requests], "left")
                outputs = _pad_rows([x.generated_tokens[:-1] for x in requests], "right")
                ids, mask = (torch.cat(x, 1) for x in zip(prompts, outputs, strict=True))
                generation.replay_output(ids.numpy(), mask.bool().numpy())

    def _decode_batch(self, requests: list[Any], cache: PoolCache) -> None:
        from transformers.generation.continuous_batching.requests import RequestStatus

        model, start_time = self._model, time.perf_counter()
        ids, mask = _pad_rows([request.prompt_ids for request in requests], "left")
        ids, mask = ids.to(model.device), mask.to(model.device)
        options = {CACHE_NAME: cache, "use_cache": True}
        if model._supports_logits_to_keep():
            options["logits_to_keep"] = 1
        for token_count in itertools.count(1):
            positions = (mask.cumsum(1)[:, -ids.shape[1] :] - 1).clamp(min=0)
            output = model(input_ids=ids, attention_mask=mask, position_ids=positions, **options)
            tokens = self._sample_tokens(requests, ids[:, -1], output.logits[:, -1].float())
            running_rows = []
            for row, request in enumerate(requests):
                is_eos = request.generated_tokens[-1] in self._eos_ids
                if is_eos or token_count == self._max_new_tokens:
                    request.status = RequestStatus.FINISHED
                    request.lifespan = start_time, time.perf_counter()
                else:
                    running_rows.append(row)
            if not running_rows:
                return
            if len(running_rows) < len(requests):
                cache.batch_select_indices(torch.tensor(running_rows))
                requests = [requests[row] for row in running_rows]
                tokens, mask = tokens[running_rows], mask[running_rows]
            ids, mask = tokens, torch.cat([mask, torch.ones_like(tokens)], 1)

    def _sample_tokens(
        self, requests: list[Any], last_ids: torch.Tensor, scores: torch.Tensor
    ) -> torch.Tensor:
        """Appends a token to each request, and returns the tokens with shape [rows, 1]."""
        for processor in self._processors:
            if processor.supports_continuous_batching:
                scores = processor(last_ids, scores)
        if self._config.do_sample:
            tokens = torch.multinomial(scores.softmax(1), 1)
        else:
            tokens = scores.argmax(1, keepdim=True)
        for request, token in zip(requests, tokens[:, 0].tolist(), strict=True):
            request.generated_tokens.append(token)
            if self._arguments.get("record_timestamps"):
                request.timestamps = request.timestamps or []
                request.timestamps.append(time.perf_counter())
        if self._get_batching_option("return_logprobs", False):
            logprobs = scores.log_softmax(1).gather(1, tokens)[:, 0].tolist()
            for request, logprob in zip(requests, logprobs, strict=True):
                request.logprobs.append(logprob)
        return tokens


def _pad_rows(rows: list[list[int]], side: str) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the padded token ids and their attention mask, on the CPU."""
    tensors = [torch.tensor(row, dtype=torch.int64, device="cpu") for row in rows]
    pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True, padding_side=side)
    return pad(tensors), pad([torch.ones_like(tensor) for tensor in tensors])
