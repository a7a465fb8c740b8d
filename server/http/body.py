"""Reads a request's body as strict JSON. Size, depth and the number of values are refused before it is parsed.

A call into C holds the GIL until it returns, and so holds up every stream. A large body is therefore scanned
in slices, and parsed by the standard library's Python scanner.
"""

from __future__ import annotations

import asyncio
import json
import math
import re
from collections.abc import Iterator
from json import scanner
from typing import Any

import numpy as np
from starlette.requests import Request

from thinkgate.server.errors import ApiError, Json
from thinkgate.server.settings import Limits

_SLICE = 128 << 10
# The Python scanner takes two stack frames for each level.
_MAX_PYTHON_DEPTH = 400
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{},'))
_QUOTE, _OPEN, _CLOSE, _COMMA = range(4)
_STRUCTURE = bytes.maketrans(b'"[{]},', bytes([_QUOTE, _OPEN, _OPEN, _CLOSE, _CLOSE, _COMMA]))
_HIGH, _LOW = r"\\u[dD][89abAB][0-9a-fA-F]{2}", r"\\u[dD][c-fC-F][0-9a-fA-F]{2}"
_HALF_A_PAIR = re.compile(
    rf"\\u[dD](?:[89abAB][0-9a-fA-F]{{2}}(?!{_LOW})|[c-fC-F][0-9a-fA-F]{{2}}(?<!{_HIGH}{_LOW}))"
)
_ESCAPE = 6


async def read_body(request: Request, limits: Limits) -> bytes:
    too_large = f"The request body is larger than {limits.max_body_bytes} bytes (--max-body-bytes)."
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limits.max_body_bytes:
        raise ApiError(too_large, status=413, code="body_too_large")
    body = bytearray()
    try:
        async with asyncio.timeout(limits.client_timeout):
            async for chunk in request.stream():
                body += chunk
                if len(body) > limits.max_body_bytes:
                    raise ApiError(too_large, status=413, code="body_too_large")
    except TimeoutError:
        message = f"The request body did not arrive in {limits.client_timeout:g} s (--client-timeout)."
        raise ApiError(message, status=408, code="upload_timeout") from None
    return bytes(body)


def parse_json(body: bytes, limits: Limits) -> Any:
    try:
        # Windows tools write byte-order marks and UTF-16.
        text = body.decode(json.detect_encoding(body))
        depth = _scan(text, limits)
        decoder: Any = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)
        if len(text) > _SLICE and depth <= _MAX_PYTHON_DEPTH:
            decoder.object_pairs_hook = _object
            decoder.scan_once = scanner.py_make_scanner(decoder)  # type: ignore[attr-defined]
        return decoder.decode(text)
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}.", code="invalid_json") from None


def parse_object(body: bytes, limits: Limits) -> Json:
    value = parse_json(body, limits)
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.", code="invalid_json")
    return value


def _scan(text: str, limits: Limits) -> int:
    """Enforce the limits, and return the depth. Values are counted as commas and opening brackets, plus one."""
    values, depth, max_depth, in_string, tail = 1, 0, 0, False, ""
    for piece in _slices(text):
        tail = _check_surrogates(tail + piece, len(tail))
        # With escaped quotes gone, every other span between quotes is a string, whose brackets do not count.
        kinds = np.frombuffer(
            piece.encode().replace(b'\\"', b"").translate(_STRUCTURE, _NOT_STRUCTURE), np.uint8
        )
        if not len(kinds):
            continue
        quoted = np.logical_xor.accumulate(kinds == _QUOTE) ^ in_string
        kinds, in_string = kinds[~quoted], bool(quoted[-1])
        steps = (kinds == _OPEN).astype(np.int32) - (kinds == _CLOSE)
        max_depth = max(max_depth, depth + int(np.cumsum(steps).max(initial=0)))
        depth += int(steps.sum())
        values += int(np.count_nonzero((kinds == _OPEN) | (kinds == _COMMA)))
        if max_depth > limits.max_json_depth:
            message = f"The request is nested more than {limits.max_json_depth} deep (--max-json-depth)."
            raise ApiError(message, code="json_too_deep")
        if values > limits.max_json_values:
            message = f"The request holds more than {limits.max_json_values} values (--max-json-values)."
            raise ApiError(message, status=413, code="too_many_values")
    _check_surrogates(tail + " " * 2 * _ESCAPE, len(tail))
    return max_depth


def _slices(text: str) -> Iterator[str]:
    """The text with its escaped backslashes blanked. No slice ends in the backslash of an escape."""
    carried = ""
    for start in range(0, len(text), _SLICE):
        piece = (carried + text[start : start + _SLICE]).replace("\\\\", "__")
        carried = "\\" if piece.endswith("\\") else ""
        yield piece.removesuffix("\\")


def _check_surrogates(text: str, seen: int) -> str:
    """Returns the end of `text`, where an escape may still get its other half, with enough to look behind."""
    undecided = 2 * _ESCAPE
    found = _HALF_A_PAIR.search(text, max(seen - undecided, 0))
    if found and found.start() < len(text) - undecided:
        message = f"The request holds '{found[0]}', half of a surrogate pair; send whole characters."
        raise ApiError(message, code="invalid_json")
    return text[-undecided - _ESCAPE :]


def _object(pairs: list[tuple[str, Any]]) -> Json:
    """`dict(pairs)`, but with the GIL let go in between."""
    return dict(pair for pair in pairs)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return value
