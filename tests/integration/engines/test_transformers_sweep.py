"""Runs the checks of `causal_lm_sweep.py` on one model type of each architecture."""

import pytest

from support.engines.causal_lm_sweep import check_model_type
from support.engines.tiny_causal_lms import list_model_types
from support.engines.transformers_adapter import on_cpu

EXPECTED_OUTCOMES = {
    "correct": "gpt2 opt roberta bart mistral qwen3_moe llama4_text deepseek_v2 modernbert-decoder "
    "hrm_text",
    "bypassed": "moshi whisper",
    "rejected": "bloom mamba2 qwen3_next lfm2 gemma3n_text doge diffllama recurrent_gemma",
}


@on_cpu
@pytest.mark.parametrize(
    ("model_type", "expected"),
    [(name, kind) for kind, names in EXPECTED_OUTCOMES.items() for name in names.split()],
)
def test_model_type_has_expected_outcome(daemon, client, monkeypatch, model_type, expected):
    if model_type not in list_model_types():
        pytest.skip(f"this release of transformers has no {model_type}")
    monkeypatch.setenv("KVKEEP_RUNTIME_DIR", str(daemon.runtime_dir))
    outcome = check_model_type(model_type, client)
    assert outcome.kind == expected, outcome.detail
