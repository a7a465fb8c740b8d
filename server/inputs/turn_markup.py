"""What a chat template writes around a thought and between turns, found by rendering probes."""

from __future__ import annotations

import re
from dataclasses import dataclass

from thinkgate.reasoning.formats import ReasoningFormat
from thinkgate.reasoning.vocabulary import Vocabulary
from thinkgate.server.inputs.template_caps import REASONING_KEYS, THINKING_SWITCHES, Probe, Render, turn

_USER = turn("user", "Zq1")
_THOUGHT = dict.fromkeys(REASONING_KEYS, "Zq2")
_ON, _OFF = (dict.fromkeys(THINKING_SWITCHES, switch) for switch in (True, False))


@dataclass(frozen=True)
class TurnMarkup:
    marker_padding: tuple[str, str] = ("", "")
    """The whitespace before and after the end marker."""
    turn_start_token_ids: tuple[int, ...] = ()
    """The control tokens that open a turn. A reply that writes one has ended its own."""

    @classmethod
    def probe(cls, render: Render, vocabulary: Vocabulary, form: ReasoningFormat | None) -> TurnMarkup:
        probe = Probe(render)
        own_turns = _own_turns(probe)
        padding = _padding(probe, own_turns, form) if form else ("", "")
        markers = [form.start, form.end, *form.answer_headers] if form else []
        # Harmony and its like write a turn's opener inside a reply too, to change the channel.
        in_replies = {token for text in (*own_turns, *markers) for token in vocabulary.encode(text)}
        starts = (token for token in _turn_starts(probe, vocabulary) if token not in in_replies)
        return cls(padding, tuple(dict.fromkeys(starts)))


def _own_turns(probe: Probe) -> list[str]:
    """What stands between a thought and the answer, or the call, that follows it."""
    answered = probe.text(_USER, turn("assistant", "Zq3") | _THOUGHT, add_generation_prompt=False, **_ON)
    called = probe.text(_USER, *probe.calling(["Zq3"], _THOUGHT), **_ON)
    return [found[1] for text in (answered, called) if (found := re.search("(?s)Zq2(.*?)Zq3", text or ""))]


def _padding(probe: Probe, own_turns: list[str], form: ReasoningFormat) -> tuple[str, str]:
    start, end = re.escape(form.start.rstrip()), re.escape(form.end)
    for text in own_turns:
        if found := re.fullmatch(rf"(?s)(\s*){end}(\s*).*", text):
            return found[1], found[2]
    # A template that drops earlier thoughts may still write an empty one, whose whitespace is on both sides.
    if found := re.search(rf"{start}(\s*){end}(\s*)\Z", probe.text(_USER, **_OFF) or ""):
        return found[1][len(found[1]) // 2 :], found[2]
    found = re.search(rf"{start}(\s*)\Z", probe.text(_USER, **_ON) or "")
    return found[1] if found else "", ""


def _turn_starts(probe: Probe, vocabulary: Vocabulary) -> list[int]:
    """The first control token of the assistant's turn, and of a user's turn after it."""
    prompt, bare = probe.text(_USER) or "", probe.text(_USER, add_generation_prompt=False) or ""
    header = prompt.removeprefix(bare) if bare and prompt.startswith(bare) else ""
    between = re.search(
        "(?s)Zq2(.*?)Zq3", probe.text(_USER, turn("assistant", "Zq2"), turn("user", "Zq3")) or ""
    )
    starts = []
    for text in (header, between[1] if between else ""):
        control = [token for token in vocabulary.encode(text) if token in vocabulary.control]
        ends = [index for index, token in enumerate(control) if token in vocabulary.end_of_turn]
        starts += control[ends[-1] + 1 if ends else 0 :][:1]
    return starts
