"""The Transformers backend: any causal text model that transformers has, behind the engine's `Model`."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import Quantization, StartupError
from thinkgate.engine.kernels.dispatch import kernels_for
from thinkgate.engine.models.base import Batch, LoadOptions
from thinkgate.engine.models.hf.backbone import fix_rotary_scaling, split
from thinkgate.engine.models.hf.linears import Linears, narrow_weights
from thinkgate.engine.models.hf.loader import quantization_method, read_pretrained, reporting
from thinkgate.engine.models.hf.probe import SAMPLE_TOKENS, choose_executor


class TransformersModel:
    def __init__(self, hf_model: Any, options: LoadOptions) -> None:
        self._hf_model, self._options = hf_model, options
        self._own_weights: Callable[[], AbstractContextManager[None]] = nullcontext
        if _packs(options):
            _ = self._linears
        fix_rotary_scaling(hf_model, options)
        self._backbone, self._lm_head = split(hf_model, options.device)
        self._embedding = hf_model.get_input_embeddings()
        self.config = self._backbone.config
        rng = torch.Generator().manual_seed(0)
        sample = torch.randint(self.config.vocab_size, (SAMPLE_TOKENS,), generator=rng, dtype=torch.int32)
        self._executor, traits = choose_executor(self._backbone, sample.to(options.device), options)
        words = f"{traits.description}, {kernels_for(options.device).name} kernels"
        # Only now: the trial's tolerances leave no room for rounded inputs.
        if options.quantization:
            self._linears.quantize(options.quantization)
            words += f", {options.quantization} linear layers"
        self.traits = replace(traits, description=words, vocab_size=self._lm_head.vocab_size)
        for layer in self._backbone.layers:
            layer.register_forward_hook(lambda *_: options.progress.advance())

    @cached_property
    def _linears(self) -> Linears:
        return Linears(self._hf_model, self._options)

    def quantized(self, scheme: Quantization) -> TransformersModel:
        """As a native model's."""
        linears, result = self._linears, copy.copy(self)
        result._own_weights = partial(linears.using, linears.quantized(scheme))
        return result

    def embed(self, tokens: Tensor) -> Tensor:
        return self._embedding(tokens)

    def set_aux_hidden_state_layers(self, layers: Sequence[int]) -> None:
        """As a native model's. Several residual streams (DeepSeek-V4) lie side by side."""
        if layers and not self._backbone.layers:
            raise StartupError(f"A draft head cannot read the layers of a {self.config.model_type} model.")
        self._backbone.aux_layers = tuple(layers)

    def allocate_cache(self, blocks: int, block_size: int) -> None:
        self._executor.allocate_cache(blocks, block_size)

    def forward(self, batch: Batch) -> Tensor:
        with self._own_weights():
            return self._executor.run(batch, batch.tokens)

    def logits(self, hidden: Tensor) -> Tensor:
        with self._own_weights():
            return self._lm_head(hidden[:, : self._lm_head.hidden_size])

    def release(self, req_index: int) -> None:
        self._executor.release(req_index)


def load_transformers(checkpoint: Checkpoint, options: LoadOptions) -> TransformersModel:
    config, name = checkpoint.config, f"the model {checkpoint.name!r}"
    if config.is_encoder_decoder:
        raise StartupError(f"Cannot load {name}: {config.model_type} is an encoder-decoder model.")
    if options.quantization and options.shard.size > 1:
        raise StartupError(f"Cannot quantize {name} over several ranks; drop --quantization or -tp.")
    narrow = _packs(options) and not quantization_method(config)
    with reporting(name):
        with narrow_weights(checkpoint.folder) if narrow else nullcontext():
            hf_model = read_pretrained(_builder(config), config, options, checkpoint.folder)
        model = TransformersModel(hf_model, options)
    if method := quantization_method(config):
        model.traits = replace(model.traits, description=f"{model.traits.description}, {method} widened")
    return model


def _packs(options: LoadOptions) -> bool:
    """Sharded weights stay with transformers."""
    return kernels_for(options.device).pack is not None and options.shard.size == 1


def _builder(config: Any) -> Any:
    """Some multimodal models, which can serve text as well, are not listed as causal."""
    if type(config) in MODEL_FOR_CAUSAL_LM_MAPPING:
        return AutoModelForCausalLM
    from transformers import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, AutoModelForImageTextToText

    if type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return AutoModelForImageTextToText
    raise ValueError(f"{config.model_type} is not a causal language model")
