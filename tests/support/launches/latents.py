"""The attention and hyper-connections of DeepSeek-V3.2 and V4-Flash, on one of eight ranks."""

from dataclasses import replace
from functools import partial

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.latent_types import (
    HyperConnection,
    LatentKeys,
    PagedRows,
    RowSteps,
    TokenPlaces,
)
from thinkgate.engine.kernels.types import FP8_CODES, RMSNorm

wide = partial(blank, dtype=torch.float32)


def paged(width, dtype=torch.bfloat16, ratio=1, ring=False):
    size = 4 if ring else 128
    return PagedRows(
        blank(999, size // ratio, width, dtype=dtype), indices(256, 1024), size, 1023 if ring else -1, ratio
    )


def selection(kernels, places, keys, budget):
    tokens = len(places.lengths)
    queries = kernels.rotate_rows(blank(tokens, 64, 128), RowSteps(table=wide(8192, 64)), places)
    scores = kernels.score_entries(queries, blank(tokens, 64), keys, places)
    return kernels.select_entries(scores, places, keys.ratio, budget)


def v3(kernels, places, dtype):
    tokens, table = len(places.lengths), wide(8192, 64)
    places, rows, keys = (
        replace(places, skips=blank(tokens, dtype=torch.int64)),
        paged(576, dtype),
        paged(128, dtype),
    )
    kernels.store_rows(blank(tokens, 576), RowSteps(512, 1e-6, wide(512), table=table), places, rows)
    kernels.store_rows(blank(tokens, 128), RowSteps(128, 1e-6, wide(128), wide(128), table), places, keys)
    for selected in (None, selection(kernels, places, keys, 2048)):
        queries = blank(tokens, 16, 512), blank(tokens, 16, 64)
        kernels.attend_latents(*queries, LatentKeys(rows, selected), places, 0.1, None)


def v4(kernels, places, dtype):
    tokens = len(places.lengths)
    queries = kernels.rotate_rows(blank(tokens, 8, 512), RowSteps(512, 1e-6, table=wide(8192, 64)), places)
    for ratio, halves in ((4, 2), (128, 1)):
        inputs = paged(1024 * halves, ring=True)
        kernels.store_rows(blank(tokens, 1024 * halves), RowSteps(), places, inputs)
        kernels.pool_entries(inputs, wide(ratio, 512 * halves), 512, places)
        selected = selection(kernels, places, paged(128, dtype, 4), 512) if ratio == 4 else None
        keys = LatentKeys(paged(512, dtype, ratio), selected, paged(512, dtype, ring=True), 128)
        kernels.attend_latents(queries, None, keys, places, 0.1, wide(8))
    kernels.attend_latents(queries, None, replace(keys, entries=None), places, 0.1, wide(8))
    for mixes in (24, 4):
        connection = HyperConnection(
            wide(mixes, 16384), wide(mixes), wide(mixes), 20, 1e-6, RMSNorm(blank(4096), 1e-6)
        )
        kernels.mix_streams(blank(tokens, 4, 4096), blank(tokens, 4096), wide(tokens, 5, 4), connection)


def launch(kernels, tokens, share):
    requests = min(tokens, 256)
    places = TokenPlaces(*(indices(count) for count in (tokens, tokens, tokens, requests + 1, requests)))
    for model, dtype in [(v4, torch.bfloat16), (v3, FP8_CODES), (v3, torch.bfloat16), (v4, FP8_CODES)][share][
        : 1 if share.step else None
    ]:
        model(kernels, places, dtype)
