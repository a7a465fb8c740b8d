"""A thinking block's signature, which clients send back untouched. Nothing is verified.

Where the client asked not to see the thinking, the signature carries it, so that the next turn's prompt has it.
"""

from __future__ import annotations

from base64 import b64decode, b64encode

_TAG = b"thinkgate:"


def sign(omitted_thinking: str) -> str:
    return b64encode(_TAG + omitted_thinking.encode()).decode()


def omitted_thinking(signature: str) -> str:
    """Another server's signature holds nothing that we can read."""
    try:
        data = b64decode(signature)
    except ValueError:
        return ""
    return data.removeprefix(_TAG).decode(errors="replace") if data.startswith(_TAG) else ""
