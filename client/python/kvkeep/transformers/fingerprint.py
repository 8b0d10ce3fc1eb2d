"""Computes a model's scope from everything but the tokens that determines its keys and values."""

import hashlib
import json
import operator
from typing import Any

import torch

from kvkeep._weight_samples import WeightSamples
from kvkeep.scope import weights_digest
from kvkeep.transformers.code_digest import SCALAR_TYPES, describe_code
from kvkeep.transformers.misses import MODEL_CHANGED
from kvkeep.transformers.rope import RopeScaling

# These config keys do not affect the keys and values.
_IGNORED_CONFIG_KEYS = ("_name_or_path", "architectures", "use_cache")
# Module fields with these suffixes are metadata that loading or running the model sets.
_IGNORED_FIELD_SUFFIXES = ("name_or_path", "max_seq_len_cached", "warnings_issued", "hf_device_map")
_BASE_MODULE_FIELDS = frozenset(vars(torch.nn.Module()))
_PEFT_STATE_FIELDS = ("_active_adapter", "_disable_adapters", "merged_adapters", "scaling")


class ModelFingerprint:
    """The scope of a model at the time of construction, which reads every byte of its weights.

    With `monitor`, `get_current_scope` also detects replaced tensors, new hooks and dense writes
    that PyTorch's version counters do not record.

    Attributes:
        scope: The scope, or None if the keys and values depend on state that no digest covers.
        unshared_reason: The reason why `scope` is None.
        code_digest: A digest of the config and the Python code, without weights and module fields.
        module_names: The Python modules that define the `forward` methods of the model.
    """

    def __init__(self, model: Any, rope: RopeScaling, tenant: str, monitor: bool) -> None:
        self._model, self._modules = model, dict(model.named_modules())
        self.scope: str | None = None
        self.module_names = {
            base.__module__
            for module_class in set(map(type, self._modules.values()))
            for base in module_class.__mro__
            if "forward" in vars(base) and not base.__module__.startswith(("torch.", "__main__"))
        }
        self.code_digest = ""
        self.unshared_reason = _find_unshared_reason(model, self._modules)
        if self.unshared_reason:
            return
        tensors = _collect_tensors(model, self._modules, rope)
        self._versioned_tensors = [x for x in tensors.values() if not x.is_inference()]
        self._peft_fields = [vars(x) for x in self._modules.values() if _is_peft_module(x)]
        self._version = self._read_version()
        digest = weights_digest(tensors.items(), self._describe_settings)
        self.scope = f"transformers@{digest}/{tenant}"
        self._monitor = _ModelMonitor(self._modules, tensors, rope) if monitor else None

    def get_current_scope(self) -> str | None:
        """Returns `scope`, which becomes None once a check without a digest detects a change."""
        if self.scope and (
            self._read_version() != self._version or (self._monitor and self._monitor.has_changed())
        ):
            self.scope, self.unshared_reason = None, MODEL_CHANGED
        return self.scope

    def _read_version(self) -> object:
        return (
            self._model.training,
            [x._version for x in self._versioned_tensors],
            repr([list(map(fields.get, _PEFT_STATE_FIELDS)) for fields in self._peft_fields]),
        )

    def _describe_settings(self) -> object:
        """Sets `code_digest`, and returns all inputs of the scope other than the tensors."""
        device, config = self._model.device.type, self._model.config
        text_config = config.get_text_config(decoder=True)
        has_softcap = bool(getattr(text_config, "attn_logit_softcapping", None))
        code = {
            "config": _filter_config(config.to_dict()),
            "code": describe_code(set(map(type, self._modules.values())), self.module_names),
            "ignores_softcap": has_softcap and text_config._attn_implementation == "sdpa",
        }
        text = json.dumps(code, sort_keys=True, default=str)
        self.code_digest = hashlib.sha256(text.encode()).hexdigest()
        return {
            "code": self.code_digest,
            "autocast": torch.is_autocast_enabled(device) and str(torch.get_autocast_dtype(device)),
            "modules": [
                [name, type(module).__name__, _collect_fields(module)]
                for name, module in self._modules.items()
            ],
        }


