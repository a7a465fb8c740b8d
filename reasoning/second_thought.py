"""What the server adds to a thought, in the model's voice, when the answer that followed it went wrong."""

from __future__ import annotations

from collections.abc import Sequence

from thinkgate.reasoning.tracker import ThoughtLimit

SECOND_THOUGHT = ThoughtLimit(budget=80, grace=32)
"""The model's own tokens after that text."""
_MAX_FIELDS = 4


def on_overruling(sentences: Sequence[str]) -> str:
    """Each sentence names a field, what the model was about to write there, and what the field needs."""
    subject = "it" if len(sentences) == 1 else "each"
    return f"Wait, {' '.join(sentences[:_MAX_FIELDS])} Let me check what {subject} should be."


def on_violation(clause: str) -> str:
    return (
        f"Wait, the answer that I was about to write is not valid: {clause}. Let me check what it should be."
    )
