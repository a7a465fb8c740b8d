import pytest
import torch

from tests.support.kernels import DEVICE, DTYPES, TRITON, assert_close, normal, relative_error, use_fp8
from tests.support.operands import KINDS_OF_4_BITS, matrix_4bit
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.matrices import Matrix
from thinkgate.engine.kernels.quantize import quantize
from thinkgate.engine.kernels.reference import gemm as reference_gemm
from thinkgate.engine.kernels.types import Experts, Fusion, RMSNorm


def fp8_matrix(*shape, groups, bias=None):
    scales = (torch.rand(*shape[:-1], groups, device=DEVICE) + 0.2) / 400
    return Matrix(normal(*shape, scale=60).clamp(-448, 448).to(torch.float8_e4m3fn), scales, bias)


@pytest.mark.parametrize(("tokens", "in_features", "groups"), [(3, 200, 1), (70, 256, 2), (5, 96, 3)])
def test_the_fp8_gemm_matches_its_reference(monkeypatch, tokens, in_features, groups):
    use_fp8(monkeypatch)
    inputs = normal(tokens, in_features) * torch.logspace(-1, 1, in_features, device=DEVICE)
    matrix = fp8_matrix(80, in_features, groups=groups, bias=normal(80))
    actual = TRITON.fp8_gemm(inputs, matrix)
    assert relative_error(actual, reference_gemm.gemm(inputs, matrix)) < 5e-3
    assert relative_error(actual, inputs @ matrix.dequantized().T + matrix.bias) < 5e-2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "count", "renormalize"), [(1, 6, True), (20, 6, False), (70, 3, True)])
def test_experts_match_their_reference(dtype, tokens, count, renormalize):
    gate_up, down = (
        normal(count, 80, 48, dtype=dtype, scale=0.1),
        normal(count, 48, 40, dtype=dtype, scale=0.1),
    )
    experts = Experts(Matrix(gate_up), Matrix(down), 2, renormalize)
    hidden, router_logits = normal(tokens, 48, dtype=dtype), normal(tokens, count, dtype=dtype).round()
    router_logits[:, 1] += 3  # One expert gets more rows than a tile holds.
    assert_close(*(kernels.fused_moe(hidden, router_logits, experts) for kernels in (TRITON, REFERENCE)))


def test_fp8_experts_match_their_reference(monkeypatch):
    use_fp8(monkeypatch)
    experts = Experts(fp8_matrix(4, 128, 64, groups=2), fp8_matrix(4, 64, 64, groups=1), 2, True)
    operands = normal(5, 64), normal(5, 4), experts
    assert relative_error(TRITON.fused_moe(*operands), REFERENCE.fused_moe(*operands)) < 2e-2


def test_a_token_full_of_nan_disturbs_no_other():
    experts = Experts(Matrix(normal(3, 32, 16)), Matrix(normal(3, 16, 16, scale=0.1)), 2, True)
    hidden, router_logits = normal(3, 16), normal(3, 3)
    hidden[1], router_logits[1] = torch.nan, torch.nan
    assert_close(*(kernels.fused_moe(hidden, router_logits, experts) for kernels in (TRITON, REFERENCE)))


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "in_features"), [(2, 288), (19, 72)])
@pytest.mark.parametrize("steps", ["none", "norm", "norm and gate", "residual"])
def test_the_fused_int8_gemm_matches_its_reference(dtype, tokens, in_features, steps):
    weight = torch.randint(-127, 128, (80, in_features), dtype=torch.int8, device=DEVICE)
    bias = normal(80, dtype=dtype) if tokens == 2 else None
    matrix = Matrix(weight, (torch.rand(80, 1, device=DEVICE) + 0.5) / 1000, bias)
    fusion = Fusion(
        RMSNorm(normal(in_features, dtype=dtype), 0.5) if "norm" in steps else None,
        "gate" in steps,
        normal(tokens, 80, dtype=dtype) if steps == "residual" else None,
    )
    operands = normal(tokens, in_features, dtype=dtype, scale=2), matrix, fusion
    assert relative_error(TRITON.quantized_gemm(*operands), REFERENCE.quantized_gemm(*operands)) < 1e-2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "in_features"), [(2, 320), (19, 72)])
@pytest.mark.parametrize("fused", [False, True])
def test_the_int4_gemm_matches_its_reference(dtype, tokens, in_features, fused):
    matrix = quantize(Matrix(normal(80, in_features, scale=0.1), None, normal(80, dtype=dtype)), "int4")
    fusion = (
        Fusion(RMSNorm(normal(in_features, dtype=dtype), 0.5), True, normal(tokens, 40, dtype=dtype))
        if fused
        else Fusion()
    )
    operands = normal(tokens, in_features, dtype=dtype), matrix, fusion
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    assert relative_error(TRITON.quantized_gemm(*operands), REFERENCE.quantized_gemm(*operands)) < tolerance


@pytest.mark.parametrize(("encoding", "group_size"), KINDS_OF_4_BITS)
@pytest.mark.parametrize(("tokens", "dtype"), [(2, DTYPES[0]), (19, DTYPES[1])])
def test_a_checkpoints_4_bit_weights_match_their_reference_alone_and_as_experts(
    encoding, group_size, tokens, dtype
):
    stacked, inputs = (
        matrix_4bit(encoding, 2, 40, 176, group_size=group_size),
        normal(tokens, 176, dtype=dtype),
    )
    tolerance = 1e-5 if dtype == torch.float32 else 1e-2
    operands = inputs, stacked.select(1), Fusion(gated=True)
    assert relative_error(TRITON.quantized_gemm(*operands), REFERENCE.quantized_gemm(*operands)) < tolerance
    operands = inputs, stacked, torch.arange(2 * tokens, device=DEVICE).view(-1, 2) % 2
    assert relative_error(TRITON.expert_gemm(*operands), REFERENCE.expert_gemm(*operands)) < tolerance


@pytest.mark.parametrize("rows", [3, 6])
def test_an_expert_may_be_chosen_twice_and_another_ranks_gives_zeros(rows):
    stacked, inputs = Matrix(normal(2, 24, 16), None, normal(2, 24)), normal(rows, 16)
    ids = torch.tensor([[1, 1], [-1, 1], [1, 2]], device=DEVICE)
    expected = inputs.repeat_interleave(6 // rows, 0) @ stacked.weight[1].T + stacked.bias[1]
    for kernels in (TRITON, REFERENCE):
        assert_close(kernels.expert_gemm(inputs, stacked, ids), expected * (ids == 1).view(-1, 1))
