"""Passes of a Gated DeltaNet kernel over a few sequences, as a server would make them."""

import random

import torch

from tests.support.decoders import MAX_NUM_SEQS, make_batch
from thinkgate.engine.kernels.types import DeltaParams, RMSNorm
from thinkgate.engine.layers.state_pool import StatePool
from thinkgate.engine.modeling.base import SETTLED_COLUMN, LoadOptions
from thinkgate.engine.modeling.config import DeltaConfig

LENGTHS = {2: 61, 0: 19}
"""By request index."""


def delta_outputs(kernels, sizes, dtype=torch.float32, device="cpu", chunks=(1, 3, 14, 35), drafts=9):
    """Every token's output. `sizes` are key heads, value heads, key size and value size."""
    generator, rng, delta = torch.Generator().manual_seed(0), random.Random(4), DeltaConfig(*sizes, 4, (0,))
    widths = [delta.channels + delta.value_heads * delta.value_size, 2 * delta.value_heads]

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device)

    # From a head that forgets at once to one that never does. Alike keys make the triangular system hard.
    rates = torch.logspace(1.5, -3, delta.value_heads, device=device)
    params = DeltaParams(
        normal(4, delta.channels), rates, normal(len(rates)), RMSNorm(normal(sizes[3]), 1e-3)
    )
    inputs = {index: (normal(n, sum(widths)) + normal(sum(widths))).to(dtype) for index, n in LENGTHS.items()}
    pool = StatePool(delta, LoadOptions(torch.device(device), dtype, 64))
    pool.allocate(MAX_NUM_SEQS, 32)
    for tensor in pool._by_slot[:-1]:
        tensor.fill_(torch.nan)

    outputs = {index: [] for index in LENGTHS}
    while active := {index: len(done) for index, done in outputs.items() if len(done) < LENGTHS[index]}:
        kept = {index: inputs[index][start:][: rng.choice(chunks)] for index, start in active.items()}
        rejected = {i: min(rng.randint(0, drafts), 64 - active[i] - len(kept[i])) for i in active}
        batch = make_batch([(i, active[i], [0] * (len(kept[i]) + rejected[i])) for i in active], 1, device)
        for index, start in active.items():
            batch.block_table[index, SETTLED_COLUMN] = start + len(kept[index]) - 1
        rows = [part for i in active for part in (kept[i], normal(rejected[i], sum(widths)).to(dtype))]
        view = pool.view(batch)
        operands = torch.cat([*rows, rows[0][:1]]).split(widths, 1)
        mixed = kernels.delta_rule(*operands, params, view.layers[0], view.metadata)
        assert not mixed[-1].any(), "padding"
        for index, first in zip(active, batch.query_start_loc.tolist(), strict=False):
            outputs[index] += mixed[first : first + len(kept[index])]
    return torch.stack([row for rows in outputs.values() for row in rows])
