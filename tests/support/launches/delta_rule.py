"""The recurrent layers of Qwen3.5-27B."""

from functools import partial

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.types import (
    DeltaParams,
    LayerState,
    RMSNorm,
    StateMetadata,
)


def launch(kernels, tokens, share):
    wide = partial(blank, dtype=torch.float32)
    params = DeltaParams(wide(4, 10240), wide(48), wide(48), RMSNorm(wide(128), 1e-6))
    state = LayerState(wide(9, 48, 128, 128), blank(9, 41, 10336))
    metadata = StateMetadata(indices(min(tokens, 256), 6), indices(tokens))
    kernels.delta_rule(blank(tokens, 16384), blank(tokens, 96), params, state, metadata)
