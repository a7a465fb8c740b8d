"""Chooses the kernels for a device: Triton on a GPU, C on a CPU, or the torch references where no C was built.

A GPU never falls back to a reference, unless the operator names one.
"""

from __future__ import annotations

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from thinkgate.engine.config import KernelFailure, StartupError
from thinkgate.engine.kernels.checker import Checker, KernelError
from thinkgate.engine.kernels.cpu import abi, ops
from thinkgate.engine.kernels.cpu.matrix import PackedMatrix
from thinkgate.engine.kernels.cpu.sampling import Sampling
from thinkgate.engine.kernels.gpu.hardware import Gpu
from thinkgate.engine.kernels.latent_types import (
    HyperConnection,
    LatentKeys,
    PagedRows,
    RowSteps,
    TokenPlaces,
)
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.kernels.planar import GemmMatrix, arranged
from thinkgate.engine.kernels.reference import attention as reference_attention
from thinkgate.engine.kernels.reference import delta_rule as reference_delta_rule
from thinkgate.engine.kernels.reference import elementwise as reference_elementwise
from thinkgate.engine.kernels.reference import gemm as reference_gemm
from thinkgate.engine.kernels.reference import hyper_connections as reference_hyper_connections
from thinkgate.engine.kernels.reference import latents as reference_latents
from thinkgate.engine.kernels.reference import moe as reference_moe
from thinkgate.engine.kernels.reference import sampling as reference_sampling
from thinkgate.engine.kernels.reference.sampling import SamplingMetadata
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.types import (
    AttentionMetadata,
    AttentionParams,
    DeltaParams,
    Launch,
    LayerCache,
    LayerState,
    RMSNorm,
    RotaryEmbedding,
    StateMetadata,
    Stream,
)

logger = logging.getLogger(__name__)

CPU_KERNELS_VARIABLE = "THINKGATE_CPU_KERNELS"
REFERENCE_KERNELS_VARIABLE = "THINKGATE_REFERENCE_KERNELS"


