"""The mirror of `csrc/kernels.h`, and the choice among the instruction sets that the library was built for."""

from __future__ import annotations

import ctypes
from ctypes import CFUNCTYPE, POINTER, Structure, c_bool, c_char_p, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from functools import cache
from importlib.util import find_spec
from itertools import count, takewhile
from typing import Any

import torch

INPUT_BLOCK = 32


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    FLOAT8 = 3
    INT8 = 4
    INT4 = 5
    MXFP4 = 6
    NVFP4 = 7


FORMATS = {torch.float32: Format.FLOAT32, torch.bfloat16: Format.BFLOAT16, torch.float16: Format.FLOAT16}


def _fields(kind: Any, names: str) -> tuple[tuple[str, Any], ...]:
    return tuple((name, kind) for name in names.split())


class Matrix(Structure):
    _fields_ = (
        *_fields(c_void_p, "data scales bias"),
        ("panel_bytes", c_int64),
        *_fields(c_int32, "format outputs inputs group_size"),
        ("round_inputs", c_bool),
    )


class RMSNorm(Structure):
    _fields_ = (("weight", c_void_p), ("epsilon", c_float))


class Rope(Structure):
    _fields_ = (
        ("table", c_void_p),
        *_fields(c_int32, "positions pairs"),
        *_fields(RMSNorm, "query_norm key_norm"),
    )


class KvCache(Structure):
    _fields_ = (
        *_fields(c_void_p, "keys values"),
        *_fields(c_int64, "slot_stride head_stride"),
        *_fields(c_int32, "format kv_heads head_size"),
        *_fields(c_float, "key_scale value_scale"),
    )


class Batch(Structure):
    _fields_ = (
        *_fields(c_void_p, "positions query_starts request_indices block_table skips"),
        *_fields(c_int32, "tokens requests table_stride block_size block_stride column_mask"),
    )


class AttentionParams(Structure):
    _fields_ = (
        *_fields(c_float, "scale softcap"),
        ("window", c_int32),
        ("bidirectional", c_bool),
        ("sinks", c_void_p),
    )


class DecoderLayer(Structure):
    _fields_ = (
        *_fields(RMSNorm, "attention_norm mlp_norm"),
        *_fields(Matrix, "qkv out gate_up down"),
        ("rope", Rope),
        ("attention", AttentionParams),
    )


class DeltaParams(Structure):
    _fields_ = (
        *_fields(c_void_p, "conv decay_rates step_biases"),
        ("norm", RMSNorm),
        *_fields(c_int32, "conv_taps key_heads value_heads key_size value_size"),
    )


class LayerState(Structure):
    _fields_ = (*_fields(c_void_p, "states log terms"), *_fields(c_int32, "format log_rows log_width"))


class SamplingRows(Structure):
    _fields_ = (
        *_fields(c_void_p, "key_low key_high positions top_k mask_indices temperature top_p min_p masks"),
        ("mask_words", c_int32),
    )


class Logits(Structure):
    _fields_ = (("data", c_void_p), ("stride", c_int64), *_fields(c_int32, "format rows vocab_size"))


class Penalties(Structure):
    _fields_ = (
        *_fields(
            c_void_p, "table_indices raw_indices drafts repetition presence frequency counts biases raw"
        ),
        *_fields(c_int32, "max_drafts vocab_size"),
    )


class Samples(Structure):
    _fields_ = (*_fields(c_void_p, "ids chances allowed_logprobs unmasked_ids"), ("width", c_int32))


_DATA, _SIZE, _MATRIX, _CACHE, _BATCH = c_void_p, c_int32, POINTER(Matrix), POINTER(KvCache), POINTER(Batch)


class Backend(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("panel", c_int32),
        ("pack", CFUNCTYPE(None, _DATA, _MATRIX)),
        ("quantize", CFUNCTYPE(None, _MATRIX, _MATRIX)),
        ("gemm", CFUNCTYPE(c_bool, _MATRIX, _DATA, _SIZE, _DATA)),
        ("add_norm", CFUNCTYPE(None, _DATA, _DATA, POINTER(RMSNorm), _SIZE, _SIZE, _DATA, _DATA)),
        ("silu_multiply", CFUNCTYPE(None, _DATA, _SIZE, _SIZE, _DATA)),
        (
            "rotate_and_store",
            CFUNCTYPE(None, _DATA, POINTER(Rope), _DATA, _DATA, _SIZE, _SIZE, _CACHE, _DATA),
        ),
        ("attend", CFUNCTYPE(c_bool, _DATA, _SIZE, _CACHE, _BATCH, POINTER(AttentionParams), _DATA)),
        ("sample", CFUNCTYPE(c_bool, *map(POINTER, (Logits, SamplingRows, Penalties, Samples)))),
        ("sigmoid_multiply", CFUNCTYPE(None, _DATA, _DATA, _SIZE, _SIZE, _DATA)),
        (
            "delta_rule",
            CFUNCTYPE(c_bool, _DATA, _DATA, POINTER(DeltaParams), POINTER(LayerState), _DATA, _SIZE, _DATA),
        ),
    )


def library_path() -> str | None:
    """None if the install had no C compiler."""
    spec = find_spec(f"{__package__}._kernels")
    return spec.origin if spec else None


@cache
def library() -> ctypes.CDLL:
    path = library_path()
    assert path is not None, "only a backend leads here"
    loaded = ctypes.CDLL(path)
    loaded.tg_backend.restype = POINTER(Backend)
    loaded.tg_decoder_layers.restype = c_bool
    loaded.tg_decoder_layers.argtypes = (POINTER(Backend), _DATA, _DATA, _SIZE, _BATCH, *[_DATA] * 4)
    return loaded


@cache
def backends() -> dict[str, Backend]:
    """Those that this CPU can run, fastest first."""
    found = takewhile(bool, map(library().tg_backend, count())) if library_path() else ()
    return {backend.contents.name.decode(): backend.contents for backend in found}


def check(done: bool) -> None:
    if not done:
        raise MemoryError("A CPU kernel could not allocate its scratch memory.")
