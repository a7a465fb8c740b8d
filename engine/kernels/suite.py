"""Chooses the kernels for a device: Triton on a GPU, C on a CPU, or their torch twins where no C was built.

A GPU never falls back to a twin.
"""

from __future__ import annotations

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from engine.config import StartupError
from engine.kernels import attention_twin, experts_twin, layers_twin, products_twin, sampling_twin
from engine.kernels.cpu import abi, ops
from engine.kernels.cpu.matrix import PackedMatrix
from engine.kernels.operands import (
    Experts,
    Fold,
    Int4Matrix,
    LayerCache,
    Matrix,
    Norm,
    Rotation,
    Rows,
    Scoring,
)
from engine.kernels.sampling_twin import SampleRows

CPU_KERNELS_VARIABLE = "THINKGATE_CPU_KERNELS"


@dataclass(frozen=True)
class Kernels:
    """The twins' docstrings say what each of these does."""

    name: str
    add_norm: Callable[[Tensor, Tensor | None, Norm], tuple[Tensor, Tensor]]
    rotate_and_store: Callable[[Tensor, Rotation, Tensor, Tensor, LayerCache], Tensor]
    silu_multiply: Callable[[Tensor], Tensor]
    plan_attention: Callable[[Rows, int, int], Any]
    attend: Callable[[Tensor, LayerCache, Any, Scoring], Tensor]
    mix_experts: Callable[[Tensor, Tensor, Experts], Tensor]
    folded_product: Callable[[Tensor, Matrix | Int4Matrix, Fold], Tensor]
    sample: Callable[[Tensor, SampleRows], Tensor]
    fp8_product: Callable[[Tensor, Matrix], Tensor] | None = None
    """None on a device with no FP8 arithmetic, where such weights are widened as they are loaded."""
    pack: Callable[[Sequence[Matrix], torch.dtype], PackedMatrix] | None = None
    """For kernels whose GEMMs read a layout of their own."""


TWINS = Kernels(
    "torch",
    layers_twin.add_norm,
    layers_twin.rotate_and_store,
    layers_twin.silu_multiply,
    attention_twin.plan_attention,
    attention_twin.attend,
    experts_twin.mix_experts,
    products_twin.folded_product,
    sampling_twin.sample,
)


def kernels_for(device: torch.device) -> Kernels:
    if device.type == "cuda":
        return triton_kernels(fp8=torch.cuda.get_device_capability(device) >= (8, 9))
    return cpu_kernels(os.environ.get(CPU_KERNELS_VARIABLE) or next(iter(abi.backends()), TWINS.name))


@cache
def cpu_kernels(name: str) -> Kernels:
    if name == TWINS.name:
        return TWINS
    if name not in abi.backends():
        usable = ", ".join([*abi.backends(), TWINS.name])
        raise StartupError(f"{CPU_KERNELS_VARIABLE} is {name!r}; this install and CPU can run {usable}.")
    native = ops.Ops(abi.backends()[name])
    return replace(
        TWINS,
        name=f"C ({name})",
        add_norm=native.add_norm,
        rotate_and_store=native.rotate_and_store,
        silu_multiply=native.silu_multiply,
        plan_attention=ops.plan_attention,
        attend=native.attend,
        sample=native.sample,
        pack=partial(PackedMatrix.pack, native.backend),
    )


def triton_kernels(*, fp8: bool) -> Kernels:
    # Triton is not installed everywhere that the CPU path runs.
    from engine.kernels import attention, attention_plan, experts, folded, layers, products, sampling_search

    return Kernels(
        "Triton",
        layers.add_norm,
        layers.rotate_and_store,
        layers.silu_multiply,
        attention_plan.plan_attention,
        attention.attend,
        experts.mix_experts,
        folded.folded_product,
        sampling_search.sample,
        products.product if fp8 else None,
    )
