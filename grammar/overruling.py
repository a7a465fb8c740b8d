"""Finds the values of an answer at which the mask overruled the model."""

from __future__ import annotations

from typing import NamedTuple


class Overruled(NamedTuple):
    """A value that the mask forced against the model's evident wish."""

    path: str
    """A JSON Pointer into the answer, or into the call's arguments. It is empty for the answer as a whole."""
    wanted: str
    """The start of what the model was about to write there."""
    call: int | None = None
    """The index of the tool call, if the value is an argument."""