class _ModelMonitor:
    """Detects replaced tensors and modules, new hooks, and writes that change a sampled element."""

    def __init__(
        self, modules: dict[str, Any], tensors: dict[str, torch.Tensor], rope: RopeScaling
    ) -> None:
        self._samples = WeightSamples(tensors.values())
        tensor_ids = set(map(id, tensors.values()))
        entries = [
            (table, name, value)
            for module in modules.values()
            for table in (module._parameters, module._buffers, module._modules)
            for name, value in table.items()
            if table is module._modules
            or (id(value) in tensor_ids and not rope.is_derived_buffer(name))
        ]
        self._tables, self._names, self._values = zip(*entries, strict=True)
        self._hook_tables = _get_hook_tables(modules)

    def has_changed(self) -> bool:
        current_values = map(dict.get, self._tables, self._names)
        return (
            any(map(operator.is_not, current_values, self._values))
            or _has_custom_hook(self._hook_tables)
            or self._samples.have_changed()
        )


def _collect_tensors(
    model: Any, modules: dict[str, Any], rope: RopeScaling
) -> dict[str, torch.Tensor]:
    """Returns the parameters and buffers of `model`, including the non-persistent buffers."""
    state = model.state_dict(keep_vars=True)
    tensors = {name: x for name, x in state.items() if isinstance(x, torch.Tensor)}
    for prefix, module in modules.items():
        for name in sorted(module._non_persistent_buffers_set):
            buffer = module._buffers.get(name)
            if buffer is not None and not rope.is_derived_buffer(name):
                tensors[f"{prefix}.{name}"] = buffer
    return tensors


def _find_unshared_reason(model: Any, modules: dict[str, Any]) -> str | None:
    if any(module.training for module in modules.values()):
        return "the model is in training mode"
    for module in modules.values():
        # The adapter wraps the model's `forward`, and accelerate's wrapper only moves tensors.
        if "forward" in vars(module) and module is not model and not hasattr(module, "_hf_hook"):
            return f"a {type(module).__name__} instance overrides forward"
    return "the model has a forward hook" if _has_custom_hook(_get_hook_tables(modules)) else None


def _get_hook_tables(modules: dict[str, Any]) -> list[dict[int, Any]]:
    torch_module = torch.nn.modules.module
    tables = [torch_module._global_forward_pre_hooks, torch_module._global_forward_hooks]
    for module in modules.values():
        tables += module._forward_pre_hooks, module._forward_hooks
    return tables


def _has_custom_hook(tables: list[dict[int, Any]]) -> bool:
    """Returns whether `tables` has a hook other than transformers' output-recording hooks."""
    return any(
        not getattr(hook, "__module__", "").startswith("transformers.")
        for table in filter(None, tables)
        for hook in table.values()
    )


def _filter_config(config: dict[str, Any]) -> dict[str, Any]:
    return {
        str(key): _filter_config(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key not in _IGNORED_CONFIG_KEYS
    }


def _is_peft_module(module: torch.nn.Module) -> bool:
    return type(module).__module__.startswith("peft.")


def _collect_fields(module: torch.nn.Module) -> dict[str, Any]:
    """Returns the JSON-valued fields of `module`. Includes private fields only for a PEFT layer."""
    fields, include_private = vars(module), _is_peft_module(module)
    return {
        name: fields[name]
        for name in fields.keys() - _BASE_MODULE_FIELDS
        if (include_private or name[0] != "_")
        and not name.endswith(_IGNORED_FIELD_SUFFIXES)
        and _is_json_value(fields[name])
    }


def _is_json_value(value: object) -> bool:
    if isinstance(value, SCALAR_TYPES):
        return True
    if isinstance(value, dict):
        return all(isinstance(key, str) and _is_json_value(x) for key, x in value.items())
    return isinstance(value, list | tuple) and all(map(_is_json_value, value))
