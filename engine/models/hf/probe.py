"""Chooses how to run a backbone by trying it: the fastest way that gives what a plain, whole pass gives.

There is no list of families, so a model that transformers adds tomorrow takes the right path too.
"""

from __future__ import annotations

import functools
import itertools
import logging
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.cache_utils import DynamicCache

from thinkgate.engine.config import first_line
from thinkgate.engine.modeling.base import Batch, LoadOptions, ModelTraits
from thinkgate.engine.models.hf.backbone import Backbone
from thinkgate.engine.models.hf.caches import Snapshot, holds_only_keys_and_values, weigh, windows
from thinkgate.engine.models.hf.paged import PagedExecutor, find_attention_calls
from thinkgate.engine.models.hf.per_request import (
    SNAPSHOTS,
    CacheRules,
    PerRequestExecutor,
    RequestState,
    Rollback,
)

SAMPLE_TOKENS = 256
"""Half of this spans the longest period at which a known cache grows (DeepSeek-V4's)."""
_TRIAL_LENGTH = 8
_TRIAL = (
    ((0, 0, 3), (1, 0, 2)),
    ((1, 2, 5), (0, 3, 4)),
    ((0, 4, 7), (1, 5, 8)),
)
"""Batches of requests, each (request index, start, end)."""

logger = logging.getLogger(__name__)


class Executor(Protocol):
    """A backbone and its caches."""

    def allocate_cache(self, blocks: int, block_size: int) -> None: ...

    def run(self, batch: Batch, inputs: Tensor) -> Tensor:
        """`inputs` are the batch's tokens, or what stands for their embeddings."""

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None: ...

    def release(self, req_index: int) -> None: ...


def choose_executor(backbone: Backbone, sample: Tensor, options: LoadOptions) -> tuple[Executor, ModelTraits]:
    """`sample` is SAMPLE_TOKENS arbitrary inputs. ValueError if no way works.

    One token a pass is what transformers' `generate` does, so its error is that of rounding alone. A faster
    way is taken if it does about as well.
    """
    trial, inputs = _Trial(backbone, sample, options), sample[:2]
    rules, cache = _stepwise_rules(backbone, inputs)
    rounding = trial.error(lambda: PerRequestExecutor(backbone, rules))
    max_error = 1e-3 if options.dtype == torch.float32 else 0.2
    if not rounding < max_error:
        rules, reason = (
            CacheRules(Rollback.RECOMPUTE),
            trial.failure or f"Its result is off by {rounding:.2g}.",
        )
        logger.warning(
            "This model's own cache does not work, so each step reads the whole sequence. %s", reason
        )
        if not (error := trial.error(lambda: PerRequestExecutor(backbone, rules))) < max_error:
            raise ValueError(_refusal(error, trial.failure, options.dtype))
    if rules.rollback is Rollback.RECOMPUTE:
        return _per_request(backbone, sample[: options.max_model_len], rules)
    tolerance = max(3 * rounding, 4 * torch.finfo(options.dtype).eps, 1e-3)
    # The trial's tolerance leaves no room for an FP8 cache.
    exact = replace(options, fp8_kv_cache=False, kv_scales={})
    paged = functools.cache(lambda: _paged(backbone, inputs, cache, exact))
    if rules.rollback is Rollback.CROP:
        if (error := trial.error(lambda: paged()[0])) < tolerance:
            return _paged(backbone, inputs, cache, options) if options.fp8_kv_cache else paged()
        reason = trial.failure if error == math.inf else f"Its result is off by {error:.2g}."
        logger.warning(
            "Paged attention does not suit this model, so each request keeps its own cache. %s", reason
        )
    in_runs = replace(rules, continues_in_runs=True)
    if trial.error(lambda: PerRequestExecutor(backbone, in_runs)) < tolerance:
        rules = in_runs
    joint = replace(rules, joint=True)
    if rules.standard_cache and trial.error(lambda: PerRequestExecutor(backbone, joint)) < tolerance:
        rules = joint
    return _per_request(backbone, sample[: options.max_model_len], rules)


def _refusal(error: float, failure: str, dtype: torch.dtype) -> str:
    if failure:
        return f"it fails on a short text ({failure})"
    if math.isfinite(error):
        return "its output for a token depends on later tokens"
    name = str(dtype).removeprefix("torch.")
    advice = "try --dtype bfloat16" if dtype == torch.float16 else "check its weights"
    return f"its output is not finite in {name}; {advice}"


class _Trial:
    """Two short texts, cut into batches as a server would cut them."""

    def __init__(self, backbone: Backbone, sample: Tensor, options: LoadOptions) -> None:
        self.failure = ""
        """The error that the last way raised, if it raised one."""
        self._texts = sample[: 2 * _TRIAL_LENGTH].chunk(2)
        positions = torch.arange(_TRIAL_LENGTH, device=options.device)
        self._expected = [backbone(text, positions, use_cache=False)[0].float() for text in self._texts]

    def error(self, build: Callable[[], Executor]) -> float:
        """Relative, and of the median token, as rounding may send a few to another expert."""
        self.failure = ""
        try:
            executor = build()
            executor.allocate_cache(1 + len(self._texts), _TRIAL_LENGTH)
            errors = [self._errors(executor, requests) for requests in _TRIAL]
        except torch.OutOfMemoryError:
            raise
        except Exception as error:  # A model that does not suit a way fails as it pleases.
            self.failure = f"{type(error).__name__}: {first_line(error)}"
            logger.debug("A way to run the model does not suit it.", exc_info=True)
            return math.inf
        executor.allocate_cache(1, _TRIAL_LENGTH)
        return float(torch.cat(errors[1:]).median())

    def _errors(self, executor: Executor, requests: tuple[tuple[int, int, int], ...]) -> Tensor:
        inputs = torch.cat([self._texts[req_index][start:end] for req_index, start, end in requests])
        expected = torch.cat([self._expected[req_index][start:end] for req_index, start, end in requests])
        found = executor.run(_trial_batch(requests, inputs.device), inputs)
        # A checkpoint of zeros, as is made for timing, gives states of zero, and 0 / 0 would read as a fault.
        return (found - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)


