from dataclasses import replace

import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, TRITON, normal
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.reference.penalties import PenaltyMetadata

VOCAB_SIZE = 2500


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("size", [2400, VOCAB_SIZE, 2600])
def test_the_kernel_matches_its_reference_for_a_vocabulary_of_any_padding(dtype, size):
    def integers(values):
        return torch.tensor(values, dtype=torch.int32, device=DEVICE)

    counts, biases = torch.randint(7, (3, VOCAB_SIZE), device=DEVICE).short(), normal(3, VOCAB_SIZE)
    biases[:, ::9] = -torch.inf
    drafts = integers([[5, 5, -1, 2100], [5, 8, -7, 2100]])
    weights = 1 + normal(4).abs(), normal(4), normal(4)
    rows = PenaltyMetadata(
        integers([2, -1, 0, 0]), drafts, *weights, counts, biases, integers([1, 0, -1, -1]), None
    )
    logits, results = normal(4, size, dtype=dtype), []
    for kernels in (TRITON, REFERENCE):
        raw = torch.zeros(3, VOCAB_SIZE, device=DEVICE)
        results.append((kernels.apply_penalties(logits, replace(rows, raw=raw)), raw))
    torch.testing.assert_close(*results)
    assert results[0][1][1, :2400].equal(logits[0, :2400].float())
