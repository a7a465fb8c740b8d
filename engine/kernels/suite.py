"""Chooses, by device, between the Triton kernels and their torch twins. A GPU never falls back to a twin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.kernels import attention_twin, experts_twin, layers_twin, products_twin
from engine.kernels.operands import Experts, Fold, LayerCache, Matrix, Norm, Rotation, Rows, Scoring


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
    folded_product: Callable[[Tensor, Matrix, Fold], Tensor]
    fp8_product: Callable[[Tensor, Matrix], Tensor] | None
    """None on a device with no FP8 arithmetic, where such weights are widened as they are loaded."""


TWINS = Kernels(
    "torch",
    layers_twin.add_norm,
    layers_twin.rotate_and_store,
    layers_twin.silu_multiply,
    attention_twin.plan_attention,
    attention_twin.attend,
    experts_twin.mix_experts,
    products_twin.folded_product,
    None,
)


def kernels_for(device: torch.device) -> Kernels:
    if device.type != "cuda":
        return TWINS
    return triton_kernels(fp8=torch.cuda.get_device_capability(device) >= (8, 9))


def triton_kernels(*, fp8: bool) -> Kernels:
    # Triton is not installed everywhere that the CPU path runs.
    from engine.kernels import attention, attention_plan, experts, folded, layers, products

    return Kernels(
        "Triton",
        layers.add_norm,
        layers.rotate_and_store,
        layers.silu_multiply,
        attention_plan.plan_attention,
        attention.attend,
        experts.mix_experts,
        folded.folded_product,
        products.product if fp8 else None,
    )