def _stepwise_rules(backbone: Backbone, inputs: Tensor) -> tuple[CacheRules, Any]:
    """And the cache after `inputs`."""
    _, cache = backbone(inputs, torch.arange(len(inputs), device=inputs.device), use_cache=True)
    if cache is None:
        return CacheRules(Rollback.RECOMPUTE), None
    rules, state = (
        CacheRules(Rollback.SNAPSHOT, type(cache) is DynamicCache, continues_in_runs=False),
        RequestState(),
    )
    PerRequestExecutor(backbone, rules).run_requests([(state, 0, inputs)])
    if holds_only_keys_and_values(state.cache):
        rules = replace(rules, rollback=Rollback.CROP)
    return rules, state.cache


def _paged(
    backbone: Backbone, inputs: Tensor, cache: Any, options: LoadOptions
) -> tuple[Executor, ModelTraits]:
    positions = torch.arange(len(inputs), device=options.device)
    with _HostWatch() as watch:
        calls = find_attention_calls(backbone, inputs, positions)
    executor = PagedExecutor(backbone, calls, options)
    if executor.bytes_per_token // options.kv_dtype.itemsize * options.dtype.itemsize * len(inputs) != weigh(
        cache
    ):
        raise ValueError("Attention does not read what the cache holds, as with MLA's latents.")
    # A short trial would not show a window that only the mask applies.
    if [call.params.window for call in calls if call.stores] != windows(cache):
        raise ValueError("Attention is not told of its windows.")
    description = f"transformers' {backbone.config.model_type}, paged attention"
    return executor, ModelTraits(
        description,
        backbone.config.vocab_size,
        executor.bytes_per_token,
        graphable=not watch.waited,
        takes_trees=True,
        cache_specs=executor.cache.specs,
    )


def _per_request(backbone: Backbone, sample: Tensor, rules: CacheRules) -> tuple[Executor, ModelTraits]:
    """Its memory is weighed at two lengths."""
    executor, step = PerRequestExecutor(backbone, rules), max(len(sample) // 2, 1)
    sizes = []
    for length in (step, 2 * step):
        state = RequestState()
        executor.run_requests([(state, 0, sample[:length])])
        snapshot = Snapshot(state.cache, length) if rules.rollback is Rollback.SNAPSHOT else None
        sizes.append(weigh(state) + SNAPSHOTS * weigh(snapshot))
    per_token = math.ceil((sizes[1] - sizes[0]) / step)
    stride = "" if rules.continues_in_runs else ", one token a pass"
    batched = ", MLPs batched" * rules.joint
    return executor, ModelTraits(
        f"transformers' {backbone.config.model_type}, {rules.rollback.value}{stride}{batched}",
        backbone.config.vocab_size,
        per_token,
        paged=False,
        graphable=False,
        state_bytes_per_request=max(sizes[0] - per_token * step, 0),
    )


def _trial_batch(requests: tuple[tuple[int, int, int], ...], device: torch.device) -> Batch:
    tokens = [(req_index, position) for req_index, start, end in requests for position in range(start, end)]
    tensor = partial(torch.tensor, dtype=torch.int32, device=device)
    return Batch(
        tensor([0] * len(tokens)),
        tensor([position for _, position in tokens]),
        tensor([(1 + req_index) * _TRIAL_LENGTH + position for req_index, position in tokens]),
        tensor([0, *itertools.accumulate(end - start for _, start, end in requests)]),
        tensor([req_index for req_index, _, _ in requests]),
        tensor([[1 + req_index] for req_index in range(len(requests))]),
    )


class _HostWatch(TorchDispatchMode):
    """Notes an operation that a CUDA graph could not hold: one that moves a value to or from the host."""

    waited = False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        name = func.overloadpacket.__name__
        if name in ("index", "index_put", "index_put_"):
            self.waited |= any(index is not None and index.dtype == torch.bool for index in args[1])
        elif name in ("_to_copy", "copy_"):
            self.waited |= result.device != args[name == "copy_"].device
        elif "grouped_mm" in name:
            # Only Hopper's bfloat16 kernel leaves the groups' sizes on the device.
            native = name == "_grouped_mm" and result.is_cuda and result.dtype == torch.bfloat16
            self.waited |= not (native and torch.cuda.get_device_capability(result.device)[0] in (9, 10))
        elif name == "lift_fresh":
            self.waited |= result.ndim > 0 or not result.is_cpu
        else:
            self.waited |= bool(
                {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*func.tags}
            )
        return result
