from contextlib import ExitStack
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from tests.support.dependent_launch import checked_waits
from tests.support.gpus import GPUS
from tests.support.kernels import DEVICE, DTYPES, GPU, TRITON, assert_close, normal, relative_error, use_fp8
from tests.support.operands import matrix_4bit
from thinkgate.engine.kernels.checker import difference
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.gpu import gemm, linear
from thinkgate.engine.kernels.gpu.gemm_tiles import GemmTile
from thinkgate.engine.kernels.gpu.linear import Epilogue, Gemm, Library
from thinkgate.engine.kernels.gpu.moe import ExpertGemm
from thinkgate.engine.kernels.matrices import Encoding, Matrix
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec
from thinkgate.engine.kernels.planar import arranged
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import Activation, Experts, Launch, RMSNorm, Routing, Scoring

HALF = DTYPES[1]
FORMATS = [(Format.FLOATS, 0), (Format.FP8, 0), (Format.FP8, 128), (Format.INT4, 32), (Format.INT4, 128)]
FORMATS += [(Format.FP4, 16), (Format.FP4, 32)]


def name(value):
    return getattr(value, "name", str(value))


def every_candidate(operation, real_spec, thorough):
    """Those of a matrix of real size, once each, with a number of tokens that leaves a tile part empty."""
    gpus = [GPU] if DEVICE == "cuda" or not thorough else [each.gpu for each in GPUS.values()]
    found = {}
    for gpu in gpus:
        for band in operation.bands:
            for candidate in replace(operation, spec=real_spec).candidates(gpu, band):
                if isinstance(candidate, GemmTile):
                    found[replace(candidate, splits=min(candidate.splits, 2), stages=2)] = (
                        candidate.rows + 3 if thorough else 19
                    )
                elif candidate is Library.CUBLAS or DEVICE == "cuda":
                    found[candidate] = 5
    return found.items()


def exact_in_fp8(spec, tokens, device):
    """Each token's every 128 inputs have a size of their own."""
    sizes = 2.0 ** torch.randint(-2, 2, (tokens, 3)).repeat_interleave(128, 1)[:, : spec.inputs]
    return (torch.randint(-2, 3, sizes.shape) * sizes).to(device, spec.dtype)


def signs(size, dtype, device):
    return RMSNorm(normal(size, dtype=dtype).sign(), 1e-6)


def assert_matches(operation, candidate, tokens):
    with ExitStack() as stack:
        if getattr(candidate, "fp8_inputs", candidate is Library.SCALED_MM):
            stack.enter_context(patch.object(MatrixSpec, "random_inputs", exact_in_fp8))
            stack.enter_context(patch.object(linear, "random_norm", signs))
        operands = operation.operands(Case(tokens), torch.device(DEVICE))
    tolerance = 0.03 if DEVICE == "cuda" else 0.01
    for actual, expected in zip(
        operation.run(candidate, operands), operation.reference(operands), strict=True
    ):
        assert difference(actual, expected, tolerance) is None, candidate


@pytest.mark.parametrize(("kind", "group_size"), [*FORMATS, (Format.INT8, 0)], ids=name)
def test_every_candidate_matches_its_reference(monkeypatch, pytestconfig, kind, group_size):
    if kind is Format.FP8:
        use_fp8(monkeypatch)
    thorough = pytestconfig.getoption("thorough")
    real = MatrixSpec(kind, HALF, 4096, 4096, group_size)
    spec = replace(real, outputs=48, inputs=384 if group_size == 128 else 320, bias=True)
    for turn, (candidate, tokens) in enumerate(every_candidate(Gemm(spec), real, thorough)):
        for epilogue in Epilogue if thorough else [list(Epilogue)[turn % 3]]:
            assert_matches(Gemm(spec, epilogue, epilogue is not Epilogue.ADD_NORM), candidate, tokens)


@pytest.mark.parametrize(("kind", "group_size"), FORMATS, ids=name)
def test_every_candidate_for_experts_matches_its_reference(monkeypatch, pytestconfig, kind, group_size):
    if kind is Format.FP8:
        use_fp8(monkeypatch)
    real = MatrixSpec(kind, HALF, 2048, 2048, group_size, experts=128)
    spec = replace(real, outputs=48, inputs=256 if group_size == 128 else 192, bias=True, experts=2)
    candidates = every_candidate(ExpertGemm(spec, 8, False), real, pytestconfig.getoption("thorough"))
    for turn, (tile, tokens) in enumerate(candidates):
        assert_matches(ExpertGemm(spec, 2, gated=turn % 2 == 0), tile, tokens)


