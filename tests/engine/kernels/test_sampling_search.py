import random

import pytest
import torch

from engine.kernels import sampling_twin
from engine.kernels.sampling_twin import SampleRows
from tests.support.kernels import DEVICE, normal

sampling_search = pytest.importorskip("engine.kernels.sampling_search")

WIDTH = 9000
FILTERS = {
    "greedy": (0.0, 20, 0.9, 0.0),
    "none": (1.0, 0, 1.0, 0.0),
    "top-k": (1.5, 3, 1.0, 0.0),
    "top-k and top-p": (0.6, 20, 0.8, 0.0),
    "top-p": (1.0, 0, 0.3, 0.0),
    "min-p": (1.3, 0, 1.0, 0.2),
    "all, with a wide top-k": (2.0, 300, 0.5, 0.1),
    "top-k past the vocabulary": (1.0, 10**6, 0.0, 1.0),
}


def make_rows(settings, masks=None, mask_rows=None):
    chance, count = random.Random(0), len(settings)
    keys = [[chance.randrange(-(2**31), 2**31) for _ in range(count)] for _ in range(2)]
    temperature, top_k, top_p, min_p = zip(*settings, strict=True)
    integers = [*keys, range(1000, 1000 + count), top_k, mask_rows or [-1] * count]
    return SampleRows(
        *torch.tensor(integers, dtype=torch.int32, device=DEVICE),
        *torch.tensor([temperature, top_p, min_p], device=DEVICE),
        torch.zeros(1, 1, dtype=torch.int32, device=DEVICE) if masks is None else masks,
    )


def assert_same_tokens(logits, rows):
    assert sampling_search.sample(logits, rows).tolist() == sampling_twin.sample(logits, rows).tolist()


@pytest.mark.parametrize("name", FILTERS)
def test_tokens_equal_the_twins(name):
    """Flat, peaked, tied, clustered and constant logits; then under a dense, a sparse and a short mask."""
    flat, peaked = normal(WIDTH), normal(WIDTH, scale=4)
    shapes = [flat, peaked, flat.round(), flat.sort().values, flat * 0, peaked - 300, flat, flat]
    masks = torch.randint(-(2**31), 2**31, (2, 250), dtype=torch.int32, device=DEVICE)
    masks[1] = 0
    masks[1, [0, 249]] = torch.tensor([6, -(2**31)], dtype=torch.int32, device=DEVICE)
    rows = make_rows([FILTERS[name]] * len(shapes), masks, [-1] * 6 + [0, 1])
    assert_same_tokens(torch.stack(shapes), rows)


def test_a_batch_may_mix_filters_and_be_a_view_of_wider_half_precision_logits():
    logits = normal(len(FILTERS), 700, dtype=torch.float16, scale=2)[:, 3:-4]
    logits[:, ::3] = -torch.inf
    assert_same_tokens(logits, make_rows(list(FILTERS.values())))


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_row_of_garbage_gives_an_id_in_range(fill):
    settings = [(1e-44, 5, 0.5, 0.5), (torch.nan, -1, torch.nan, 2.0), (0.5, 2, 0.9, 0.0), (0.5, 0, 0.1, 0.0)]
    logits = torch.full((len(settings), 100), fill, device=DEVICE)
    logits[:, 7] = -fill
    assert all(0 <= token < 100 for token in sampling_search.sample(logits, make_rows(settings)).tolist())
