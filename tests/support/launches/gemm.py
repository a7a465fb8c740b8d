"""GEMMs and experts, at the sizes of Qwen3-8B, Qwen3-30B-A3B and gpt-oss.

A thorough run looks each operation up, so that all of its candidates are compiled. The formats take turns with the
epilogues, since all pairs would take an hour. A quick run compiles a few defaults.
"""

from dataclasses import replace
from functools import partial

import torch

from tests.support.launches import blank, indices
from thinkgate.engine.kernels.gpu import gemm
from thinkgate.engine.kernels.gpu.linear import Epilogue, Gemm
from thinkgate.engine.kernels.gpu.moe import ExpertGemm, fused_moe
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec
from thinkgate.engine.kernels.tuning.choices import Choices
from thinkgate.engine.kernels.tuning.operation import Case
from thinkgate.engine.kernels.types import Activation, Experts, Routing, Scoring

META, BF16 = torch.device("meta"), torch.bfloat16
OPERATIONS = [
    Gemm(MatrixSpec(Format.INT4, BF16, 24576, 4096, 128), Epilogue.GATE, normed=True),
    Gemm(MatrixSpec(Format.INT8, BF16, 4096, 12288), Epilogue.ADD_NORM),
    ExpertGemm(MatrixSpec(Format.FP8, BF16, 1536, 2048, 128, experts=128), 8, gated=True),
    ExpertGemm(
        MatrixSpec(Format.FP4, BF16, 5760, 2880, 32, bias=True, experts=128),
        4,
        True,
        Activation(7.0, 1.702, 1.0),
    ),
    Gemm(MatrixSpec(Format.FLOATS, BF16, 4096, 4096), Epilogue.ADD_NORM),
    Gemm(MatrixSpec(Format.FP8, BF16, 6144, 4096, 128), normed=True),
    Gemm(MatrixSpec(Format.FP4, BF16, 24576, 4096, 16), Epilogue.GATE, normed=True),
    ExpertGemm(MatrixSpec(Format.FLOATS, BF16, 2048, 768, experts=128), 8, gated=False),
    ExpertGemm(MatrixSpec(Format.INT4, BF16, 1536, 2048, 128, experts=128), 8, gated=True),
    ExpertGemm(MatrixSpec(Format.FP4, BF16, 512, 4096, 32, experts=256), 6, True, Activation(10.0)),
    ExpertGemm(MatrixSpec(Format.FP4, BF16, 2880, 2880, 32, bias=True, experts=128), 4, gated=False),
]
_QUICK = 4


def launch(kernels, tokens, share):
    gpu, thorough = kernels.choices.gpu, share.step is None
    choices = kernels.choices if thorough else Choices(gpu)
    if tokens not in (1, 2048):
        return
    for operation in OPERATIONS if thorough else OPERATIONS[:_QUICK][share]:
        if gpu.has_fp8 or operation.spec.format is not Format.FP8:
            operation.run(choices.of(operation, tokens), operation.operands(Case(tokens), META))
    if tokens > 1 or share.start:
        return
    gate_up, down = (
        MatrixSpec(Format.FLOATS, BF16, *shape, experts=128) for shape in [(1536, 2048), (2048, 768)]
    )
    experts = Experts(gate_up.random(META), down.random(META), Routing(8, True))
    fused_moe(Choices(gpu), blank(1, 2048), blank(1, 128), experts)
    wide = partial(blank, dtype=torch.float32)
    for routing in (
        Routing(8, True, Scoring.SIGMOID, 2.5, 8, 4, wide(128)),
        Routing(6, True, Scoring.SQRT_SOFTPLUS, 1.5, table=indices(1000, 6)),
    ):
        fused_moe(Choices(gpu), blank(1, 2048), wide(1, 128), replace(experts, routing=routing), indices(1))
    if gpu.capability >= 90:
        _, stream, matrix, *_ = OPERATIONS[0].operands(Case(1), META)
        tile = choices.of(OPERATIONS[0], 1)
        gemm.gemm(tile, stream, matrix, blank(1, 12288), gated=True, dependent=True)
