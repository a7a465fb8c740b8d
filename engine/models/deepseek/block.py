"""What the blocks of these models are built from."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from typing import Self

import torch
from torch import Tensor

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.matrices import AnyMatrix, same_layout
from thinkgate.engine.layers.linear import linear
from thinkgate.engine.modeling.base import LoadOptions


class Block:
    def quantized(self, scheme: Quantization) -> Self:
        """A copy in which each part that can be rounded is. It shares the rest, and so the cache."""

        def rounded(part: object) -> object:
            if isinstance(part, list):
                return [rounded(each) for each in part]
            return part.quantized(scheme) if hasattr(part, "quantized") else part

        result = copy.copy(self)
        vars(result).update({name: rounded(part) for name, part in vars(self).items()})
        return result


class Projections(Block):
    """Projections of one input. Neighbours of the same format share a GEMM, and each result is a view of that."""

    def __init__(self, projections: Sequence[Sequence[AnyMatrix]], options: LoadOptions) -> None:
        """Each has the outputs of its matrices, in turn."""
        runs: list[list[AnyMatrix]] = []
        self._sizes: list[list[int]] = []
        for matrices in projections:
            if not (runs and same_layout([*runs[-1], *matrices])):
                runs.append([])
                self._sizes.append([])
            runs[-1] += matrices
            self._sizes[-1].append(sum(len(matrix.weight) for matrix in matrices))
        self._linears = [linear(run, options) for run in runs]

    def __call__(self, inputs: Tensor) -> list[Tensor]:
        results = zip(self._linears, self._sizes, strict=True)
        return [part for layer, sizes in results for part in layer(inputs).split(sizes, 1)]


def grouped_gemm(inputs: Tensor, weights: Tensor) -> Tensor:
    """[tokens, groups, inputs] by [groups, inputs, outputs] to [tokens, groups, outputs], with no copy."""
    output = inputs.new_empty(*inputs.shape[:2], weights.shape[2])
    torch.bmm(inputs.transpose(0, 1), weights, out=output.transpose(0, 1))
    return output
