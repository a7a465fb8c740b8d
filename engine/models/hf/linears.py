"""Puts our own GEMMs under a transformers model's linear layers and embeddings, in place of their weights."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only
from transformers.pytorch_utils import Conv1D

from thinkgate.engine.config import Quantization
from thinkgate.engine.kernels.types import Matrix
from thinkgate.engine.layers.linear import Linear, linear
from thinkgate.engine.models.base import LoadOptions
from thinkgate.engine.startup.footprint import stored_tensors

_NARROW = {"BF16": torch.bfloat16, "F16": torch.float16}


class Linears:
    """The layers in use, in one list, so that a quantized copy is another list."""

    def __init__(self, hf_model: Any, options: LoadOptions) -> None:
        self.layers: list[Linear] = []
        self._embeddings: set[int] = set()
        """Of the layers that turn tokens into states or states into logits."""
        stand_ins: dict[int, _Weight] = {}
        head, options = hf_model.get_output_embeddings(), replace(options, quantization=None)
        for module in filter(_is_replaceable, hf_model.modules()):
            weight, transposed = module.weight, isinstance(module, Conv1D)
            if id(weight) not in stand_ins:  # Else it is tied to an earlier one.
                stand_ins[id(weight)] = _Weight(self, len(self.layers), weight.shape, transposed, options)
                self.layers.append(linear([Matrix(weight.data.T if transposed else weight.data)], options))
            stand_in = module._parameters["weight"] = stand_ins[id(weight)]
            if isinstance(module, nn.Embedding) or module is head:
                self._embeddings.add(stand_in.number)
            if not isinstance(module, nn.Embedding):
                module.forward = partial(self._multiply, stand_in.number, module)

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

    def _multiply(self, index: int, module: Any, inputs: Tensor) -> Tensor:
        outputs = self.layers[index](inputs.reshape(-1, inputs.shape[-1]))
        outputs = outputs.view(*inputs.shape[:-1], outputs.shape[1])
        return outputs if module.bias is None else outputs + module.bias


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
def narrow_weights(folder: Path) -> Iterator[None]:
    """Within this, transformers leaves the 16-bit weights that `Linears` will take over as they are stored.

    It loads each tensor in the dtype of the empty parameter. Names change on the way, so shapes decide.
    """
    dtypes = defaultdict(set)
    for stored in stored_tensors(folder):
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