@pytest.mark.parametrize("group_size", [0, 128])
def test_torchs_fp8_gemm_is_given_the_layouts_that_it_takes(monkeypatch, group_size):
    def scaled_mm(left, right, left_scales, right_scales, out_dtype):
        """As on CUDA, where torch tells the kind of scaling from the scales' shapes and strides."""
        assert left.is_contiguous() and right.T.is_contiguous() and len(left) % 4 == 0
        widened = []
        for values, scales in ((left, left_scales), (right.T, right_scales.T)):
            assert scales.shape == (len(values), 2 if group_size else 1)
            assert scales.stride() == (1, len(values)) if group_size else scales.is_contiguous()
            widened.append(Matrix(values, scales).dequantized())
        return (widened[0] @ widened[1].T).to(out_dtype)

    use_fp8(monkeypatch)
    operation = Gemm(MatrixSpec(Format.FP8, HALF, 32, 256, group_size, bias=True))
    if DEVICE == "cpu":
        monkeypatch.setattr(torch, "_scaled_mm", scaled_mm)
    elif Library.SCALED_MM not in operation.candidates(GPU, 16):
        pytest.skip("torch has no such GEMM for this GPU")
    assert_matches(operation, Library.SCALED_MM, 5)


def test_a_matrix_that_is_larger_than_the_scratch_memory_is_unpacked_in_parts(monkeypatch):
    monkeypatch.setattr(linear, "_SCRATCH_WEIGHTS", 1)
    assert_matches(Gemm(MatrixSpec(Format.INT4, HALF, 272, 64, 64, bias=True)), Library.CUBLAS, 2)


