"""Runs a model whose prompts may hold images.

Only a batch with image tokens runs outside the graphs, which therefore hold what they would for a text model.
"""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.modeling.base import Batch, ImageRows
from thinkgate.engine.state.batch import Ints, RowBatch
from thinkgate.engine.vision.feed import ImageFeed, ImageTokens


class ImageRunner(ModelRunner):
    """Runs the target of a family whose image tokens have ordinary positions."""

    def __init__(self, *arguments: Any, feed: ImageFeed) -> None:
        super().__init__(*arguments)
        self._feed = feed
        self._images: ImageRows | None = None

    def forward(
        self,
        batch: RowBatch,
        tokens: NDArray[np.integer],
        states: Ints | int = 0,
        *,
        eager: bool = False,
        size: int = 0,
    ) -> None:
        if not self._feed.reading:
            super().forward(batch, tokens, states, eager=eager, size=size)
            return
        if found := self._feed.image_tokens(batch):
            self._stage(found)
        super().forward(batch, tokens, states, eager=eager or bool(found), size=size)
        self._images = None
        self._feed.advance(batch)

    def _stage(self, found: list[ImageTokens]) -> None:
        places = np.concatenate([np.column_stack([each.indices, each.positions]) for each in found])
        on_device = to_device(places, np.int64, self.graph_config.platform)
        embeddings = torch.cat([each.embeddings for each in found])
        self._images = ImageRows(on_device[:, 0], embeddings, on_device[:, 1:])

    def _run_model(self, batch: Batch, extra: Tensor) -> Tensor:
        return self.model.forward(replace(batch, images=self._images) if self._images else batch)


class SpatialRunner(ImageRunner):
    """Runs the target of a family with 3-D positions, or a self draft on its KV cache.

    Text after an image has positions before its places. They travel in the field of the upload that is otherwise a
    draft head's. Other drafters have a cache of their own and use the places, which keeps the distances in a text.
    """

    def pack(
        self, batch: RowBatch, tokens: NDArray[np.integer], size: int, states: Ints | int = 0
    ) -> NDArray[np.int32]:
        positions = batch.flat[1] - self._feed.shifts(batch) if self._feed.prompts else batch.flat[1]
        return super().pack(batch, tokens, size, positions)

    def pack_rounds(self, batch: RowBatch, tokens: Ints, size: int, states: Ints) -> NDArray[np.int32]:
        firsts = batch.starts - self._feed.shifts(batch) if self._feed.prompts else batch.starts
        return super().pack_rounds(batch, tokens, size, firsts + np.arange(len(tokens))[:, None])

    def _run_model(self, batch: Batch, extra: Tensor) -> Tensor:
        assert batch.skips is None, "the models with 3-D positions are recurrent, and so take no trees"
        return super()._run_model(replace(batch, rope_positions=extra), extra)
