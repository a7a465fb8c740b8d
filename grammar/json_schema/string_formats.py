"""The string formats that are asserted, as patterns over the whole string. Any other is an annotation."""

from __future__ import annotations

from dataclasses import replace
from functools import cache

import idna

from thinkgate.grammar.ir.regex_lowering import Pattern, pattern

_LEAP_YEAR = "[0-9]{2}(?:0[48]|[2468][048]|[13579][26])|(?:0[48]|[2468][048]|[13579][26])00"
_YEAR = "[1-9][0-9]{3}|0[1-9][0-9]{2}|00[1-9][0-9]|000[1-9]"
_DAY = "(?:0[1-9]|1[0-2])-(?:0[1-9]|1[0-9]|2[0-8])|(?:0[13-9]|1[0-2])-(?:29|30)|(?:0[13578]|1[02])-31"
_DATE = f"(?:(?:{_YEAR})-(?:{_DAY})|(?:{_LEAP_YEAR})-02-29)"
_HOUR = "(?:[01][0-9]|2[0-3]):[0-5][0-9]"
# No leap second: the date types of most languages refuse it.
_TIME = rf"{_HOUR}:[0-5][0-9](?:\.[0-9]{{1,12}})?(?:[Zz]|[+-]{_HOUR})"

_COUNT = "[0-9]{1,20}"
_CLOCK = f"T(?:{_COUNT}H(?:{_COUNT}M(?:{_COUNT}S)?)?|{_COUNT}M(?:{_COUNT}S)?|{_COUNT}S)"
_DAYS = f"(?:{_COUNT}Y(?:{_COUNT}M(?:{_COUNT}D)?)?|{_COUNT}M(?:{_COUNT}D)?|{_COUNT}D)"

_HEX = "[0-9A-Fa-f]"
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_IPV4 = rf"(?:{_OCTET}\.){{3}}{_OCTET}"
_GROUP = f"{_HEX}{{1,4}}"


def _ipv6() -> str:
    last_two = f"(?:{_GROUP}:{_GROUP}|{_IPV4})"
    tails = [f"(?:{_GROUP}:){{{count}}}{last_two}" for count in range(6, -1, -1)] + [_GROUP, ""]
    heads = ["", "::"] + [f"(?:(?:{_GROUP}:){{0,{count}}}{_GROUP})?::" for count in range(7)]
    return "(?:" + "|".join(head + tail for head, tail in zip(heads, tails, strict=True)) + ")"


def _uri(letters: str, relative: bool) -> str:
    def char(extra: str) -> str:
        return f"(?:[{letters}0-9._~!$&'()*+,;={extra}-]|%{_HEX}{_HEX})"

    authority = rf"//(?:{char(':')}*@)?(?:\[{_ipv6()}\]|{char('')}*)(?::[0-9]*)?(?:/{char(':@/')}*)?"
    rooted = f"{authority}|/(?:{char(':@')}{char(':@/')}*)?"
    start = f"[A-Za-z][A-Za-z0-9+.-]*:(?:{rooted}|{char(':@')}{char(':@/')}*)?"
    if relative:
        start = f"(?:{start}|{rooted}|{char('@')}+(?:/{char(':@/')}*)?)?"
    return rf"{start}(?:\?{char(':@/?')}*)?(?:#{char(':@/?')}*)?"


_LABEL = "[A-Za-z0-9](?:[A-Za-z0-9-]{0,61}[A-Za-z0-9])?"
_HOSTNAME = rf"{_LABEL}(?:\.{_LABEL})*"
# No mask can check punycode, so the masks write no label with hyphens in its third and fourth places.
_END, _INNER = "[A-Za-z0-9]", "[A-Za-z0-9-]"
_PLAIN_LABEL = (
    f"{_END}(?:{_INNER}?{_END}|{_INNER}(?:{_END}{_INNER}{{0,59}}|-(?:{_END}{_INNER}{{0,58}})?){_END})?"
)
_ATOM = "[A-Za-z0-9!#$%&'*+/=?^_`{|}~-]+"
_POINTER = "(?:/(?:[^~]|~[01])*)?"
_WORLD_LETTERS = r"A-Za-z\u00a0-\ud7ff\uf900-\ufdcf\ufdf0-\uffef\u{10000}-\u{dfffd}"

REGEX_FORMAT = "regex"
"""Asserted too, but only on the finished answer."""
FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}[Tt]{_TIME}",
    "duration": f"P(?:{_DAYS}(?:{_CLOCK})?|{_CLOCK}|{_COUNT}W)",
    "email": rf"{_ATOM}(?:\.{_ATOM})*@{_HOSTNAME}",
    "hostname": rf"(?=.{{1,253}}$){_PLAIN_LABEL}(?:\.{_PLAIN_LABEL})*",
    "ipv4": _IPV4,
    "ipv6": _ipv6(),
    "uuid": f"{_HEX}{{8}}(?:-{_HEX}{{4}}){{3}}-{_HEX}{{12}}",
    "uri": _uri("A-Za-z", relative=False),
    "uri-reference": _uri("A-Za-z", relative=True),
    "iri": _uri(_WORLD_LETTERS, relative=False),
    "iri-reference": _uri(_WORLD_LETTERS, relative=True),
    "json-pointer": _POINTER,
    "relative-json-pointer": f"(?:0|[1-9][0-9]{{0,19}})(?:#|{_POINTER})",
}


@cache
def format_pattern(name: str) -> Pattern:
    masked = pattern(FORMATS[name], whole=True)
    return replace(masked, test=_is_hostname) if name == "hostname" else masked


def _is_hostname(value: str) -> bool:
    if len(value) > 253 or not pattern(_HOSTNAME, whole=True).matches(value):
        return False
    try:
        labels = [label for label in value.lower().split(".") if label.startswith("xn--")]
        return all(idna.alabel(idna.ulabel(label)) == label.encode() for label in labels)
    except UnicodeError:
        return False
