"""The drafters, by the name that `--spec-method` takes. The server reads this too, so it imports none of them."""

from __future__ import annotations

from dataclasses import dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    from thinkgate.engine.config import SpeculativeConfig
    from thinkgate.engine.spec_decode.base import Drafter


@dataclass(frozen=True)
class Method:
    module: str
    """In this package."""
    class_name: str
    model: Literal["required", "optional", "none"]
    """Whether it takes a checkpoint. One that needs none can be chosen by `--draft NAME`."""


METHODS = {
    "draft_model": Method("draft_model", "ModelDrafter", "required"),
    "self": Method("self_draft", "SelfDrafter", "none"),
    "ngram": Method("ngram", "NgramDrafter", "none"),
    "mtp": Method("eagle", "EagleDrafter", "optional"),
    "eagle3": Method("eagle", "EagleDrafter", "required"),
    "dflash": Method("block", "BlockDrafter", "required"),
    "dspark": Method("block", "BlockDrafter", "required"),
}
BLOCK_METHODS = ("dflash", "dspark")
AUTO, OWN_LENGTH = "auto", -1
"""A method and a `num_speculative_tokens` that start-up reads from the drafter's checkpoint."""
_NO_DRAFTS = Method("base", "Drafter", "none")


def drafter_class(config: SpeculativeConfig | None) -> type[Drafter]:
    method = METHODS[config.method] if config and config.method else _NO_DRAFTS
    found: type[Drafter] = getattr(import_module(f"{__package__}.{method.module}"), method.class_name)
    return found
