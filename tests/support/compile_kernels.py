"""Compiles every kernel for some GPUs, with no GPU, by running the real launchers on tensors with no storage.

`python -m tests.support.compile_kernels L4 H100` prints one JSON line for each compilation.
"""

import argparse
import json
import os
import re
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import patch

import torch
import triton
from triton.backends.compiler import GPUTarget

from tests.support.gpus import GPUS
from tests.support.launches import attention, delta_rule, gemm, latents, sampler
from thinkgate.engine.kernels.dispatch import triton_kernels
from thinkgate.engine.kernels.tuning.dry_run import compiling_kernels

MODULES = {
    "attention": attention,
    "delta_rule": delta_rule,
    "gemm": gemm,
    "latents": latents,
    "sampler": sampler,
}


def describe(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as binary:
        binary.write(kernel.asm["cubin"])
        binary.flush()
        usage = subprocess.check_output(
            [triton.knobs.nvidia.cuobjdump.path, "-res-usage", binary.name], text=True
        )
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    text = kernel.asm["ptx"]
    found = [word for word in ("tcgen05.mma", "wgmma", "mma.sync", "cp.async", "setp.gt.f32") if word in text]
    resources = {"shared": kernel.metadata.shared, "warps": kernel.metadata.num_warps}
    if kernel.metadata.launch_pdl:
        before, wait, _ = text.partition("griddepcontrol.wait")
        resources["waits first"] = bool(wait) and not re.search(r"\b(ld|st|atom|red|cp)\.\S*global", before)
    return {**resources, "registers": registers, "stack": stack, "instructions": found}


def compile_for(number, gpu, share, modules):
    driver = SimpleNamespace(
        get_current_device=lambda: number,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", gpu.capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    run, seen = triton.JITFunction.run, set()

    def report(function, *arguments, grid, warmup, **options):
        kernel = run(function, *arguments, grid=grid, warmup=True, **options)
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            call = {"gpu": gpu.name, "name": kernel.name, "tokens": tokens, "default": is_default}
            print(json.dumps(call | describe(kernel)))

    # This is how start-up compiles, and it leaves every kernel in Triton's cache for the second pass.
    with compiling_kernels():
        for *_, launch in launches(triton_kernels(gpu), share, modules):
            launch()
    with patch.object(triton.JITFunction, "run", report):
        for tokens, is_default, launch in launches(triton_kernels(gpu), share, modules):  # noqa: B007
            launch()


def launches(kernels, share, modules):
    """Yields each with its token count and whether it is a default. Only a whole run takes every candidate."""
    for tokens in (1, 2048, 2, 16, 17, 320):
        for module in modules:
            yield tokens, True, partial(module.launch, kernels, tokens, share)
    for operation in kernels.choices.operations if share.step is None else ():
        for tokens in operation.bands:
            operands = operation.operands(operation.cases(tokens, 32768)[0], torch.device("meta"))
            for rank, candidate in enumerate(operation.candidates(kernels.choices.gpu, tokens)):
                yield tokens, rank == 0, partial(operation.run, candidate, operands)


def compiled(whole=(), divided=()):
    """In processes of their own: the interpreter cannot be turned off in one that has it on.

    The GPUs in `whole` get every candidate. Those in `divided` get the defaults, for half of the shapes in turn.
    """
    environment = os.environ | {"TRITON_INTERPRET": "0"}

    def run(arguments):
        command = [sys.executable, "-m", "tests.support.compile_kernels", *arguments]
        return subprocess.check_output(command, cwd=Path(__file__).parents[2], env=environment, text=True)

    jobs = [[name] for name in whole] + [
        [name, f"--half={number % 2}"] for number, name in enumerate(divided)
    ]
    with ThreadPoolExecutor(2) as pool:
        return [json.loads(line) for text in pool.map(run, jobs) for line in text.splitlines()]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gpus", nargs="*")
    parser.add_argument("--half", type=int)
    parser.add_argument("--only", nargs="+", choices=MODULES, default=list(MODULES))
    arguments = parser.parse_args()
    share = slice(None) if arguments.half is None else slice(arguments.half, None, 2)
    for number, name in enumerate(arguments.gpus):
        compile_for(number, GPUS[name].gpu, share, [MODULES[key] for key in arguments.only])
