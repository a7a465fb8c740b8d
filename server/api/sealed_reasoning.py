"""Reasoning as an opaque string that clients send back untouched: a `signature`, or `encrypted_content`.

It lets the next turn's prompt have reasoning that the client does not keep as text. It is encoded, not encrypted,
and nothing is verified. Clients store these strings, so every later release must open them.
"""

from __future__ import annotations

from base64 import b64decode, b64encode

_TAG = b"thinkgate:"


def seal(reasoning: str) -> str:
    return b64encode(_TAG + reasoning.encode()).decode()


def unseal(sealed: object) -> str:
    """Another server's string holds nothing that we can read."""
    try:
        data = b64decode(sealed) if isinstance(sealed, str) else b""
    except ValueError:
        return ""
    return data.removeprefix(_TAG).decode(errors="replace") if data.startswith(_TAG) else ""