def test_a_split_sum_does_not_depend_on_which_program_ends_last(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    operation, tile = (
        Gemm(MatrixSpec(Format.FLOATS, torch.float32, 40, 640)),
        GemmTile(16, 32, 64, 4, 2, splits=8),
    )
    operands = operation.operands(Case(3), torch.device(DEVICE))
    (first,) = operation.run(tile, operands)
    start = InterpreterBuilder.set_grid_idx
    monkeypatch.setattr(
        InterpreterBuilder, "set_grid_idx", lambda self, x, y, z: start(self, x, y, 3 * z % 8)
    )
    assert operation.run(tile, operands)[0].equal(first)
    assert_close(first, operation.reference(operands)[0])


def two_gemms(inputs, residual, dependent=False):
    """A norm that one GEMM begins and the next finishes, in more parts than that loads at once, and the reference."""
    size, tile = residual.shape[1], GemmTile(16, 16, 64, 4, 2, weights_left=False)
    down = Matrix(normal(size, inputs.shape[1], dtype=HALF, scale=0.1))
    up, norm = (
        Matrix(normal(16, size, dtype=HALF, scale=0.03)),
        RMSNorm(normal(size, dtype=HALF, scale=3), 0.5),
    )
    output = inputs.new_empty(len(inputs), 16)
    stream = gemm.gemm(
        tile, inputs, down, torch.empty_like(residual), add_norm=(residual, norm), dependent=dependent
    )
    gemm.gemm(replace(tile, step=256, splits=2), stream, up, output, dependent=dependent)
    return output, REFERENCE.gemm(REFERENCE.gemm_add_norm(inputs, down, residual, norm), up)


def test_a_norm_is_shared_between_two_gemms_whatever_other_tokens_hold():
    inputs, residual = normal(4, 64, dtype=HALF), normal(4, 1048, dtype=HALF)
    inputs[1], residual[2, :8], inputs[3], residual[3] = torch.nan, 30_000, 0, 0
    actual, expected = two_gemms(inputs, residual)
    assert actual[[0, 2, 3]].isfinite().all()
    assert_close(actual / 4, expected / 4)


@pytest.mark.skipif(GPU.capability < 90, reason="dependent launch needs sm_90")
def test_a_dependent_launch_waits_before_it_reads():
    with checked_waits() as launches:
        actual, expected = two_gemms(normal(2, 64, dtype=HALF), normal(2, 512, dtype=HALF)[:, :272], True)
    assert launches == [("_gemm", True)] * 2 or DEVICE == "cuda"
    assert relative_error(actual, expected) < 2e-2


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize(("tokens", "count", "renormalize"), [(1, 6, True), (20, 6, False), (70, 3, True)])
def test_experts_match_their_reference(dtype, tokens, count, renormalize):
    gate_up, down = (
        normal(count, 80, 48, dtype=dtype, scale=0.1),
        normal(count, 48, 40, dtype=dtype, scale=0.1),
    )
    experts = Experts(Matrix(gate_up), Matrix(down), Routing(2, renormalize))
    hidden, router_logits = normal(tokens, 48, dtype=dtype), normal(tokens, count, dtype=dtype).round()
    router_logits[:, 1] += 3  # One expert gets more rows than a tile holds.
    assert_close(*(kernels.fused_moe(hidden, router_logits, experts) for kernels in (TRITON, REFERENCE)))


@pytest.mark.parametrize("kind", ["in groups", "by a table", "unbiased"])
def test_other_routers_and_a_clamped_activation_match_their_reference(kind):
    table = torch.randint(12, (9, 3), dtype=torch.int32, device=DEVICE)  # It repeats some experts.
    routing = {
        "in groups": Routing(3, True, Scoring.SIGMOID, 2.5, 4, 2, normal(12, scale=0.3) - 1),
        "by a table": Routing(3, True, Scoring.SQRT_SOFTPLUS, 1.5, table=table),
        "unbiased": Routing(3, False, Scoring.SQRT_SOFTPLUS),
    }[kind]
    matrices = Matrix(normal(12, 32, 16, scale=0.3)), Matrix(normal(12, 16, 16))
    experts, token_ids = (
        Experts(*matrices, routing, Activation(1.0, 1.7, 1.0)),
        table.new_tensor([3] * 5 + [8, 0, 1]),
    )
    operands = normal(8, 16), normal(8, 12, scale=6), experts, token_ids
    assert_close(TRITON.fused_moe(*operands), REFERENCE.fused_moe(*operands))
    operands = normal(3, 40), experts.activation
    assert_close(TRITON.silu_multiply(*operands), REFERENCE.silu_multiply(*operands))


@pytest.mark.parametrize("spoilt", [slice(None), 0], ids=["all logits", "one logit"])
def test_a_token_full_of_nan_disturbs_no_other(spoilt):
    experts = Experts(Matrix(normal(3, 32, 16)), Matrix(normal(3, 16, 16, scale=0.1)), Routing(2, True))
    hidden, router_logits = normal(3, 16), normal(3, 3)
    hidden[1], router_logits[1, spoilt] = torch.nan, torch.nan
    assert_close(*(kernels.fused_moe(hidden, router_logits, experts) for kernels in (TRITON, REFERENCE)))


def test_experts_may_take_their_inputs_in_another_order():
    stacked = replace(
        matrix_4bit(Encoding.INT4, 2, 24, 96), input_order=torch.randperm(96, device=DEVICE) % 80
    )
    inputs, ids = normal(3, 80), torch.tensor([[0, 1]] * 3, device=DEVICE)
    actual = TRITON.expert_gemm(inputs, arranged(stacked, torch.float32), ids)
    assert_close(actual, REFERENCE.expert_gemm(inputs, stacked, ids))


@pytest.mark.parametrize("rows", [3, 6])
def test_an_expert_may_be_chosen_twice_and_another_ranks_gives_zeros(rows):
    stacked, inputs = Matrix(normal(2, 24, 16), None, normal(2, 24)), normal(rows, 16)
    ids = torch.tensor([[1, 1], [-1, 1], [1, 2]], device=DEVICE)
    expected = inputs.repeat_interleave(6 // rows, 0) @ stacked.weight[1].T + stacked.bias[1]
    for kernels in (TRITON, REFERENCE):
        assert_close(kernels.expert_gemm(inputs, stacked, ids), expected * (ids == 1).view(-1, 1))


def test_no_tokens_give_no_rows():
    matrix = arranged(matrix_4bit(Encoding.INT4, 24, 64), torch.float32)
    assert TRITON.gemm(normal(0, 64), matrix, False, Launch.IN_TURN).shape == (0, 24)
