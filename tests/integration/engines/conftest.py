"""Fixtures for transformers and vLLM. They import lazily, because both are optional."""

import importlib.util

import pytest


@pytest.fixture(scope="module", autouse=True)
def vllm_environment(request, tmp_path_factory):
    """Selects the CPU platform for each module that imports vLLM, which selects it only once."""
    name = request.path.stem
    # The copy tests do not import vLLM, and need the GPU that the environment hides.
    imports_vllm = name.startswith("test_vllm_") and name != "test_vllm_copies"
    if not imports_vllm or not importlib.util.find_spec("vllm"):
        yield
        return
    from support.engines.vllm_engines import use_environment

    with use_environment(tmp_path_factory.mktemp("vllm")):
        yield


@pytest.fixture
def model():
    """A small Llama with random weights, on the CPU."""
    from support.engines.language_models import create_small_model

    return create_small_model()


@pytest.fixture
def attach_model(make_pool):
    """Returns a function that attaches a model to `pool`, or to a new pool with `options`."""
    from kvkeep.transformers import attach

    adapters = []

    def attach_to_pool(model, pool=None, tenant="", **options):
        options = {"dtype": model.dtype, "pages": 128, "page_tokens": 16, **options}
        adapters.append(attach(model, pool or make_pool(model.config, **options), tenant=tenant))
        return adapters[-1]

    yield attach_to_pool
    for adapter in adapters:
        adapter.detach()
