"""Finds a checkpoint's vision tower. Whatever stands in its way leaves the model serving text, and is said."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

import torch

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig, first_line
from thinkgate.engine.images.layouts import ImageLayout
from thinkgate.engine.modeling.base import LoadOptions
from thinkgate.engine.modeling.config import Architecture, is_native
from thinkgate.engine.modeling.weights import FLOATS, Weights
from thinkgate.engine.vision.towers import TOWERS, Tower

_KEPT_IMAGES = 4  # Of the largest size.


@dataclass
class Vision:
    """A tower whose weights are still to be read, or the reason that there is none. A text model has neither."""

    tower: Tower | None = None
    obstacle: str = ""
    weights: Weights | None = None
    decoder: Architecture | None = None

    @classmethod
    def find(cls, config: EngineConfig, checkpoint: Checkpoint, options: LoadOptions) -> Vision:
        if getattr(checkpoint.config, "vision_config", None) is None:
            return cls()
        try:
            tower, weights = _build(config, checkpoint, options), Weights(checkpoint, options)
            _check_tensors(tower, weights)
        except _Obstacle as obstacle:
            return cls(obstacle=str(obstacle))
        return cls(tower, weights=weights, decoder=Architecture.from_config(checkpoint.config))

    def drop(self, obstacle: str) -> None:
        """Leaves the tower unloaded after all."""
        self.tower, self.obstacle = None, obstacle

    @property
    def layout(self) -> ImageLayout | None:
        return self.tower.layout if self.tower else None

    @property
    def has_3d_positions(self) -> bool:
        return self.tower is not None and self.tower.has_3d_positions

    @property
    def kept_tokens(self) -> int:
        """How many embeddings the encoder keeps."""
        return _KEPT_IMAGES * self.tower.layout.max_tokens if self.tower else 0

    @property
    def memory_bytes(self) -> int:
        """For the weights, a pass over the largest image, the embeddings that are kept, and a step's copy."""
        if not (self.tower and self.weights and self.decoder):
            return 0
        itemsize = self.weights.options.dtype.itemsize
        values = sum(each.numel() for each in self.tower.modules.parameters())
        values += 2 * self.kept_tokens * self.decoder.hidden_size
        return values * itemsize + self.tower.scratch_bytes(itemsize)

    def with_spare_positions(self, config: EngineConfig, options: LoadOptions) -> LoadOptions:
        """Returns the target's options. Its rotary table needs a row for each image token of a step."""
        most = config.max_num_batched_tokens + config.max_num_seqs
        return replace(options, spare_positions=most * self.has_3d_positions)

    def load_weights(self) -> None:
        if self.tower and self.weights:
            modules = self.tower.modules.eval().requires_grad_(False)
            tensors = {
                name: self.weights.tensor(_stored(self.weights, name)) for name in modules.state_dict()
            }
            modules.load_state_dict(tensors, assign=True)
            # Pages of the files that stay mapped would count towards the process's memory.
            self.weights = self.weights.renamed({})


class _Obstacle(Exception):
    """The message completes "no images, because"."""


def _build(config: EngineConfig, checkpoint: Checkpoint, options: LoadOptions) -> Tower:
    kind = checkpoint.config.model_type
    if config.language_model_only:
        raise _Obstacle("of --language-model-only")
    if kind not in TOWERS:
        raise _Obstacle(f"the vision tower of the model type {kind!r} is not supported")
    if not is_native(checkpoint.config, options):
        raise _Obstacle("they are not supported on the Transformers backend")
    stored: dict[str, Any] = checkpoint.document("processor_config.json").get("image_processor") or {}
    if not (stored := stored or checkpoint.document("preprocessor_config.json")):
        raise _Obstacle("the checkpoint has no preprocessor_config.json")
    try:
        with torch.device("meta"):
            return TOWERS[kind](checkpoint.config, stored, config.mm_processor_kwargs or {})
    except Exception as error:
        raise _Obstacle(f"transformers cannot build the vision tower ({first_line(error)})") from error


def _check_tensors(tower: Tower, weights: Weights) -> None:
    for name, tensor in tower.modules.state_dict().items():
        header = weights.files.headers.get(_stored(weights, name))
        if not header or header.shape != tensor.shape or header.dtype not in FLOATS:
            raise _Obstacle(f"the checkpoint has no unquantized {name} of shape {list(tensor.shape)}")


def _stored(weights: Weights, name: str) -> str:
    return name if name in weights else f"model.{name}"
