"""Loads a checkpoint as a native model where there is one for it, and on the Transformers backend otherwise."""

from __future__ import annotations

import logging
from dataclasses import replace

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.base import LoadOptions, Model
from thinkgate.engine.modeling.config import (
    FAMILIES,
    HYBRID_FAMILIES,
    LATENT_FAMILIES,
    Architecture,
    is_native,
    text_config,
    unsupported,
)
from thinkgate.engine.modeling.kv_scales import read_kv_scales
from thinkgate.engine.models.deepseek.model import DeepseekModel
from thinkgate.engine.models.llama import LlamaModel
from thinkgate.engine.models.qwen3_5 import HybridModel

logger = logging.getLogger(__name__)


def load_model(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    try:
        return (
            _load_with_fp8_cache(checkpoint, options) if options.fp8_kv_cache else _load(checkpoint, options)
        )
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights of {checkpoint.name!r} do not fit in the free memory of {options.device}; free "
            "some, or use a smaller model, a 4-bit or FP8 checkpoint or a larger --tensor-parallel-size."
        ) from error


def _load_with_fp8_cache(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    scales = read_kv_scales(checkpoint)
    model = _load(checkpoint, replace(options, kv_scales=scales))
    if model.traits.paged:
        words = f"{model.traits.description}, an FP8 KV cache{' with its own scales' if scales else ''}"
        model.traits = replace(model.traits, description=words)
    else:
        logger.warning(
            "The model %r has no paged KV cache, so --kv-cache-dtype has no effect.", checkpoint.name
        )
    return model


def _load(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    if is_native(checkpoint.config, options):
        if text_config(checkpoint.config).model_type in LATENT_FAMILIES:
            return DeepseekModel(checkpoint, options)
        hybrid = Architecture.from_config(checkpoint.config).delta
        return HybridModel(checkpoint, options) if hybrid else LlamaModel(checkpoint, options)
    if options.implementation == "thinkgate":
        raise StartupError(
            f"thinkgate's native models ({', '.join(FAMILIES + HYBRID_FAMILIES + LATENT_FAMILIES)}) cannot run "
            f"{checkpoint.name!r}, which has {unsupported(checkpoint.config)}; use --model-impl auto."
        )
    # Importing transformers' model code takes seconds.
    from thinkgate.engine.models.hf import load_transformers

    return load_transformers(checkpoint, options)
