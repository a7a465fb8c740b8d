import pytest
import torch

from tests.support.kernels import DEVICE, normal
from tests.support.operands import FILTERS, make_rows, varied_logits
from thinkgate.engine.kernels.reference import sampling as reference_sampling

triton_sampling = pytest.importorskip("thinkgate.engine.kernels.gpu.sampling")


def assert_same_tokens(logits, rows):
    assert triton_sampling.sample(logits, rows).tolist() == reference_sampling.sample(logits, rows).tolist()


@pytest.mark.parametrize("name", FILTERS)
def test_tokens_equal_the_references(name):
    assert_same_tokens(*varied_logits(FILTERS[name]))


def test_a_batch_may_mix_filters_and_be_a_view_of_wider_half_precision_logits():
    logits = normal(len(FILTERS), 700, dtype=torch.float16, scale=2)[:, 3:-4]
    logits[:, ::3] = -torch.inf
    assert_same_tokens(logits, make_rows(list(FILTERS.values())))


@pytest.mark.parametrize("fill", [torch.nan, torch.inf, -torch.inf, 3e38])
def test_a_row_of_garbage_gives_an_id_in_range(fill):
    settings = [(1e-44, 5, 0.5, 0.5), (torch.nan, -1, torch.nan, 2.0), (0.5, 2, 0.9, 0.0), (0.5, 0, 0.1, 0.0)]
    logits = torch.full((len(settings), 100), fill, device=DEVICE)
    logits[:, 7] = -fill
    assert all(0 <= token < 100 for token in triton_sampling.sample(logits, make_rows(settings)).tolist())