@dataclass(frozen=True)
class Kernels:
    """The docstrings in `reference/` say what each of these does."""

    name: str
    add_norm: Callable[[Tensor, Tensor | None, RMSNorm], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[[Tensor, RotaryEmbedding, Tensor, Tensor, LayerCache], Tensor]
    silu_multiply: Callable[..., Tensor]
    plan_attention: Callable[[AttentionMetadata, int, int], Any]
    attend: Callable[[Tensor, LayerCache, Any, AttentionParams], Tensor]
    fused_moe: Callable[..., Tensor]
    expert_gemm: Callable[[Tensor, GemmMatrix, Tensor], Tensor]
    gemm: Callable[[Tensor | Stream, Any, bool, Launch], Tensor]
    gemm_add_norm: Callable[[Tensor, Any, Tensor, RMSNorm, Launch], Stream]
    sample: Callable[[Tensor, SamplingMetadata], Tensor]
    rank: Callable[[Tensor, SamplingMetadata, int], tuple[Tensor, Tensor]]
    sigmoid_multiply: Callable[[Tensor, Tensor], Tensor]
    delta_rule: Callable[[Tensor, Tensor, DeltaParams, LayerState, StateMetadata], Tensor]
    rotate_rows: Callable[[Tensor, RowSteps, TokenPlaces], Tensor]
    store_rows: Callable[[Tensor, RowSteps, TokenPlaces, PagedRows], None]
    pool_entries: Callable[[PagedRows, Tensor, int, TokenPlaces], Tensor]
    score_entries: Callable[[Tensor, Tensor, PagedRows, TokenPlaces], Tensor]
    select_entries: Callable[[Tensor, TokenPlaces, int, int], Tensor]
    attend_latents: Callable[[Tensor, Tensor | None, LatentKeys, TokenPlaces, float, Tensor | None], Tensor]
    mix_streams: Callable[
        [Tensor, Tensor | None, Tensor | None, HyperConnection], tuple[Tensor, Tensor, Tensor]
    ]
    rotate_and_attend: Callable[..., Tensor] | None = None
    """Only where one call is faster than the two."""
    has_fp8: bool = False
    """False on a device with no FP8 arithmetic, where such weights are widened as they are loaded."""
    arrange: Callable[[AnyMatrix, torch.dtype], GemmMatrix] = lambda matrix, dtype: matrix
    """Puts a matrix into the layout that the GEMMs above read."""
    pack: Callable[[Sequence[AnyMatrix], torch.dtype], PackedMatrix] | None = None
    """For kernels whose GEMMs read a layout of their own."""
    graphable: bool = True
    """False where a reference, which waits for the device, stands in for a kernel."""
    checker: Checker | None = None
    choices: Choices | None = None
    """On a GPU, which candidate runs each tuned operation."""
    end_warm_up: Callable[[], None] = lambda: None
    """From now on, compiling a kernel is worth a warning."""


REFERENCE = Kernels(
    name="torch",
    add_norm=reference_elementwise.add_norm,
    rotate_and_store=reference_elementwise.rotate_and_store,
    silu_multiply=reference_elementwise.silu_multiply,
    plan_attention=reference_attention.plan_attention,
    attend=reference_attention.attend,
    fused_moe=reference_moe.fused_moe,
    expert_gemm=reference_moe.expert_gemm,
    gemm=reference_gemm.gemm,
    gemm_add_norm=reference_gemm.gemm_add_norm,
    sample=reference_sampling.sample,
    rank=reference_sampling.rank,
    sigmoid_multiply=reference_elementwise.sigmoid_multiply,
    delta_rule=reference_delta_rule.delta_rule,
    rotate_rows=reference_latents.rotate_rows,
    store_rows=reference_latents.store_rows,
    pool_entries=reference_latents.pool_entries,
    score_entries=reference_latents.score_entries,
    select_entries=reference_latents.select_entries,
    attend_latents=reference_latents.attend_latents,
    mix_streams=reference_hyper_connections.mix_streams,
)
_CHECKED = (
    "add_norm",
    "rotate_and_store",
    "attend",
    "silu_multiply",
    "sigmoid_multiply",
    "delta_rule",
    "fused_moe",
    "expert_gemm",
    "gemm",
    "gemm_add_norm",
    "sample",
    "rank",
    "rotate_rows",
    "store_rows",
    "pool_entries",
    "score_entries",
    "select_entries",
    "attend_latents",
    "mix_streams",
)
_REFERENCES: dict[str, Callable[..., Any]] = {
    **{name: getattr(REFERENCE, name) for name in _CHECKED},
    "rotate_and_attend": reference_attention.rotate_and_attend,
}


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cpu":
        return triton_kernels(Gpu.of(device), os.environ.get(REFERENCE_KERNELS_VARIABLE, ""))
    return cpu_kernels(os.environ.get(CPU_KERNELS_VARIABLE) or next(iter(abi.backends()), REFERENCE.name))


@cache
def cpu_kernels(name: str) -> Kernels:
    if name == REFERENCE.name:
        return REFERENCE
    if name not in abi.backends():
        usable = ", ".join([*abi.backends(), REFERENCE.name])
        raise StartupError(f"{CPU_KERNELS_VARIABLE} is {name!r}; this install and CPU can run {usable}.")
    native, sampling = ops.Ops(abi.backends()[name]), Sampling(abi.backends()[name])
    return replace(
        REFERENCE,
        name=f"C ({name})",
        add_norm=native.add_norm,
        rotate_and_store=native.rotate_and_store,
        silu_multiply=native.silu_multiply,
        plan_attention=ops.plan_attention,
        attend=native.attend,
        sample=sampling.sample,
        rank=sampling.rank,
        sigmoid_multiply=native.sigmoid_multiply,
        delta_rule=native.delta_rule,
        pack=partial(PackedMatrix.pack, native.backend),
    )


@cache
def triton_kernels(gpu: Gpu, replaced: str = "") -> Kernels:
    """`replaced` names, with commas between them, the kernels whose references are to run."""
    # Triton is not installed everywhere that the CPU path runs.
    import triton

    from thinkgate.engine.kernels.gpu import (
        attention,
        attention_plan,
        delta_rule,
        elementwise,
        hyper_connections,
        indexer,
        latent_attention,
        latent_rows,
        linear,
        moe,
        rotary,
        sampling,
    )

    def warn_of_compilations() -> None:
        triton.knobs.runtime.jit_post_compile_hook = lambda fn, **_: logger.warning(
            "The kernel %s was compiled after warm-up, and every request waited for it.", fn.name
        )

    choices = Choices(gpu)
    kernels = Kernels(
        name="Triton",
        add_norm=elementwise.add_norm,
        rotate_and_store=rotary.rotate_and_store,
        silu_multiply=elementwise.silu_multiply,
        plan_attention=partial(attention_plan.Plan, gpu),
        attend=partial(attention.attend, choices),
        rotate_and_attend=partial(attention.rotate_and_attend, choices),
        fused_moe=partial(moe.fused_moe, choices),
        expert_gemm=partial(moe.expert_gemm, choices),
        gemm=partial(linear.gemm, choices),
        gemm_add_norm=partial(linear.gemm_add_norm, choices),
        sample=sampling.sample,
        rank=sampling.rank,
        sigmoid_multiply=elementwise.sigmoid_multiply,
        delta_rule=delta_rule.delta_rule,
        rotate_rows=latent_rows.rotate_rows,
        store_rows=latent_rows.store_rows,
        pool_entries=latent_rows.pool_entries,
        score_entries=partial(indexer.score_entries, gpu),
        select_entries=indexer.select_entries,
        attend_latents=partial(latent_attention.attend_latents, choices),
        mix_streams=hyper_connections.mix_streams,
        has_fp8=gpu.has_fp8,
        arrange=arranged,
        choices=choices,
        end_warm_up=warn_of_compilations,
    )
    return _with_references(checked(kernels), [name for name in map(str.strip, replaced.split(",")) if name])


def checked(kernels: Kernels) -> Kernels:
    checker = Checker(_REFERENCES)
    present = {name: kernel for name in _REFERENCES if (kernel := getattr(kernels, name))}
    wrapped: dict[str, Any] = {name: checker.wrap(name, kernel) for name, kernel in present.items()}
    return replace(kernels, checker=checker, **wrapped)


@contextmanager
def held_to_references(device: torch.device, device_name: str, deferring: bool = False) -> Iterator[None]:
    """Within this, a kernel that meets new shapes is held to its reference first."""
    checker = kernels_for(device).checker
    try:
        with checker.checking(deferring) if checker else nullcontext():
            yield
    except KernelError as error:
        raise KernelFailure(
            f"The self-check failed on {device_name}: {error}. Set {REFERENCE_KERNELS_VARIABLE}={error.kernel} to "
            "run torch's slower version in its place, or use --device cpu."
        ) from error


def _with_references(kernels: Kernels, names: list[str]) -> Kernels:
    for name in set(names) - _REFERENCES.keys():
        raise StartupError(
            f"{REFERENCE_KERNELS_VARIABLE} names {name!r}; the kernels are {', '.join(_REFERENCES)}."
        )
    references: dict[str, Any] = {name: _REFERENCES[name] for name in names}
    if "rotate_and_attend" in names:
        references |= {"rotate_and_store": REFERENCE.rotate_and_store, "attend": REFERENCE.attend}
    if "attend" in references:
        references["plan_attention"] = REFERENCE.plan_attention
    if references.keys() & {"rotate_and_store", "attend"}:
        references["rotate_and_attend"] = None
    words = f"{kernels.name} (torch for {', '.join(names)})"
    return replace(kernels, name=words, graphable=False, **references) if names else kernels
