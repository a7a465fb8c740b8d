"""Reads a request's body as strict JSON. Size and depth are refused before anything is parsed."""

from __future__ import annotations

import asyncio
import json
import math
import re
from typing import Any

import numpy as np
from starlette.requests import Request

from thinkgate.server.errors import ApiError, Json
from thinkgate.server.settings import Limits

_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_DEPTH_STEPS = bytes.maketrans(b'"[]{}', b"\x00\x01\xff\x01\xff")
_ESCAPED_SURROGATE = re.compile(r"\\u[dD][89a-fA-F]")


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
        if _deeper_than(limits.max_json_depth, text.encode()):
            message = f"The request is nested more than {limits.max_json_depth} deep (--max-json-depth)."
            raise ApiError(message, code="json_too_deep")
        value = json.loads(text, parse_float=_finite, parse_constant=_finite)
        if _ESCAPED_SURROGATE.search(text):
            json.dumps(value, ensure_ascii=False).encode()
    except UnicodeEncodeError as error:
        half = ascii(error.object[error.start])
        message = f"The request holds {half}, half of a surrogate pair; send whole characters."
        raise ApiError(message, code="invalid_json") from None
    except ValueError as error:
        raise ApiError(f"The request body is not valid JSON: {error}.", code="invalid_json") from None
    return value


def parse_object(body: bytes, limits: Limits) -> Json:
    value = parse_json(body, limits)
    if not isinstance(value, dict):
        raise ApiError("The request body must be a JSON object.", code="invalid_json")
    return value


def _deeper_than(limit: int, text: bytes) -> bool:
    if text.count(b"[") + text.count(b"{") <= limit:
        return False
    # With escaped quotes gone, every other span between quotes is a string, whose brackets do not count.
    structure = text.replace(b"\\\\", b"").replace(b'\\"', b"").translate(_DEPTH_STEPS, _NOT_STRUCTURE)
    steps = np.frombuffer(structure, np.int8)
    in_string = np.logical_xor.accumulate(steps == 0)
    return int(np.cumsum(steps[~in_string], dtype=np.int32).max(initial=0)) > limit


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return value
