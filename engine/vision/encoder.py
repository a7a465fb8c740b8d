"""Turns the images that prompts are about to reach into embeddings, a few layers in each step.

Threads decode the next few images, and the tower takes one at a time, the oldest first. Embeddings are kept by digest
for as long as there is room. Those that a prompt can read without waiting for another image are never dropped. Their
prompt is sure to move on, so room always comes free.
"""

from __future__ import annotations

import logging
from collections import OrderedDict
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from itertools import takewhile

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from thinkgate.engine.config import first_line
from thinkgate.engine.execution.platform import Platform
from thinkgate.engine.execution.transfer import to_device
from thinkgate.engine.modeling.config import Architecture
from thinkgate.engine.protocol import ErrorCode, PromptImage, RequestError
from thinkgate.engine.vision.loader import Vision
from thinkgate.engine.vision.towers import Pass

logger = logging.getLogger(__name__)
_THREADS = 2
_MAX_JOBS = 4  # A decoded image takes up to 100 MB of the host's memory.


@dataclass
class _Job:
    image: PromptImage
    pixels: Future[NDArray[np.float32]]
    layers: Pass | None = None


class Encoder:
    wake: Callable[[], None]
    """Makes an idle engine step again. Any thread may call it."""
    fail: Callable[[int, RequestError], None]
    """Ends the request in a row, after this step. Start-up sets both."""

    def __init__(self, vision: Vision, platform: Platform) -> None:
        self.wanted: dict[int, list[PromptImage]] = {}
        """For each row that has images left to read, those that its next chunk could reach."""
        self._vision, self._platform = vision, platform
        self._token_cost = _token_cost(vision.decoder) if vision.decoder else 1
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._jobs: dict[bytes, _Job] = {}
        self._embeddings: OrderedDict[bytes, Tensor] = OrderedDict()
        """The least recently used first."""
        self._just_encoded: set[bytes] = set()

    def has(self, image: PromptImage) -> bool:
        return image.digest in self._embeddings

    def is_encoding(self, image: PromptImage) -> bool:
        """This holds until the step in which the prompt that waited for the image begins to read it."""
        return bool(self.wanted) and (image.digest in self._jobs or image.digest in self._just_encoded)

    def read(self, image: PromptImage) -> Tensor:
        self._embeddings.move_to_end(image.digest)
        return self._embeddings[image.digest]

    def want(self, row: int, images: list[PromptImage]) -> None:
        if self.wanted.get(row) != images:
            self.wanted[row] = images
            self._plan()

    def forget(self, row: int) -> None:
        if self.wanted.pop(row, None):
            self._plan()

    def _plan(self) -> None:
        """Starts to decode what is wanted, and drops the work that no row wants any more."""
        missing = {each.digest: each for row in self.wanted.values() for each in row if not self.has(each)}
        for digest in self._jobs.keys() - missing:
            self._jobs.pop(digest).pixels.cancel()
        for digest, image in missing.items():
            if digest not in self._jobs and len(self._jobs) < _MAX_JOBS:
                self._jobs[digest] = job = _Job(image, self._threads.submit(self._preprocess, image))
                job.pixels.add_done_callback(lambda _: self.wake())

    def run(self, budget: int) -> int:
        """Launches about as much work as `budget` tokens of a prompt are. Returns how many tokens it was worth."""
        spent = 0
        self._just_encoded.clear()
        while spent < budget and (job := next(iter(self._jobs.values()), None)):
            if job.layers is None and not (job.pixels.done() and self._make_room(job.image)):
                break
            try:
                spent += self._advance(job)
            except Exception as error:
                self._give_up(job.image, error)
        if spent:
            self.wake()
        return spent

    def _preprocess(self, image: PromptImage) -> NDArray[np.float32]:
        if self._vision.tower is None:  # The engine has restarted with less memory than it had.
            raise RuntimeError(f"images are off, because {self._vision.obstacle}")
        return self._vision.tower.preprocess(image)

    def _advance(self, job: _Job) -> int:
        if job.layers is None:
            pixels, tower, weights = job.pixels.result(), self._vision.tower, self._vision.weights
            assert tower and weights
            on_device = to_device(pixels, np.float32, self._platform).to(weights.options.dtype)
            job.layers = tower.encode(on_device, job.image.grid)
        try:
            return -(-next(job.layers) // self._token_cost)
        except StopIteration as end:
            embeddings = end.value
        if len(embeddings) != job.image.num_embeddings:
            raise ValueError(f"it has {len(embeddings)} embeddings for {job.image.num_embeddings} tokens")
        self._embeddings[job.image.digest] = embeddings
        self._just_encoded.add(job.image.digest)
        self._plan()
        return 1

    def _make_room(self, image: PromptImage) -> bool:
        readable = {each.digest for row in self.wanted.values() for each in takewhile(self.has, row)}
        excess = sum(map(len, self._embeddings.values())) + image.num_embeddings - self._vision.kept_tokens
        for digest in [digest for digest in self._embeddings if digest not in readable]:
            if excess > 0:
                excess -= len(self._embeddings.pop(digest))
        self._plan()  # A row may want what was dropped, after an image that it still waits for.
        return excess <= 0 or not self._embeddings

    def _give_up(self, image: PromptImage, cause: Exception) -> None:
        logger.error("An image could not be encoded: %s", first_line(cause))
        error = RequestError(ErrorCode.INTERNAL, f"An image could not be encoded: {first_line(cause)}")
        for row, images in list(self.wanted.items()):
            if any(each.digest == image.digest for each in images):
                self.wanted[row] = list(takewhile(self.has, images))
                self.fail(row, error)
        self._plan()


def _token_cost(arch: Architecture) -> int:
    """About the multiply-adds of one token in the decoder."""
    moe = arch.moe
    width = moe.routing.top_k * moe.intermediate_size + moe.shared_size if moe else arch.intermediate_size
    return len(arch.windows) * arch.hidden_size * (4 * arch.hidden_size + 3 * width)
