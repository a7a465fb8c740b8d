"""The vision tower's part in start-up: its runner, its memory, and its way to the request manager."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from thinkgate.engine.config import StartupError
from thinkgate.engine.core.request_manager import RequestManager
from thinkgate.engine.core.scheduler import Scheduler
from thinkgate.engine.execution.model_runner import ModelRunner
from thinkgate.engine.modeling.base import Model
from thinkgate.engine.models.self_draft import SelfDraft
from thinkgate.engine.protocol import RequestError
from thinkgate.engine.startup.memory import GIB, CachePlan
from thinkgate.engine.vision.encoder import Encoder
from thinkgate.engine.vision.feed import ImageFeed
from thinkgate.engine.vision.loader import Vision
from thinkgate.engine.vision.runner import ImageRunner, SpatialRunner

logger = logging.getLogger(__name__)


def image_runner(model: Model, target: Model, vision: Vision, feed: ImageFeed) -> Callable[..., ModelRunner]:
    """Returns what makes this model's runner, from the arguments of `ModelRunner`."""
    if vision.has_3d_positions and (model is target or isinstance(model, SelfDraft)):
        return partial(SpatialRunner, feed=feed)
    return partial(ImageRunner, feed=feed) if vision.tower and model is target else ModelRunner


def plan_with_tower(plan: Callable[[int], CachePlan], vision: Vision) -> CachePlan:
    """`plan` takes the bytes to leave free. Drops a tower that would stop start-up, or halve the context."""
    without = plan(0)
    if not (needed := vision.memory_bytes):
        return without
    with suppress(StartupError):
        if 2 * (beside := plan(needed)).max_model_len > without.max_model_len:
            return beside
    vision.drop(f"the vision tower needs {needed / GIB:.1f} GiB that the KV cache cannot spare")
    logger.warning(
        "Serving no images, because %s. To serve them, lower --max-model-len or the image size in "
        "--mm-processor-kwargs, or raise --gpu-memory-utilization.",
        vision.obstacle,
    )
    return without


def connect_encoder(encoder: Encoder, scheduler: Scheduler, requests: RequestManager) -> None:
    def fail(row: int, error: RequestError) -> None:
        sequence = scheduler.running[row]

        def fail_if_open() -> None:
            if sequence.request.id in requests.sequences:
                requests.fail(sequence, error)

        requests.inbox.put(fail_if_open)

    encoder.wake, encoder.fail = partial(requests.inbox.put, lambda: None), fail
