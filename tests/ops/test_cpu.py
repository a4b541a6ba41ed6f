"""What only the CPU back end has: instruction sets, packed weights and the compiled module."""

from itertools import product

import pytest
import torch

from pyzsl._problem import Problem
from pyzsl.ops import _backends, _cpu, _torch, counterfactual_gate
from pyzsl.ops._gate import decide
from pyzsl.ops._native import native
from tests.ops.compare import assert_identical
from tests.ops.support import DTYPES, instruction_set, make_inputs, make_seen, normal

SETS = native.instruction_sets()


def problem_of(inputs, packed=None):
    return Problem(*inputs, None, packed, "sigmoid", 0.2)


def packed_gate(inputs, packed):
    seen = make_seen(len(inputs.class_hidden))
    problem = problem_of(inputs, packed)
    return vars(
        decide(*torch.ops.pyzsl.rank_counterfactuals("cpu", seen, 10, 1.0, True, *problem), 0)
    )


def plain_gate(inputs):
    seen = make_seen(len(inputs.class_hidden))
    return vars(counterfactual_gate(*inputs, seen, normalize=True, backend="cpu"))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("widths", [(1031, 263), (64, 64), (1, 1), (0, 3), (3, 0)], ids=str)
def test_packed_weight_changes_nothing_whichever_set_packed_it(dtype, widths):
    inputs = make_inputs(2, 5, *widths, dtypes=dtype)
    for packer, runner in product(SETS, SETS):
        with instruction_set(packer):
            packed = _cpu.pack_weight(inputs.weight)
        with instruction_set(runner):
            assert_identical(packed_gate(inputs, packed), plain_gate(inputs))


@pytest.mark.parametrize("name", SETS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_packed_weight_is_the_one_that_is_read(name, dtype):
    inputs = make_inputs(dtypes=dtype)
    blank = inputs._replace(weight=torch.zeros_like(inputs.weight))
    with instruction_set(name):
        assert_identical(packed_gate(blank, _cpu.pack_weight(inputs.weight)), plain_gate(inputs))


def test_strided_weight_packs_like_its_copy():
    weight = normal(37, 21).T
    assert_identical(_cpu.pack_weight(weight), _cpu.pack_weight(weight.contiguous()))


def test_lazily_negated_weight_packs_like_its_copy():
    weight = normal(21, 37)
    assert_identical(_cpu.pack_weight(torch._neg_view(weight)), _cpu.pack_weight(-weight))


def test_truncated_packed_weight_is_ignored():
    inputs = make_inputs()
    packed = _cpu.pack_weight(-inputs.weight)
    for size in (0, 3, len(packed) - 1):
        assert_identical(packed_gate(inputs, packed[:size]), plain_gate(inputs))


def test_finds_the_sets_that_torch_finds():
    flags = torch.cpu.get_capabilities()
    needs = {"amx": "amx_int8", "avx512_bf16": "avx512_bf16", "avx512": "avx512_vl"}
    needs |= {"avx2": "avx2", "neon": "neon"}
    assert [*(name for name, flag in needs.items() if flags.get(flag)), "portable"] == SETS


def test_unknown_set_is_refused_and_the_choice_kept():
    before = native.instruction_set()
    with pytest.raises(ValueError, match="portable, but not 'mmx'"):
        native.set_instruction_set("mmx")
    assert native.instruction_set() == before


def square_problem(count, width):
    rows = normal(count, width)
    return Problem(rows, rows, rows, normal(width, width), None, None, None, "relu", 0.2)


@pytest.mark.parametrize("name", SETS)
def test_auto_multiplies_in_the_kernels_unless_they_are_portable(name):
    with instruction_set(name):
        chosen = _backends.choose("auto", square_problem(200, 8))
        assert chosen is (_torch if name == "portable" else _cpu)
        assert _backends.choose("auto", normal(2, 2)) is _cpu


def test_auto_leaves_many_very_narrow_pairs_to_torch():
    assert _backends.choose("auto", square_problem(200, 2)) is _torch


def test_cpu_back_end_refuses_another_device():
    with pytest.raises(RuntimeError, match="the tensors are on meta"):
        _backends.choose("cpu", torch.empty(2, 2, device="meta"))


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("x", torch.zeros(7, 20)),
        ("x", torch.zeros(7, 21, dtype=torch.float16)),
        ("x", torch.zeros(7, 21, device="meta")),
        ("sample_hidden", torch.zeros(6, 37)),
        ("class_hidden", torch.zeros(37, 13).T),
        ("weight", torch.zeros(21, 37, dtype=torch.int8)),
        ("bias", torch.zeros(20)),
        ("candidates", torch.full((7, 13), 13)),
        ("activation", "gelu"),
        ("metric", "cityblock"),
    ],
)
def test_compiled_module_checks_its_own_buffers(name, value):
    with pytest.raises((ValueError, IndexError), match=f"^{name} "):
        native.distance(problem_of(make_inputs())._replace(**{name: value}), torch.empty(7, 13), 1)
