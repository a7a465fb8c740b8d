"""Drafters that read the target's hidden states: the MTP module in its own checkpoint, or an EAGLE-3 head."""

from __future__ import annotations

from typing import Literal

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.engine.models.base import DraftHead, LoadOptions, Model
from thinkgate.engine.models.heads.eagle3 import Eagle3Head
from thinkgate.engine.models.heads.mtp import load_mtp
from thinkgate.engine.models.heads.target import Target


def load_head(
    method: Literal["mtp", "eagle3"], checkpoint: Checkpoint, target: Model, options: LoadOptions
) -> DraftHead:
    """From now on the target's `forward` also returns what the head's `project` needs."""
    if not isinstance(target, Target):
        raise StartupError(f"An {method} head cannot read the states of {target.traits.description}.")
    try:
        return (
            load_mtp(checkpoint, target, options)
            if method == "mtp"
            else Eagle3Head(checkpoint, target, options)
        )
    except torch.OutOfMemoryError as error:
        raise StartupError(
            f"The {method} head of {checkpoint.name!r} does not fit in the free memory of {options.device}."
        ) from error
