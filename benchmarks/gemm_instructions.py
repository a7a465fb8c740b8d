"""Counts the instructions for each weight in our GEMM's main loop, from the machine code. It needs no GPU.

    python -m benchmarks.gemm_instructions [--gpu NAME] [--tokens N] [--every-tile]

An H100 issues about 30e12 thread instructions a second, and reads 6e12 4-bit weights or 3e12 8-bit ones. So a loop
is bound by memory only with at most about 4 instructions for a 4-bit weight, and 6 for an 8-bit one. This fails if
a default tile needs more. The GEMM is the gate and up projection of Qwen3-8B, with its norm and its activation.
"""

import argparse
import math
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.gpus import GPUS
from thinkgate.engine.kernels.gpu.gemm_tiles import GemmTile, dense_tiles
from thinkgate.engine.kernels.gpu.linear import Epilogue, Gemm
from thinkgate.engine.kernels.matrix_spec import Format, MatrixSpec
from thinkgate.engine.kernels.tuning.operation import Case

FORMATS = {
    "int4, groups of 128": (Format.INT4, 128),
    "int4, groups of 64": (Format.INT4, 64),
    "int4, groups of 32": (Format.INT4, 32),
    "MXFP4": (Format.FP4, 32),
    "NVFP4": (Format.FP4, 16),
    "int8": (Format.INT8, 0),
    "FP8, by output": (Format.FP8, 0),
    "FP8, by block": (Format.FP8, 128),
}
LIMITS = {4: 4, 8: 6}


def compiled(operation: Gemm, tile: GemmTile, tokens: int) -> Any:
    run, kernels = triton.JITFunction.run, []

    def compile_only(function: Any, *arguments: Any, warmup: bool, **options: Any) -> None:
        kernels.append(run(function, *arguments, warmup=True, **options))

    with patch.object(triton.JITFunction, "run", compile_only):
        operation.run(tile, operation.operands(Case(tokens), torch.device("meta")))
    return kernels[-1]


def main_loop(kernel: Any) -> list[str]:
    """The longest stretch that ends in a jump back and has a matrix instruction."""
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-sass", binary.name]
        text = subprocess.run(command, capture_output=True, check=True, text=True).stdout
    code = {int(address, 16): line for address, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", text)}
    loops = [
        [line for address, line in code.items() if int(target[1], 16) <= address <= end]
        for end, last in code.items()
        if (target := re.search(r"BRA.* 0x([0-9a-f]+)", last))
    ]
    return max((loop for loop in loops if any("MMA" in line for line in loop)), key=len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--gpu", choices=GPUS, default="H100")
    parser.add_argument("--tokens", type=int, choices=(16, 32, 64), default=16)
    parser.add_argument("--every-tile", action="store_true", help="also count the tuner's other candidates")
    arguments = parser.parse_args()
    gpu, too_many = GPUS[arguments.gpu].gpu, []
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    print(f"sm_{gpu.capability}, Triton {triton.__version__}\n")
    print("| Weights | Tile | Instructions a weight |\n|---|---|---|")
    for name, (kind, group_size) in FORMATS.items():
        spec = MatrixSpec(kind, torch.bfloat16, 24576, 4096, group_size)
        tiles = dense_tiles(gpu, spec, arguments.tokens)
        for tile in tiles if arguments.every_tile else tiles[:1]:
            loop = main_loop(compiled(Gemm(spec, Epilogue.GATE, normed=True), tile, arguments.tokens))
            step = math.gcd(tile.step, group_size) if kind is Format.FP8 else tile.step
            each = len(loop) * 32 * tile.warps / (tile.outputs * step)
            print(f"| {name} | {tile} | {each:.2f} |", flush=True)
            too_many += [name] * (tile is tiles[0] and each > LIMITS[spec.bits])
    if too_many:
        sys.exit(f"Too many instructions for {', '.join(too_many)}.")


if __name__ == "__main__":
    main()
