"""Where the images of running prompts lie: how far each prompt may run, and what its image tokens are fed.

A token is an image's by its place alone. The same id in a reply or a draft is an ordinary token.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from torch import Tensor

from thinkgate.engine.execution.buffers import BufferLimits
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.protocol import EngineCoreRequest, PromptImage
from thinkgate.engine.state.batch import Ints, RowBatch
from thinkgate.engine.vision.encoder import Encoder
from thinkgate.engine.vision.loader import Vision


@dataclass(frozen=True)
class ImageTokens:
    """Some tokens of one image in a batch."""

    indices: Ints
    embeddings: Tensor
    positions: Ints
    """[tokens, 3]: time, row and column."""


class _Prompt:
    """With 3-D positions, an image takes only as many positions as its longer side, so later text is shifted back."""

    def __init__(self, request: EngineCoreRequest, vision: Vision) -> None:
        self.images = request.images
        is_image = np.array(request.prompt_token_ids) == (vision.tower.token_id if vision.tower else -1)
        self.places = [each.start + is_image[each.start : each.end].nonzero()[0] for each in self.images]
        self.ends = np.array([each.end for each in self.images])
        saved = [(each.num_embeddings - max(each.grid)) * vision.has_3d_positions for each in self.images]
        self.shifts = np.cumsum([0, *saved])
        """After no image, after one, and so on."""


class ImageFeed:
    def __init__(self, vision: Vision, limits: BufferLimits, platform: Platform) -> None:
        self.encoder = Encoder(vision, platform)
        self.reading = self.encoder.wanted.keys()
        """The rows that have image tokens left to run."""
        self.prompts: dict[int, _Prompt] = {}
        """By row, for the running sequences that have images."""
        self.spent = 0
        """How many tokens the encoder's latest work was worth. The step that it slowed sets this back."""
        self._vision, self._reach = vision, limits.prefill_tokens + 1
        self._shifts = np.zeros(limits.max_num_seqs, np.intp)

    def max_chunk(self, row: int, request: EngineCoreRequest, start: int, budget: int) -> int:
        """A chunk stops before an image that is still to be encoded."""
        if row not in self.prompts:
            self.prompts[row] = _Prompt(request, self._vision)
            self._shifts[row] = self.prompts[row].shifts[-1]
        if start >= request.images[-1].end:
            return budget
        self._move_to(row, start)
        missing = (each for each in self.encoder.wanted[row] if not self.encoder.has(each))
        return min(budget, next((max(each.start - start, 0) for each in missing), budget))

    def encode(self, budget: int, is_shared: bool) -> int:
        """Runs the encoder on what is left of a step's token budget, and returns how much it took.

        If the budget `is_shared` with prompts that wait to be admitted, they keep half.
        """
        budget -= budget // 2 * is_shared
        self.spent = self.encoder.run(budget)
        return min(self.spent, budget)

    def is_encoding(self, images: tuple[PromptImage, ...]) -> bool:
        """Another prompt is about to read one of these, and may leave its KV in the prefix cache."""
        return any(map(self.encoder.is_encoding, images))

    def release(self, row: int) -> None:
        if self.prompts.pop(row, None):
            self._shifts[row] = 0
            self.encoder.forget(row)

    def shifts(self, batch: RowBatch) -> Ints:
        """Returns how far each text token's position lies before its place."""
        shifts = self._shifts[batch.flat[0]]
        for row, start, end, offset in self._chunks(batch):
            images_passed = self.prompts[row].ends.searchsorted(np.arange(start, end), "right")
            shifts[offset : offset + end - start] = self.prompts[row].shifts[images_passed]
        return shifts

    def image_tokens(self, batch: RowBatch) -> list[ImageTokens]:
        found = []
        for row, start, end, offset in self._chunks(batch):
            prompt = self.prompts[row]
            for number, image in enumerate(prompt.images):
                first, last = prompt.places[number].searchsorted([start, end]).tolist()
                if first < last:
                    down, across = np.divmod(np.arange(first, last), max(image.grid[1], 1))
                    corner = image.start - prompt.shifts[number]
                    tokens = ImageTokens(
                        indices=prompt.places[number][first:last] + (offset - start),
                        embeddings=self.encoder.read(image)[first:last],
                        positions=corner + np.stack([np.zeros_like(down), down, across], 1),
                    )
                    found.append(tokens)
        return found

    def advance(self, batch: RowBatch) -> None:
        """The batch has been launched."""
        for row, _, end, _ in self._chunks(batch):
            self._move_to(row, end)

    def _chunks(self, batch: RowBatch) -> list[list[int]]:
        """Returns the row, start, end and offset of each run in a prompt that has image tokens left."""
        if not self.reading:
            return []
        runs = np.stack([batch.rows, batch.starts, batch.ends, batch.offsets], 1).tolist()
        return [run for run in runs if run[0] in self.reading]

    def _move_to(self, row: int, place: int) -> None:
        if unread := [each for each in self.prompts[row].images if each.end > place]:
            self.encoder.want(row, [each for each in unread if each.start < place + self._reach])
        else:
            self.encoder.forget(row)
