"""Loads a checkpoint as a native model where there is one for it, and on the Transformers backend otherwise."""

from __future__ import annotations

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.models.base import LoadOptions, Model
from thinkgate.engine.models.config import FAMILIES, is_native, unsupported
from thinkgate.engine.models.llama import LlamaModel


def load_model(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    try:
        return _load(checkpoint, options)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The weights of {checkpoint.name!r} do not fit in the free memory of {options.device}; free "
            "some, or use a smaller model, a 4-bit or FP8 checkpoint or a larger --tensor-parallel-size."
        ) from error


def _load(checkpoint: Checkpoint, options: LoadOptions) -> Model:
    if is_native(checkpoint.config, options):
        return LlamaModel(checkpoint, options)
    if options.implementation == "thinkgate":
        raise StartupError(
            f"thinkgate's native models ({', '.join(FAMILIES)}) cannot run {checkpoint.name!r}, which has "
            f"{unsupported(checkpoint.config)}; use --model-impl auto."
        )
    # Importing transformers' model code takes seconds.
    from thinkgate.engine.models.hf import load_transformers

    return load_transformers(checkpoint, options)
