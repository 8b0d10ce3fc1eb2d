"""Times transformers' `generate` with its own cache and with a pool."""

import statistics
import time

import torch
import transformers

import kvkeep.transformers
from kvkeep.transformers.cache import CACHE_NAME


def measure_seconds(function, *arguments, **keywords):
    torch.cuda.synchronize()
    begin = time.perf_counter()
    result = function(*arguments, **keywords)
    torch.cuda.synchronize()
    return time.perf_counter() - begin, result


class TokenTimer(transformers.StoppingCriteria):
    def __init__(self):
        self.times = []

    def __call__(self, input_ids, scores, **kwargs):
        torch.cuda.synchronize()
        self.times.append(time.perf_counter())
        return torch.zeros(len(input_ids), dtype=torch.bool, device=input_ids.device)


def time_generation(model, inputs, beams):
    """Returns (ms to the first token, median ms for each later token, first logits)."""
    timer = TokenTimer()
    torch.cuda.synchronize()
    begin = time.perf_counter()
    output = model.generate(
        **inputs,
        **{"max_new_tokens": 16, "do_sample": False, "num_beams": beams, "pad_token_id": 0},
        **{"output_logits": True, "return_dict_in_generate": True},
        stopping_criteria=[timer],
    )
    later_ms = statistics.median(torch.tensor(timer.times, dtype=torch.float64).diff().tolist())
    return (timer.times[0] - begin) * 1e3, later_ms * 1e3, output.logits[0]


def compare_caches(model_directory, pool, prompt_tokens, rounds):
    config = transformers.AutoConfig.from_pretrained(model_directory, initializer_range=0.005)
    with torch.device(pool.info.devices[0]):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()
    adapter = kvkeep.transformers.attach(model, pool)
    results = {
        "scope, ms": 1e3 * statistics.median(measure_seconds(adapter.scope)[0] for _ in range(5))
    }
    cases = {
        "1 short prompt": ([100], 1),
        "1 long prompt": ([prompt_tokens], 1),
        "16 padded prompts": ([prompt_tokens * (i + 1) // 80 for i in range(16)], 1),
        "4 beams": ([prompt_tokens * 2 // 5], 4),
    }
    for name, (lengths, beams) in cases.items():
        ids = torch.randint(1, config.vocab_size, (len(lengths), max(lengths)))
        mask = torch.arange(max(lengths), 0, -1) <= torch.tensor(lengths)[:, None]
        inputs = {
            "input_ids": (ids * mask).to(model.device),
            "attention_mask": mask.to(model.device).long(),
        }
        runs, logits = {"own": [], "cold": [], "warm": []}, {}
        # Round 0 is a warm-up. Short prompts are host-bound and noisy, so they run 3x the rounds.
        for _ in range(1 + rounds * (3 if max(lengths) < 1000 else 1)):
            pool.clear()
            baseline_inputs = {**inputs, CACHE_NAME: transformers.DynamicCache(config=config)}
            for variant, variant_inputs in (
                ("own", baseline_inputs),
                ("cold", inputs),
                ("warm", inputs),
            ):
                *times, logits[variant] = time_generation(model, variant_inputs, beams)
                runs[variant].append(times)
                assert (logits[variant] - logits["own"]).norm() < 0.1 * logits["own"].norm(), name
        for variant, times in runs.items():
            first_ms, later_ms = map(statistics.median, zip(*times[1:], strict=True))
            results[f"{name}, {variant}: first token and each later, ms"] = [first_ms, later_ms]
    adapter.detach()
    return results
