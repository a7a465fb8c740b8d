"""Puts our GEMMs under a transformers model's experts. The router and the activation stay the family's own."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

from torch import Tensor

from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix
from thinkgate.engine.kernels.reference.moe import by_expert
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.layers.moe import stack_experts
from thinkgate.engine.modeling.tensor_files import module_of
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.hf.replacement import Source

Projection = Callable[[Tensor, Tensor], Tensor]
"""`expert_gemm`, of inputs and expert ids."""


class RankExperts:
    """Stands for the `forward` of an experts module. It holds this rank's experts, and sums over the ranks."""

    def __init__(self, module: Any, sources: dict[str, Source], weights: Weights) -> None:
        """`sources` is by the names of the module's two matrices, of which it has only the shapes."""
        self._shard = weights.options.shard
        self._activation = module._apply_gate if module.has_gate else module.act_fn
        self._held = self._shard.part(len(module.down_proj))
        self._up, self._down = (
            self._projection(module, name, source, weights) for name, source in sources.items()
        )

    def __call__(self, hidden: Tensor, expert_ids: Tensor, shares: Tensor) -> Tensor:
        """[tokens, hidden], with [tokens, top k] of the other two, to [tokens, hidden]."""
        ids = expert_ids - self._held.start
        results = self._down(self._activation(self._up(hidden, ids)), ids).unflatten(0, ids.shape)
        return self._shard.sum((shares[:, None].to(results.dtype) @ results)[:, 0].to(hidden.dtype))

    def _projection(self, module: Any, name: str, source: Source, weights: Weights) -> Projection:
        options = replace(weights.options, quantization=None)
        kernels, each = kernels_for(options.device), self._read(module, name, source, weights)
        if kernels.pack:
            outputs = getattr(module, name).shape[2 if module.is_transposed else 1]
            return partial(_in_turn, [linear(parts, options) for parts in each], outputs)
        stacked = stack_experts(list(each), options, module_of(source.names[0])[0])
        return lambda inputs, ids: kernels.expert_gemm(inputs, stacked, ids)

    def _read(self, module: Any, name: str, source: Source, weights: Weights) -> Iterator[list[AnyMatrix]]:
        """Each expert's parts, as [outputs, inputs]."""
        shape, biases = getattr(module, name).shape[1:], getattr(module, f"{name}_bias", None)
        first, shape = source.names[0], shape[::-1] if module.is_transposed else shape
        for expert in self._held:
            if not source.is_as_stored:
                part_shape = [shape[0] // len(source.parts), shape[1]]
                parts = [weights.weight(module_of(part[expert])[0], part_shape) for part in source.parts]
            else:
                parts = [weights.weight(first, shape, expert=expert, transposed=module.is_transposed)]
            if biases is not None:
                parts = [
                    replace(p, bias=b) for p, b in zip(parts, biases[expert].chunk(len(parts)), strict=True)
                ]
            yield parts


def _in_turn(experts: list[Callable[[Tensor], Tensor]], outputs: int, inputs: Tensor, ids: Tensor) -> Tensor:
    return by_expert(inputs, experts, outputs, ids)
