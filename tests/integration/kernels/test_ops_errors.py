"""Tests that an invalid kvkeep.ops call raises a descriptive error and changes no tensor."""

import ast
import re
from pathlib import Path

import numpy as np
import pytest

import kvkeep
from kvkeep import ops
from support.arrays import each_backend, needs_gpu, torch

TABLE = ops.rope_table([1.0, 0.5], 8)


def make_ones(*shape, writable=True):
    array = np.ones(shape, np.float32)
    array.flags.writeable = writable
    return array


def make_rope_arguments():
    return {"cos_sin": TABLE, "positions": np.array([1, 2])}


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"position": 1}, "unknown keyword argument 'position'"),
        ({"slots": [1, 2]}, "slots must be an array with DLPack, not list"),
        ({"head_dim": 4.0}, "head_dim must be a 32-bit integer, not float"),
        ({"head_dim": 2**40}, "head_dim must be a 32-bit integer"),
        ({"settled": "no"}, "settled must be True or False, not str"),
        ({"k_scale": "1"}, "k_scale must be a number"),
        ({"mrope_axes": [0.5, 1]}, "mrope_axes must be a sequence of integers"),
        ({"stream": -1}, "stream must be a CUDA stream"),
        ({"stream": "default"}, "stream must be a CUDA stream"),
    ],
)
def test_wrong_type_error_names_argument(keywords, message):
    q = make_ones(2, 1, 4)
    with pytest.raises(kvkeep.WrongType, match=message):
        ops.rope_append(q, **make_rope_arguments(), **keywords)
    assert (q == 1).all()


def test_missing_argument_raises_wrong_type():
    with pytest.raises(kvkeep.WrongType, match="latent"):
        ops.mla_rope_append(make_ones(2, 1, 4))


def test_unknown_pairing_is_rejected():
    with pytest.raises(kvkeep.Error, match='"neox"; use "half"'):
        ops.rope_append(make_ones(2, 1, 4), **make_rope_arguments(), pairing="neox")


def test_read_only_array_is_rejected_only_as_output():
    read_only, slots = make_ones(2, 1, 4, writable=False), np.array([0, 1])
    cache = make_ones(1, 2, 1, 4)
    ops.rope_append(
        read_only,
        read_only,
        q_out=make_ones(2, 1, 4),
        key_cache=cache,
        slots=slots,
        **make_rope_arguments(),
    )
    assert (cache != 1).all()
    for name, keywords in [
        ("q", {"q": read_only}),
        ("k", {"k": read_only}),
        ("k", {"k": read_only, "key_cache": cache, "slots": slots, "k_in_place": True}),
        ("qkv", {"qkv": make_ones(2, 3, 4, writable=False), "kv_heads": 1}),
        ("q_out", {"q": make_ones(2, 1, 4), "q_out": read_only}),
    ]:
        with pytest.raises(
            kvkeep.Error, match=f"^{name} is an output of the kernel, but is read-only"
        ):
            ops.rope_append(**keywords, **make_rope_arguments())
    for name, keywords in [("q", {}), ("fused_q", {"fused_q": make_ones(2, 1, 8, writable=False)})]:
        with pytest.raises(kvkeep.Error, match=f"^{name} is an output of the kernel"):
            ops.mla_rope_append(read_only, make_ones(2, 8), **keywords, **make_rope_arguments())


def test_shape_error_reports_actual_shape():
    with pytest.raises(kvkeep.Error, match=r"fp32\[3, 1, 4\]") as caught:
        ops.rope_append(make_ones(2, 1, 4), make_ones(3, 1, 4), **make_rope_arguments())
    assert caught.value.code == "INVALID_ARGUMENT"


@needs_gpu
def test_tensors_on_different_devices_are_rejected():
    with pytest.raises(kvkeep.Error, match="on cpu"):
        ops.rope_append(torch.ones(2, 1, 4, device="cuda"), **make_rope_arguments())


@each_backend
def test_invalid_index_skips_row_and_sets_error_flag(backend):
    q, flag = backend.make_array(make_ones(2, 1, 4), "fp32"), backend.make_array([0], "int32")
    ops.check_error_flag(flag)
    positions = backend.make_array([7, 8], "int32")
    ops.rope_append(
        q, cos_sin=backend.make_array(TABLE, "fp32"), positions=positions, error_flag=flag
    )
    assert (backend.to_numpy(q) == 1).all(axis=(1, 2)).tolist() == [False, True]
    with pytest.raises(kvkeep.Error, match="position"):
        ops.check_error_flag(flag)
    with pytest.raises(kvkeep.Error, match=r"one int32 element, not int32\[2\]"):
        ops.check_error_flag(positions)


def test_invalid_index_without_error_flag_raises_on_cpu():
    with pytest.raises(kvkeep.Error, match="position"):
        ops.rope_append(make_ones(2, 1, 4), cos_sin=TABLE, positions=np.array([7, 8]))


@pytest.mark.parametrize(("frequencies", "rows"), [([], 4), ([1.0], -1), ([float("nan")], 4)])
def test_invalid_table_arguments_are_rejected(frequencies, rows):
    with pytest.raises(kvkeep.Error):
        ops.rope_table(frequencies, rows)


@pytest.mark.parametrize(
    ("function", "kind"), [("rope_append", "Rope"), ("mla_rope_append", "Mla")]
)
def test_type_stub_lists_all_bound_keywords(function, kind):
    stub = ast.parse(Path(ops.__file__).with_suffix(".pyi").read_text())
    classes = {f"_{kind}Options", f"_{kind}Keywords", "_SharedKeywords"}
    declared = [
        field.target.id
        for node in stub.body
        if isinstance(node, ast.ClassDef) and node.name in classes
        for field in node.body
        if isinstance(field, ast.AnnAssign)
    ]
    bound = re.findall(r"^  (\w+): ", getattr(ops, function).__doc__, re.MULTILINE)
    assert sorted(declared) == sorted(bound) != []
