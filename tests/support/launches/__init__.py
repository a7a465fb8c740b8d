"""Calls of every kernel at real sizes, on tensors with no storage, for `compile_kernels`.

Each module has `launch(kernels, tokens, share)`. `share` is a slice, by which a quick run divides long lists among
its GPUs. Every candidate of an operation that a call looks up is compiled too.
"""

import torch


def blank(*shape, dtype=torch.bfloat16):
    return torch.empty(shape, dtype=dtype, device="meta")


def indices(*shape):
    return blank(*shape, dtype=torch.int32)
