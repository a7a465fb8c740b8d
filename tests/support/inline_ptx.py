"""Lets Triton's interpreter run our inline PTX, one instruction at a time, as the PTX manual defines each."""

import re
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import triton
import triton.language as tl
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle, _get_np_dtype

from thinkgate.engine.kernels.gpu import ptx


def widened(halves, kind):
    """16-bit patterns to float64."""
    halves = np.ascontiguousarray(halves, np.uint16)
    values = halves.view(np.float16) if kind == "f16" else (halves.astype(np.uint32) << 16).view(np.float32)
    return values.astype(np.float64)


def rounded(values, kind):
    """float64 to 16-bit patterns, in one rounding to the nearest even, with subnormals."""
    if kind == "f16":
        return values.astype(np.float16).view(np.uint16)
    last_place = np.exp2(np.maximum(np.frexp(values)[1], -125) - 8.0)
    nearest = (np.round(values / last_place) * last_place).astype(np.float32)
    return (nearest.view(np.uint32) >> 16).astype(np.uint16)


def _fma(kind, *words):
    a, b, c = (widened(np.ascontiguousarray(word).view(np.uint16), kind) for word in words)
    return rounded(a * b + c, kind).view(np.uint32)


def _lop3(a, b, c, table):
    terms = [
        (a if row & 4 else ~a) & (b if row & 2 else ~b) & (c if row & 1 else ~c) * (table >> row & 1)
        for row in range(8)
    ]
    return np.bitwise_or.reduce(terms)


def _prmt(a, b, selectors):
    assert not (selectors & 0x8888).any(), "sign replication is not modelled"
    sources = np.stack([a, b], 1).view(np.uint8)
    picks = np.stack([selectors >> 4 * place & 7 for place in range(4)], 1)
    return np.take_along_axis(sources, picks.astype(int), 1).view(np.uint32)[:, 0]


_INSTRUCTIONS = {
    "mov.b32": lambda a: a,
    "and.b32": np.bitwise_and,
    "shr.u32": np.right_shift,
    "cvt.u32.u16": lambda a: a,
    "mad.lo.u32": lambda a, b, c: a * b + c,
    "lop3.b32": _lop3,
    "prmt.b32": _prmt,
    "fma.rn.f16x2": lambda *words: _fma("f16", *words),
    "fma.rn.bf16x2": lambda *words: _fma("bf16", *words),
}


def _run(builder, text, constraints, arguments, types, is_pure, pack):
    """Every `pack` elements of an operand fill one or more registers. The results' registers come first."""
    dtype, shape = types[0].scalar, arguments[0].data.shape
    result = np.zeros(shape, _get_np_dtype(dtype))
    if not text.startswith("prefetch"):
        count = result.size // pack
        outputs = result.reshape(count, pack).view(np.uint32).T
        packed = [np.ascontiguousarray(each.data).reshape(count, pack) for each in arguments]
        columns = [column for each in packed for column in each.view(f"u{min(each[0].nbytes, 4)}").T]
        assert constraints.split(",") == ["=r"] * len(outputs) + [
            "r" if each.itemsize == 4 else "h" for each in columns
        ]
        columns = [column.astype(np.uint32) for column in columns]
        registers = {f"${len(outputs) + index}": column for index, column in enumerate(columns)}
        for statement in filter(str.strip, re.sub(r"\.reg[^;]*;|[{}]", "", text).split(";")):
            name, target, *operands = statement.replace(",", " ").split()
            # The compiler may give a result the register of an input.
            written = any(f"${index}" in registers for index in range(len(outputs)))
            assert not (written and any(each[0] == "$" for each in operands)), "an input is read too late"
            values = [
                np.full(count, int(each, 0), np.uint32) if each[0].isdigit() else registers[each]
                for each in operands
            ]
            registers[target] = _INSTRUCTIONS[name](*values)
        for index, output in enumerate(outputs):
            output[:] = registers[f"${index}"]
    return SimpleNamespace(get_result=lambda _: TensorHandle(result, dtype))


@contextmanager
def inline_ptx(on_wait=lambda: None):
    """Within this, kernels take the paths that they take on a GPU."""
    with ExitStack() as stack:
        if triton.knobs.runtime.interpret:
            stack.enter_context(patch.object(InterpreterBuilder, "create_inline_asm", _run))
            stubs = {"gdc_wait": on_wait, "gdc_launch_dependents": lambda: None}
            stack.enter_context(patch.multiple(ptx, HAS_PTX=tl.constexpr(True), **stubs))
        yield
