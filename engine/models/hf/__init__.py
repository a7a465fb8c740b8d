"""The Transformers backend: any causal text model that transformers has, behind the engine's `Model`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import Quantization, StartupError
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.modeling.base import Batch, LoadOptions
from thinkgate.engine.modeling.cache_spec import WindowLayout
from thinkgate.engine.modeling.weights import Weights
from thinkgate.engine.models.hf.backbone import fix_rotary_scaling, split
from thinkgate.engine.models.hf.linears import Linears, narrow_weights
from thinkgate.engine.models.hf.loader import read_pretrained, reporting, text_model_class
from thinkgate.engine.models.hf.paged import PagedExecutor
from thinkgate.engine.models.hf.probe import SAMPLE_TOKENS, choose_executor


class TransformersModel:
    def __init__(self, checkpoint: Checkpoint, options: LoadOptions) -> None:
        weights, kernels = Weights(checkpoint, options), kernels_for(options.device)
        self._linears = Linears(options)
        self._own_weights: Callable[[], AbstractContextManager[None]] = nullcontext
        with narrow_weights(weights) if kernels.pack else nullcontext():
            hf_model = read_pretrained(*text_model_class(checkpoint.config), weights, self._linears)
        self._hf_model = hf_model
        if kernels.pack:
            self._linears.adopt(hf_model)
        fix_rotary_scaling(hf_model, options)
        self._backbone, self._lm_head = split(hf_model, options.device)
        self._embedding = hf_model.get_input_embeddings()
        self.config = self._backbone.config
        rng = torch.Generator().manual_seed(0)
        sample = torch.randint(self.config.vocab_size, (SAMPLE_TOKENS,), generator=rng, dtype=torch.int32)
        self._executor, traits = choose_executor(self._backbone, sample.to(options.device), options)
        words = f"{traits.description}, {kernels.name} kernels{weights.describe()}"
        # Only now: the trial's tolerances leave no room for rounded inputs.
        if options.quantization:
            self._linears.adopt(hf_model)
            self._linears.quantize(options.quantization)
            words += f", {options.quantization} linear layers"
        self.traits = replace(traits, description=words, vocab_size=self._lm_head.vocab_size)
        for layer in self._backbone.layers:
            layer.register_forward_hook(lambda *_: options.progress.advance())

    def quantized(self, scheme: Quantization) -> TransformersModel:
        """As a native model's."""
        linears, result = self._linears, copy.copy(self)
        linears.adopt(self._hf_model)
        result._own_weights = partial(linears.using, linears.quantized(scheme))
        return result

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding(tokens)

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        """As a native model's. Several residual streams (DeepSeek-V4) lie side by side."""
        if layers and not self._backbone.layers:
            raise StartupError(f"A draft head cannot read the layers of a {self.config.model_type} model.")
        self._backbone.aux_layers = tuple(layers)

    def allocate_cache(self, blocks: int, block_size: int, windows: WindowLayout | None = None) -> None:
        if isinstance(self._executor, PagedExecutor):
            self._executor.allocate_cache(blocks, block_size, windows)
        else:
            self._executor.allocate_cache(blocks, block_size)

    def forward(self, batch: Batch) -> Tensor:
        with self._own_weights():
            return self._executor.run(batch, batch.tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._own_weights():
            return self._lm_head(hidden[:, : self._lm_head.hidden_size])

    def move_kv(self, sources: Tensor, destinations: Tensor) -> None:
        self._executor.move_kv(sources, destinations)

    def release(self, req_index: int) -> None:
        self._executor.release(req_index)


def load_transformers(checkpoint: Checkpoint, options: LoadOptions) -> TransformersModel:
    with reporting(f"the model {checkpoint.name!r}"):
        return TransformersModel(checkpoint, options)
