"""Hyper-connections in torch. This defines what `gpu/hyper_connections.py` computes."""

from __future__ import annotations

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.latent_types import HyperConnection
from thinkgate.engine.kernels.reference.elementwise import add_norm


def mix_streams(
    streams: Tensor, update: Tensor | None, gates: Tensor | None, connection: HyperConnection
) -> tuple[Tensor, Tensor, Tensor]:
    """Write the last block's `update` to [tokens, streams, hidden size] under its `gates`, and read the next's input.

    Returns that input, normed, the new streams, and the next block's gates. Those are [tokens, 1 + streams, streams]
    in float32: how much of the update, and then of each old stream, goes to each new stream. The connection before
    the LM head gives zeros for them.
    """
    tokens, count, _ = streams.shape
    if update is not None and gates is not None:
        streams = (gates.mT @ torch.cat([update[:, None], streams], 1).float()).to(streams.dtype)
    flat, floor = streams.flatten(1).float(), connection.floor
    flat = functional.rms_norm(flat, flat.shape[1:], eps=connection.norm.epsilon)
    mixes = (flat @ connection.weight.T * connection.scales + connection.biases).view(tokens, -1, count)
    inputs = ((mixes[:, :1].sigmoid() + floor) @ streams.float())[:, 0].to(streams.dtype)
    gates = mixes.new_zeros(tokens, 1 + count, count)
    if mixes.shape[1] > 1:
        blend = mixes[:, 2:].softmax(2) + floor
        for dimension in [1, *[2, 1] * (connection.iterations - 1)]:
            blend = blend / (blend.sum(dimension, keepdim=True) + floor)
        gates = torch.cat([2 * mixes[:, 1:2].sigmoid(), blend], 1)
    return add_norm(inputs, None, connection.norm)[0], streams, gates
