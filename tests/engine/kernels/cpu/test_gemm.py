import pytest
import torch

from tests.support.kernels import relative_error
from tests.support.operands import KINDS_OF_4_BITS, matrix_4bit
from thinkgate.engine.kernels.matrices import INT4_GROUP_SIZE, Encoding, Matrix
from thinkgate.engine.kernels.quantize import quantize

SHAPES = [(1, 1), (33, 31), (70, 192), (37, 333)]


def random_matrix(outputs, inputs, dtype=torch.bfloat16):
    return Matrix(torch.randn(outputs, inputs).to(dtype), None, torch.randn(outputs))


def unpacked(packed):
    """[outputs, inputs], as the GEMM sees them."""
    inputs = packed.shape[1]
    return (packed(torch.eye(inputs)) - packed(torch.zeros(1, inputs))).T


@pytest.mark.parametrize("stored", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_stored_weights_meet_float32_inputs_in_float32_sums(kernels, stored, shape):
    matrix = random_matrix(*shape, stored)
    packed = kernels.pack([matrix], torch.float32)
    for tokens in (0, 1, 5, 13, 100):
        inputs = torch.randn(tokens, shape[1])
        exact = inputs.double() @ matrix.weight.double().T + matrix.bias
        torch.testing.assert_close(packed(inputs), exact.float(), atol=1e-4, rtol=1e-5)


def test_16_bit_weights_take_two_bytes_each(kernels):
    for stored in (torch.bfloat16, torch.float16):
        assert kernels.pack([random_matrix(64, 96, stored)], torch.float32).data.nbytes == 2 * 64 * 96


def test_parts_are_joined_from_views_with_any_strides_and_read_back_by_row(kernels):
    whole = torch.randn(50, 90).bfloat16()
    parts = [
        Matrix(whole[:7, 5:46]),
        Matrix(whole[9:, 40:81], None, torch.ones(41)),
        Matrix(whole[:41, :3].T),
    ]
    packed, joined = kernels.pack(parts, torch.float32), torch.cat([part.weight for part in parts])
    ids = torch.tensor([50, 0, 7, 33], dtype=torch.int32)
    assert packed.rows(ids).equal(joined[ids])
    assert packed(torch.zeros(1, 41))[0].tolist() == [0] * 7 + [1] * 41 + [0] * 3


def test_every_float16_is_widened_exactly(kernels):
    every = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(torch.float16)[:, None]
    widened = kernels.pack([Matrix(every)], torch.float32)(torch.ones(1, 1))
    torch.testing.assert_close(widened.T, every.float(), atol=0, rtol=0, equal_nan=True)


def test_a_bfloat16_model_rounds_its_inputs_at_most_to_bfloat16(kernels):
    matrix, inputs = random_matrix(40, 100), torch.randn(14, 100)
    packed = kernels.pack([matrix], torch.bfloat16)
    rounded = inputs.bfloat16().float() if "bf16" in kernels.name else inputs
    torch.testing.assert_close(
        packed(inputs), rounded @ matrix.weight.float().T + matrix.bias, atol=1e-4, rtol=1e-4
    )


@pytest.mark.parametrize(("scheme", "max_error"), [("int8", 0.008), ("int4", 0.089)])
@pytest.mark.parametrize("shape", SHAPES[1:], ids=str)
def test_the_quantizer_rounds_as_the_reference_does(kernels, scheme, max_error, shape):
    matrix = random_matrix(*shape, torch.float32)
    matrix.weight[0], matrix.weight[1], matrix.weight[2] = 0, 0.7, matrix.weight[2].abs() + 5
    ours = unpacked(kernels.pack([matrix], torch.float32).quantized(scheme))
    reference = quantize(matrix, scheme).dequantized()
    # A weight halfway between two levels may go either way, and take its group's fit along.
    assert ((ours - reference).abs() < 1e-3).float().mean() > 0.97
    assert relative_error(ours[3:], matrix.weight[3:]) < max_error
    torch.testing.assert_close(ours[:3], matrix.weight[:3], atol=1e-3, rtol=0.06)


@pytest.mark.parametrize("scheme", ["int8", "int4"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_a_quantized_gemm_multiplies_by_the_dequantized_weights(kernels, scheme, shape):
    matrix = random_matrix(*shape)
    packed = kernels.pack([matrix], torch.float32).quantized(scheme)
    # int4 rounds each group of inputs to int8, which loses nothing of these.
    levels = torch.randint(-127, 128, (15, shape[1]))
    levels[:, ::INT4_GROUP_SIZE] = -127
    inputs = levels * torch.rand(15, 1) / 50
    torch.testing.assert_close(
        packed(inputs), inputs @ unpacked(packed).T + matrix.bias, atol=1e-3, rtol=1e-4
    )
    inputs = torch.randn(15, shape[1])
    assert relative_error(packed(inputs), inputs @ unpacked(packed).T + matrix.bias) < 0.01


def test_an_int8_matrix_gives_its_rows_and_an_int4_copy(kernels):
    matrix = random_matrix(40, 70)
    int8 = kernels.pack([matrix], torch.float32).quantized("int8")
    assert relative_error(int8.rows(torch.arange(40)), matrix.weight) < 0.01
    assert relative_error(unpacked(int8.quantized("int4")), matrix.weight) < 0.1


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int8", "int4"])
def test_a_tokens_result_has_the_same_bits_in_any_batch_and_nan_stays_in_its_token(kernels, kind):
    packed = kernels.pack(
        [random_matrix(50, 200)], getattr(torch, kind) if "float" in kind else torch.float32
    )
    packed = packed.quantized(kind) if "int" in kind else packed
    inputs = torch.randn(200, 200)
    inputs[1, 3] = torch.nan
    alone = torch.cat([packed(token[None]) for token in inputs])
    assert alone.isnan().all(1).tolist() == [token == 1 for token in range(200)]
    for tokens in (*range(2, 15), 97, 200):
        torch.testing.assert_close(packed(inputs[:tokens]), alone[:tokens], atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize(("encoding", "group_size"), KINDS_OF_4_BITS)
@pytest.mark.parametrize("shape", [(1, 1), (37, 333)], ids=str)
def test_a_checkpoints_4_bit_weights_meet_float32_inputs_with_the_same_bits_in_any_batch(
    kernels, encoding, group_size, shape
):
    matrix = matrix_4bit(encoding, *shape, group_size=group_size, device="cpu")
    packed, inputs = kernels.pack([matrix], torch.float32), torch.randn(100, shape[1])
    exact = inputs.double() @ matrix.dequantized().double().T + matrix.bias
    torch.testing.assert_close(packed(inputs), exact.float(), atol=1e-4, rtol=1e-5)
    for tokens in (0, 1, 5, 13):
        assert packed(inputs[:tokens]).equal(packed(inputs)[:tokens])


@pytest.mark.parametrize("group_size", [32, 128])
def test_int4_on_request_rounds_the_inputs_of_a_checkpoints_weights_and_shares_them(kernels, group_size):
    matrix, inputs = (
        matrix_4bit(Encoding.INT4, 40, 300, group_size=group_size, device="cpu"),
        torch.randn(7, 300),
    )
    packed = kernels.pack([matrix], torch.float32)
    rounding = packed.quantized("int4")
    assert rounding.data is packed.data
    assert 1e-4 < relative_error(rounding(inputs), packed(inputs)) < 0.01
