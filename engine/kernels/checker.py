"""Holds kernels to their torch references on the very operands that a model gives them."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import is_dataclass, replace
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.config import first_line
from thinkgate.engine.kernels.reference import attention as reference_attention
from thinkgate.engine.kernels.reference import cache as reference_cache
from thinkgate.engine.kernels.reference import elementwise as reference_elementwise
from thinkgate.engine.kernels.reference.sampling import MaskReport, SamplingMetadata
from thinkgate.engine.kernels.types import FP8_CODES, LayerCache, LayerState, Stream

# Relative, for a token. Wrong code is off by far more, and rounding in 16 bits by far less.
_TOLERANCE = 0.1
_TOLERANCES_BY_KERNEL = {"sample": 1e-3}
# A kernel may round the inputs of FP8 weights, and one outlier among them may then be off by 0.06 in each GEMM.
_FP8_TOLERANCE = 0.3
# A key that lies between two FP8 numbers may be rounded to either, and those are up to an eighth apart.
_FP8_CACHE_TOLERANCE = 0.15
_STORES = ("rotate_and_store", "rotate_and_attend")
_GEMMS = ("gemm", "gemm_add_norm", "expert_gemm", "fused_moe")
_SMALL_BUDGET = 16
_PLAN_PLACES = {"attend": 2, "rotate_and_attend": 5}


class KernelError(Exception):
    def __init__(self, kernel: str, problem: str) -> None:
        super().__init__(f"the kernel {kernel} {problem}")
        self.kernel = kernel


class Checker:
    """Its wrappers only pass calls on, except within `checking`."""

    def __init__(self, references: Mapping[str, Callable[..., Any]]) -> None:
        self._references = references
        self._seen: set[object] | None = None
        self._deferred: list[KernelError] | None = None

    def wrap(self, name: str, kernel: Callable[..., Any]) -> Callable[..., Any]:
        def run(*operands: Any) -> Any:
            if self._seen is not None and (signature := (name, _shapes(operands))) not in self._seen:
                self._seen.add(signature)
                try:
                    self._check(name, kernel, operands)
                except KernelError as error:
                    if self._deferred is None:
                        raise
                    self._deferred.append(error)
            return kernel(*operands)

        return run

    @contextmanager
    def checking(self, deferring: bool = False) -> Iterator[set[object]]:
        """Each kernel is checked once for each shape of its operands. Yields those (name, shapes).

        `deferring` keeps the first error until the exit, for a rank whose forward the others are waiting for.
        """
        errors: list[KernelError] = []
        self._seen, self._deferred = set(), errors if deferring else None
        try:
            yield self._seen
        finally:
            self._seen = None
        if errors:
            raise errors[0]

    def _check(self, name: str, kernel: Callable[..., Any], operands: tuple[Any, ...]) -> None:
        try:
            # Moving the results waits for the kernel, so that a fault in it is reported as its own.
            actual = [each.cpu() for each in _results(name, kernel, operands)]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise KernelError(name, f"failed ({type(error).__name__}: {first_line(error)})") from error
        if (at := _PLAN_PLACES.get(name)) is not None:
            plan = reference_attention.plan_attention(operands[at].metadata, 0, 0)
            operands = *operands[:at], plan, *operands[at + 1 :]
        tolerance = _TOLERANCES_BY_KERNEL.get(name, _TOLERANCE)
        if name in _GEMMS and str(torch.float8_e4m3fn) in str(_shapes(operands)):
            tolerance = _FP8_TOLERANCE
        if name in _STORES and operands[4].keys.dtype == FP8_CODES:
            tolerance = _FP8_CACHE_TOLERANCE
        references = _results(name, self._references[name], operands)
        if name == "rotate_and_attend":
            references[0] = _attend_to_stored(operands, *actual[1:])
        for ours, expected in zip(actual, references, strict=True):
            if problem := difference(ours, expected.cpu(), tolerance):
                raise KernelError(name, f"differs from its reference ({problem})")


def difference(actual: Tensor, expected: Tensor, tolerance: float) -> str | None:
    """How two results differ, if by more than rounding. The first dimension is the tokens."""
    if actual.shape != expected.shape:
        return f"shape {list(actual.shape)}, not {list(expected.shape)}"
    if not expected.is_floating_point():
        # One sample may fall on a near-tie.
        wrong = int((actual != expected).reshape(len(expected), -1).any(1).sum())
        return f"{wrong} of {len(expected)} tokens" if wrong > (len(expected) > 1) else None
    actual, expected = actual.float().flatten(1), expected.float().flatten(1)
    errors = torch.where((actual == expected) | expected.isnan(), 0, actual - expected).norm(dim=1)
    sizes = expected.nan_to_num(0, 0, 0).norm(dim=1)
    worst = float((errors / sizes.clamp_min(0.1 * sizes.median() + 1e-20)).max())
    return None if worst <= tolerance else f"a relative error of {worst:.2g} at shape {list(actual.shape)}"


def _results(name: str, kernel: Callable[..., Any], operands: tuple[Any, ...]) -> list[Tensor]:
    """What a kernel returns, and what it writes, which goes to copies."""
    if name in _STORES:
        slots, cache = operands[3], _copied(operands[4])
        cache.keys[slots] = cache.values[slots] = 0
        output = kernel(*operands[:4], cache, *operands[5:])
        cache.keys[0] = cache.values[0] = 0  # Padding tokens race for it, or are not stored.
        return [output, *reference_cache.load(cache, slots, torch.float32)]
    if name == "delta_rule":
        *inputs, state, metadata = operands
        copy = LayerState(state.states.clone(), state.log.clone())
        return [kernel(*inputs, copy, metadata), copy.states, copy.log.flatten(0, 1)]
    if name == "store_rows":
        return [_stored_rows(kernel, *operands)]
    if (
        name == "select_entries"
    ):  # A short prompt's entries are all within the budget, so a smaller one is tried too.
        return [kernel(*operands), kernel(*operands[:3], _SMALL_BUDGET)]
    if name == "score_entries":  # The kernel has room for the longest context.
        keys, places = operands[2:]
        return [kernel(*operands)[:, : max(int(places.lengths.max()) // keys.ratio, 1)]]
    if name == "sample":
        return _sample_results(kernel, *operands)
    result = kernel(*operands)
    if isinstance(result, Stream):  # The next GEMM's check covers its norm.
        return [result.values]
    return list(result) if isinstance(result, tuple) else [result]


def _attend_to_stored(operands: tuple[Any, ...], keys: Tensor, values: Tensor) -> Tensor:
    """The reference's attention, over the keys and values that the kernel stored, which are checked apart.

    Where a model's keys have outliers, the other rounding of one key changes its weight several times over.
    """
    qkv, rope, positions, slots, cache, plan, params = operands[:7]
    cache, is_real = _copied(cache), slots != 0
    queries = reference_elementwise.rotate_and_store(qkv, rope, positions, slots, cache)
    reference_cache.store(cache, slots[is_real], *(each.to(slots.device)[is_real] for each in (keys, values)))
    return reference_attention.attend(queries, cache, plan, params)


def _copied(cache: LayerCache) -> LayerCache:
    return replace(cache, keys=cache.keys.clone(), values=cache.values.clone())


def _stored_rows(kernel: Callable[..., None], *operands: Any) -> Tensor:
    """A copy would lack the gaps between the blocks, so the kernel writes to the cache, which is then restored."""
    target = operands[3]
    saved = target.pages.clone()
    target.pages.zero_()
    kernel(*operands)
    written = reference_cache.decoded(target.pages.clone(), target.scale)
    target.pages.copy_(saved)
    return written.flatten(0, 1)


def _sample_results(kernel: Callable[..., Tensor], logits: Tensor, rows: SamplingMetadata) -> list[Tensor]:
    penalties = rows.penalties and replace(rows.penalties, raw=torch.zeros_like(rows.penalties.raw))
    report = rows.report and MaskReport(torch.ones_like(rows.top_p), torch.ones_like(rows.top_k))
    results = [kernel(logits, replace(rows, penalties=penalties, report=report))]
    if penalties:
        results.append(penalties.raw)
    if report:
        # The offset makes the tolerance absolute near 0.
        results += [report.allowed_logprobs[:, None] - 1, report.unmasked_ids]
    return results


def _shapes(operand: Any) -> object:
    if isinstance(operand, Tensor):
        return operand.shape, operand.dtype
    if isinstance(operand, tuple) or is_dataclass(operand):
        return tuple(map(_shapes, operand if isinstance(operand, tuple) else vars(operand).values()))
    return operand if isinstance(operand, int | float | None) else type(operand)
