"""Turns the codes that a checkpoint stores into the layout of the 4-bit GEMMs. No code is changed."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import functional

from thinkgate.engine.kernels.matrices import FP4_GROUP_SIZE, Encoding, Matrix4Bit
from thinkgate.engine.modeling.tensor_files import StoredModule

_GROUP_SIZES = (128, 64, 32)


def words_of(codes: range, bits: int) -> range:
    """The int32 words that hold these codes."""
    return range(codes.start * bits // 32, -(-codes.stop * bits // 32))


def unpack(words: Tensor, bits: int) -> Tensor:
    """[..., words] to [..., codes] in uint8, lowest bits first."""
    if bits not in (4, 8):
        raise ValueError(f"weights of {bits} bits")
    packed = words.contiguous().view(torch.uint8)
    return packed if bits == 8 else torch.stack([packed & 15, packed >> 4], -1).flatten(-2)


def trim(codes: Tensor, wanted: range, bits: int) -> Tensor:
    """The wanted codes, out of those in their `words_of`."""
    return codes.narrow(-1, wanted.start % (32 // bits), len(wanted))


def runs_of_inputs(inputs: int, groups: int, stated: Iterable[int | None]) -> Tensor:
    """[inputs]: each one's group. The last group may be short, so the size that the config states comes first."""
    sizes = [size for size in stated if size and size > 0 and -(-inputs // size) == groups]
    if not sizes and inputs % groups:
        raise ValueError(f"{groups} groups for {inputs} inputs")
    return torch.arange(inputs) // (sizes[0] if sizes else inputs // groups)


def from_integers(codes: Tensor, scales: Tensor, zeros: Tensor, groups: Tensor, bits: int) -> Matrix4Bit:
    """Each weight is (code - zero point) * scale.

    `codes` is [outputs, inputs] in uint8, and `scales` and `zeros` are [outputs, groups]. `groups` is [inputs], on
    the host, and gives each input's group, in any order.
    """
    if int(groups.min()) < 0 or int(groups.max()) >= scales.shape[1]:
        raise ValueError(f"group indices beyond its {scales.shape[1]} groups")
    inputs, scales, zeros, groups = torch.arange(len(groups)), scales.float(), zeros.int(), groups.long()
    if bits == 8:
        # A code is two nibbles, which meet the same input as two 4-bit weights.
        inputs, groups = inputs.repeat(2), torch.cat([groups, groups + scales.shape[1]])
        codes, zeros = torch.cat([codes >> 4, codes & 15], 1), torch.cat([zeros >> 4, zeros & 15], 1)
        scales = torch.cat([16 * scales, scales], 1)
    size, columns, block_groups = _arrange(groups)
    block_groups, order = block_groups.to(codes.device), None
    zeros, scales = zeros[:, block_groups], scales[:, block_groups]
    if columns[: len(groups)].equal(torch.arange(len(groups))):
        codes = functional.pad(codes, (0, len(columns) - len(groups)))
    else:
        # A column of padding holds the zero point, so it may meet any input.
        padding, columns = (columns < 0).to(codes.device), columns.clamp_min(0)
        neutral = zeros.to(torch.uint8).repeat_interleave(size, 1)
        codes, inputs = torch.where(padding, neutral, codes[:, columns.to(codes.device)]), inputs[columns]
    if not inputs.equal(torch.arange(len(inputs))):
        order = inputs.to(codes.device)
    # The scale keeps 16 significant bits, which is more than float16 has.
    parameters = (scales.view(torch.int32) + 0x80) & ~0xFF | zeros << 4
    return Matrix4Bit(_in_halves(codes, size), parameters.contiguous(), len(inputs), input_order=order)


def fp4_groups(inputs: range, group_size: int) -> range:
    if inputs.start % group_size or inputs.stop % group_size:
        raise ValueError(f"groups of {group_size} inputs, which this --tensor-parallel-size would cut")
    return range(inputs.start // group_size, inputs.stop // group_size)


def from_fp4(pairs: Tensor, scales: Tensor, global_scale: Tensor | None = None) -> Matrix4Bit:
    """`pairs` is [outputs, inputs / 2], low nibble first. NVFP4 has a global scale, and MXFP4 has none."""
    codes, scales = unpack(pairs, 4), scales.view(torch.uint8)
    outputs, inputs = codes.shape
    weight = _in_halves(functional.pad(codes, (0, -inputs % FP4_GROUP_SIZE)), FP4_GROUP_SIZE)
    if global_scale is None:
        return Matrix4Bit(weight, scales, inputs, None, Encoding.MXFP4)
    if global_scale.numel() != 1:
        raise ValueError(f"{global_scale.numel()} global scales")
    output_scales = global_scale.float().reshape(1).repeat(outputs)
    scales = functional.pad(scales, (0, scales.shape[1] % 2))
    return Matrix4Bit(weight, scales, inputs, None, Encoding.NVFP4, output_scales)


def read_fp4(
    module: StoredModule,
    keys: tuple[str, str],
    outputs: range,
    inputs: range,
    global_scale: Tensor | None = None,
) -> Matrix4Bit:
    """For the usual pair of tensors: [outputs, inputs / 2] codes and [outputs, groups] scales."""
    size, kinds = (32, ("U8", "F8_E8M0")) if global_scale is None else (16, ("F8_E4M3",))
    (all_outputs, pairs), groups = module.shape(keys[0]), fp4_groups(inputs, size)
    if module.dtype(keys[1]) not in (*kinds, None):
        raise ValueError(f"FP4 scales in {module.dtype(keys[1])}")
    scales = module.read(keys[1], [all_outputs, 2 * pairs // size], outputs, groups)
    codes = module.read(keys[0], None, outputs, range(inputs.start // 2, inputs.stop // 2))
    return from_fp4(codes, scales, global_scale)


def _arrange(groups: Tensor) -> tuple[int, Tensor, Tensor]:
    """Sort the columns by group, into blocks of one size that each lie within a group.

    Returns that size, the old column for each new one (-1 for padding), and each block's group.
    """
    ordered, columns = groups.sort(stable=True)
    present, counts = ordered.unique_consecutive(return_counts=True)
    size = next((size for size in _GROUP_SIZES if not (counts % size).any()), _GROUP_SIZES[-1])
    padding = -counts % size
    shifts = (padding.cumsum(0) - padding).repeat_interleave(counts)
    sources = torch.full((int((counts + padding).sum()),), -1)
    sources[torch.arange(len(groups)) + shifts] = columns
    return size, sources, present.repeat_interleave((counts + padding) // size)


def _in_halves(codes: Tensor, size: int) -> Tensor:
    low, high = codes.unflatten(1, (-1, 2, size // 2)).unbind(2)
    return (low | high << 4).flatten(1).contiguous()
