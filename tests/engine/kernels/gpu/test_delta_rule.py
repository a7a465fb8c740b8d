import pytest
import torch

from tests.support.delta_rule import delta_outputs
from tests.support.kernels import DEVICE, DTYPES, TRITON, relative_error
from thinkgate.engine.kernels.dispatch import REFERENCE


@pytest.mark.parametrize(
    ("dtype", "sizes"), [(DTYPES[0], (2, 4, 12, 8)), (DTYPES[1], (1, 1, 16, 72))], ids=str
)
def test_the_delta_rule_matches_its_reference_under_chunks_and_rejected_drafts(dtype, sizes):
    actual = delta_outputs(TRITON, sizes, dtype, DEVICE, chunks=(1, 18, 35))
    expected = delta_outputs(REFERENCE, sizes, dtype, DEVICE, chunks=[64], drafts=0)
    tolerance = {torch.float32: 1e-5, torch.float16: 5e-3, torch.bfloat16: 4e-2}[dtype]
    assert relative_error(actual, expected) < tolerance
