"""Puts our own GEMMs under a transformers model's linear layers and embeddings, in place of their weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.kernels.matrices import AnyMatrix, Matrix
from thinkgate.engine.layers.linear import Linear, linear
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.shard import Shard
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.hf.replacement import Split

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


class Linears:
    """The layers in use, in one list, so that a quantized copy is another list."""

    def __init__(self, options: LoadOptions) -> None:
        self.layers: list[Linear] = []
        self._options = replace(options, quantization=None)
        self._takes_any_dtype = kernels_for(options.device).pack is not None
        self._embeddings: set[int] = set()
        """Of the layers that turn tokens into states or states into logits."""

    def load(self, module: Any, stored: str, split: Split, weights: Weights) -> None:
        """Read this rank's part of a layer that transformers has left without its weight."""
        shard, shape = self._options.shard, (module.out_features, module.in_features)
        outputs = (
            shard.part(shape[0]) if split in (Split.OUTPUTS, Split.OUTPUTS_THEN_GATHER) else range(shape[0])
        )
        inputs = shard.part(shape[1]) if split in (Split.INPUTS, Split.INPUTS_OF_WHOLE) else range(shape[1])
        matrix = weights.weight(stored.removesuffix(".weight"), shape, outputs, inputs)
        del module.weight
        stand_in = module._parameters["weight"] = self._add(matrix, (len(outputs), len(inputs)), False)
        module.forward = partial(self._multiply, stand_in.number, module, split)

    def adopt(self, hf_model: Any) -> None:
        """Replace the layers that still have the weights which transformers loaded."""
        stand_ins: dict[int, _Weight] = {}
        head = hf_model.get_output_embeddings()
        for module in filter(_is_replaceable, hf_model.modules()):
            weight, transposed = module.weight, isinstance(module, Conv1D)
            if not isinstance(weight, _Weight):
                if id(weight) not in stand_ins:  # Else it is tied to an earlier one.
                    matrix = Matrix(weight.data.T if transposed else weight.data)
                    stand_ins[id(weight)] = self._add(matrix, weight.shape, transposed)
                stand_in = module._parameters["weight"] = stand_ins[id(weight)]
                if not isinstance(module, nn.Embedding):
                    module.forward = partial(self._multiply, stand_in.number, module, Split.NONE)
            if isinstance(module, nn.Embedding) or module is head:
                self._embeddings.add(cast(_Weight, module.weight).number)

    def quantize(self, scheme: Quantization) -> None:
        """In place, layer by layer. The embedding and the LM head keep 8 bits, as in a native model."""
        for index, layer in enumerate(self.layers):
            self.layers[index] = layer.quantized("int8" if index in self._embeddings else scheme)

    def quantized(self, scheme: Quantization) -> list[Linear]:
        with self.using(list(self.layers)):
            self.quantize(scheme)
            return self.layers

    @contextmanager
    def using(self, layers: list[Linear]) -> Iterator[None]:
        usual, self.layers = self.layers, layers
        try:
            yield
        finally:
            self.layers = usual

    def _add(self, matrix: AnyMatrix, shape: Sequence[int], transposed: bool) -> _Weight:
        self.layers.append(linear([matrix], self._options))
        return _Weight(self, len(self.layers) - 1, torch.Size(shape), transposed, self._options)

    def _multiply(self, index: int, module: Any, split: Split, inputs: Tensor) -> Tensor:
        shard, rows, bias = self._options.shard, inputs.reshape(-1, inputs.shape[-1]), module.bias
        if split is Split.INPUTS_OF_WHOLE:
            rows = _part(rows, shard)
        outputs = self.layers[index](rows if self._takes_any_dtype else rows.to(self._options.dtype))
        if split in (Split.INPUTS, Split.INPUTS_OF_WHOLE):
            outputs = shard.sum(outputs)
        elif split is Split.OUTPUTS_THEN_GATHER:
            outputs = shard.join(outputs, module.out_features)
        outputs = outputs.to(inputs.dtype).view(*inputs.shape[:-1], outputs.shape[1])
        if bias is None:
            return outputs
        return outputs + (_part(bias, shard) if split is Split.OUTPUTS else bias)


def _part(values: Tensor, shard: Shard) -> Tensor:
    part = shard.part(values.shape[-1])
    return values[..., part.start : part.stop]


class _Weight(Tensor):
    """Stands where a module's weight was. A family that computes with it directly gets it unpacked, once."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(cls: Any, _: Linears, __: int, shape: torch.Size, ___: bool, options: LoadOptions) -> Any:
        return Tensor._make_wrapper_subclass(cls, shape, dtype=options.dtype, device=options.device)

    def __init__(
        self, linears: Linears, number: int, shape: torch.Size, transposed: bool, _: LoadOptions
    ) -> None:
        self.linears, self.number, self.transposed = linears, number, transposed

    @cached_property
    def unpacked(self) -> Tensor:
        identity = torch.eye(self.shape[0 if self.transposed else 1], dtype=self.dtype, device=self.device)
        by_input = self.linears.layers[self.number](identity)
        return by_input if self.transposed else by_input.T.contiguous()

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if func is torch.ops.aten.embedding.default:
            weight, ids = args[:2]
            rows = weight.linears.layers[weight.number].rows(ids.flatten())
            return rows.to(weight.dtype).reshape(*ids.shape, weight.shape[1])
        args, kwargs = tree_map_only(cls, lambda weight: weight.unpacked, (args, kwargs or {}))
        return func(*args, **kwargs)


@contextmanager
def narrow_weights(weights: Weights) -> Iterator[None]:
    """Within this, transformers leaves the 16-bit weights that `Linears` will replace as they are stored.

    It loads each tensor in the dtype of the empty parameter. Names change on the way, so shapes decide.
    """
    dtypes = defaultdict(set)
    for stored in weights.files.headers.values():
        dtypes[stored.shape].add(_NARROW.get(stored.dtype))

    def narrowed(module: nn.Module, name: str, empty: nn.Parameter) -> Any:
        if name != "weight" or not _is_replaceable(module) or not empty.is_meta:
            return None
        dtype, *others = dtypes[tuple(empty.shape)] or [None]
        return (
            nn.Parameter(empty.to(dtype)) if dtype and not others and empty.dtype == torch.float32 else None
        )

    with nn.modules.module.register_module_parameter_registration_hook(narrowed):
        yield


def _is_replaceable(module: Any) -> bool:
    return isinstance(module, nn.Embedding) or type(module).forward in (nn.Linear.forward, Conv1D.forward)
