"""A vLLM plugin that adds the load format "seeded": random weights that are equal in every process.

vLLM's "dummy" weights are all close to zero, so the output barely depends on the KV cache.
"""

import zlib

LOAD_FORMAT = "seeded"


def initialize_parameter(name, parameter, standard_deviation):
    import torch

    if parameter.ndim > 1:
        generator = torch.Generator(parameter.device).manual_seed(zlib.crc32(name.encode()))
        parameter.normal_(std=standard_deviation, generator=generator)
        return
    # The decay rates of recurrent layers are small, so that a state depends on early tokens.
    constants = {"A": -0.001, "A_log": -7.0, "bias": 0.0, "dt_bias": 0.0}
    parameter.fill_(constants.get(name.rpartition(".")[2], 1.0))


def register_loader():
    from vllm.model_executor.model_loader import register_model_loader
    from vllm.model_executor.model_loader.dummy_loader import DummyModelLoader

    @register_model_loader(LOAD_FORMAT)
    class SeededLoader(DummyModelLoader):
        def load_weights(self, model, model_config):
            standard_deviation = model_config.hf_text_config.initializer_range
            for name, parameter in model.named_parameters():
                initialize_parameter(name, parameter.data, standard_deviation)
