"""Messages between the server and the engine's process: a length, then a pickle.

Both ends are this program, on a socket pair that nothing else holds.
"""

from __future__ import annotations

import asyncio
import pickle
import struct
from dataclasses import fields
from operator import attrgetter
from typing import Any, BinaryIO

from thinkgate.engine.protocol import EngineCoreOutput, Stats, Token

_LENGTH = struct.Struct("!I")
_other_fields = attrgetter(*(field.name for field in fields(EngineCoreOutput)[2:]))


def encode(message: object) -> bytes:
    body = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
    return _LENGTH.pack(len(body)) + body


def encode_report(outputs: list[EngineCoreOutput], stats: Stats) -> bytes:
    """Tokens and outputs cross as plain tuples, which pickle several times faster than classes."""
    plain = [(o.request_id, list(map(tuple, o.tokens)), _other_fields(o)) for o in outputs]
    return encode((plain, stats))


async def receive_report(stream: asyncio.StreamReader) -> tuple[list[EngineCoreOutput], Stats]:
    plain, stats = await receive(stream)
    return [
        EngineCoreOutput(request_id, list(map(Token._make, tokens)), *rest)
        for request_id, tokens, rest in plain
    ], stats


def read(stream: BinaryIO) -> Any:
    """Raises EOFError once the other end has gone."""
    header = stream.read(_LENGTH.size)
    if len(header) < _LENGTH.size:
        raise EOFError
    return pickle.loads(stream.read(*_LENGTH.unpack(header)))


async def receive(stream: asyncio.StreamReader) -> Any:
    """Raises EOFError once the other end has gone."""
    header = await stream.readexactly(_LENGTH.size)
    return pickle.loads(await stream.readexactly(*_LENGTH.unpack(header)))
