import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, TRITON, assert_close, normal
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.types import LayerCache, RMSNorm, RotaryEmbedding

pytestmark = pytest.mark.parametrize("dtype", DTYPES, ids=str)


@pytest.mark.parametrize("first_layer", [True, False])
def test_add_norm_matches_its_reference(dtype, first_layer):
    update, norm = normal(5, 96, dtype=dtype), RMSNorm(normal(96, dtype=dtype), 0.1)
    residual = None if first_layer else normal(5, 96, dtype=dtype)
    results = TRITON.add_norm(update, residual, norm), REFERENCE.add_norm(update, residual, norm)
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "size", "rotary", "normed"),
    [(6, 2, 24, 24, True), (2, 2, 16, 16, False), (4, 2, 24, 6, True), (0, 2, 16, 16, True)],
)
def test_rotate_and_store_matches_its_reference(dtype, heads, kv_heads, size, rotary, normed):
    qkv = normal(4, heads + 2 * kv_heads, size, dtype=dtype)
    norms = [RMSNorm(normal(size, dtype=dtype), 0.1) for _ in range(2 * normed)]
    rope = RotaryEmbedding(normal(10, rotary, scale=0.5), *norms)
    positions, slot_mapping = torch.tensor([[0, 9, 3, 12], [5, 1, 7, 2]], dtype=torch.int32, device=DEVICE)
    results = []
    for kernels in (TRITON, REFERENCE):
        memory = qkv.new_zeros(2, 8, kv_heads, size)
        results.append(
            (kernels.rotate_and_store(qkv, rope, positions, slot_mapping, LayerCache(*memory)), memory)
        )
    for actual, expected in zip(*results, strict=True):
        assert_close(actual, expected)


def test_silu_multiply_matches_its_reference(dtype):
    gate_up = normal(3, 2 * 1100, dtype=dtype)
    assert_close(TRITON.silu_multiply(gate_up), REFERENCE.silu_multiply(gate_up))


@pytest.mark.parametrize("gates", [1, 1100])
def test_sigmoid_multiply_matches_its_reference(dtype, gates):
    operands = normal(3, 1100, dtype=dtype), normal(3, 1200, dtype=dtype)[:, -gates:]
    assert_close(TRITON.sigmoid_multiply(*operands), REFERENCE.sigmoid_multiply(*operands))
