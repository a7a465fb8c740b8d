import pytest
import torch

from tests.support.decoders import load, make_batch, save_tiny
from tests.support.dependent_launch import checked_waits
from tests.support.kernels import DEVICE, DTYPES, GPU, TRITON, relative_error
from thinkgate.engine.kernels.checker import difference
from thinkgate.engine.kernels.dispatch import REFERENCE
from thinkgate.engine.kernels.gpu.gemm_tiles import GemmTile
from thinkgate.engine.kernels.gpu.linear import Gemm, Library
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import Launch
from thinkgate.engine.layers.fused_gpu import DenseLayer


@pytest.fixture
def choose(monkeypatch):
    """Stands for the tuner: each GEMM takes its first tile, or cuBLAS, and attention its one launch."""

    def choose(launch, library=lambda operation: False):
        def of(operation, tokens):
            candidates = operation.candidates(GPU, operation.band(tokens))
            if isinstance(operation, Gemm):
                tile = next(each for each in candidates if isinstance(each, GemmTile))
                return Library.CUBLAS if library(operation) else tile
            if isinstance(operation, DenseLayer) and launch not in candidates:
                pytest.skip("this GPU has no dependent launch")
            return launch if isinstance(operation, DenseLayer) else candidates[1]

        monkeypatch.setattr(TRITON.choices, "of", of)
        monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: TRITON)

    return choose


@pytest.mark.skipif(DEVICE == "cuda", reason="launches are counted in the interpreter")
@pytest.mark.parametrize("quantization", [None, "int4"])
def test_a_dense_layer_is_five_launches_and_each_waits_for_its_inputs(
    tmp_path, monkeypatch, choose, quantization
):
    save_tiny(tmp_path, "qwen3", num_hidden_layers=2)
    batch = make_batch([(0, 0, [5, 9])])
    monkeypatch.setattr("thinkgate.engine.kernels.dispatch.cpu_kernels", lambda name: REFERENCE)
    expected = load(tmp_path, quantization=quantization).forward(batch)
    choose(Launch.DEPENDENT)
    model = load(tmp_path, quantization=quantization)
    with checked_waits() as launches:
        actual = model.forward(batch)
    first, *layers, last = [each for each in launches if each[0] != "_plan"]
    assert first == last == ("_add_norm", False)
    assert layers == [("_gemm", True), ("_attend", True), *[("_gemm", True)] * 3] * 2
    assert len(launches) == len(layers) + 3
    assert relative_error(actual, expected) < 1e-4


@pytest.mark.parametrize(
    ("launch", "library"),
    [
        (Launch.CUBLAS, lambda gemm: False),
        (Launch.IN_TURN, lambda gemm: gemm.normed),
        (Launch.IN_TURN, lambda gemm: not gemm.normed),
        (Launch.DEPENDENT, lambda gemm: False),
    ],
    ids=["cuBLAS", "cuBLAS after our norms", "our GEMMs after its norms", "dependent"],
)
def test_any_mix_of_our_gemms_and_cublas_gives_the_same_layer(choose, launch, library):
    choose(launch, library)
    shapes = [(96, 64), (64, 128), (128, 64), (64, 64)]
    operation = DenseLayer(tuple(MatrixSpec(Format.INT4, DTYPES[1], *shape, 64) for shape in shapes))
    operands = operation.operands(Case(3), torch.device(DEVICE))
    for actual, expected in zip(operation.run(launch, operands), operation.reference(operands), strict=True):
        assert difference(actual, expected, operation.tolerance) is None
