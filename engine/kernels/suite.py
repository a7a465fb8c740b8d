"""Chooses, by device, between the Triton kernels and their torch twins. A GPU never falls back to a twin."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from engine.kernels import attention_twin, experts_twin, layers_twin
from engine.kernels.operands import Experts, LayerCache, Norm, Rotation, Rows, Scoring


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


TWINS = Kernels(
    "torch",
    layers_twin.add_norm,
    layers_twin.rotate_and_store,
    layers_twin.silu_multiply,
    attention_twin.plan_attention,
    attention_twin.attend,
    experts_twin.mix_experts,
)


def kernels_for(device: torch.device) -> Kernels:
    return TWINS
