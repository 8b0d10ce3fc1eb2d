"""A CPU worker class for vLLM that adds the GPU worker's accesses to the KV cache."""

from vllm.v1.worker.cpu_worker import CPUWorker


class DraftingWorker(CPUWorker):
    """Writes every block during warm-up, and part of a step's KV values in `sample_tokens`."""

    def compile_or_warm_up_model(self):
        for cache in self.model_runner.kv_caches:
            cache.fill_(float("nan"))
        return super().compile_or_warm_up_model()

    def sample_tokens(self, grammar_output):
        # A draft model runs here, so the step's fence must still be pending.
        assert self._pending_fence
        return super().sample_tokens(grammar_output)
