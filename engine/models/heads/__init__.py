"""Drafters that read the target's hidden states: its own MTP module, an EAGLE-3 head, or a block drafter."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, TypeVar

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.modeling.base import DraftHead, LoadOptions, Model
from thinkgate.engine.models.heads.dflash import BlockModel, DFlashModel
from thinkgate.engine.models.heads.eagle3 import Eagle3Head
from thinkgate.engine.models.heads.mtp import load_mtp
from thinkgate.engine.models.heads.target import Target

Head = TypeVar("Head")


def load_head(
    method: Literal["mtp", "eagle3"], checkpoint: Checkpoint, target: Model, options: LoadOptions
) -> DraftHead:
    """From now on the target's `forward` also returns what the head's `project` needs."""
    if method == "mtp":
        return _load(load_mtp, "MTP head", checkpoint, target, options)
    return _load(Eagle3Head, "EAGLE-3 head", checkpoint, target, options)


def load_block_model(checkpoint: Checkpoint, target: Model, options: LoadOptions) -> BlockModel:
    """From now on the target's `forward` also returns what the model's `store_context` needs."""
    return _load(DFlashModel, "block drafter", checkpoint, target, options)


def _load(
    load: Callable[[Checkpoint, Target, LoadOptions], Head],
    kind: str,
    checkpoint: Checkpoint,
    target: Model,
    options: LoadOptions,
) -> Head:
    if not isinstance(target, Target):
        raise StartupError(f"The {kind} cannot read the states of {target.traits.description}.")
    try:
        return load(checkpoint, target, options)
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The {kind} of {checkpoint.name!r} does not fit in the free memory of {options.device}."
        ) from error
