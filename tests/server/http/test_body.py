import json
import random
from dataclasses import replace

import pytest

from thinkgate.server.errors import ApiError
from thinkgate.server.http import body
from thinkgate.server.settings import Limits

PIECES = ("\\", '"', "[", "{", ",", "]", "é", "🦊", "\\ud83d", "u", "\n")


def random_value(rng, depth):
    """A value, its depth, and its count of values."""
    if not depth or rng.random() < 0.2:
        pieces = rng.choices(PIECES, k=rng.randrange(8)) + rng.choices(["", "\ud83d", "\udc00"], [60, 1, 1])
        return rng.choice(["".join(rng.sample(pieces, len(pieces))), "".join(pieces), 1.5, None]), 0, 1
    items = [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    values = [value for value, _, _ in items]
    value = values if rng.random() < 0.5 else {f'"[{n}\\': each for n, each in enumerate(values)}
    return value, 1 + max((item[1] for item in items), default=0), 1 + max(sum(item[2] for item in items), 1)


def outcome(data, limits):
    try:
        return body.parse_json(data, limits)
    except ApiError as error:
        return error.code


@pytest.mark.parametrize("size", [1, 7, 1 << 17])
def test_limits_and_surrogates_are_exact_wherever_a_slice_ends(monkeypatch, size):
    monkeypatch.setattr(body, "_SLICE", size)
    rng, seen = random.Random(size), set()
    for _ in range(80):
        value, depth, count = random_value(rng, 3)
        data, limits = (
            json.dumps([value]).encode(),
            Limits(max_json_depth=depth + 1, max_json_values=count + 1),
        )
        whole = not any(0xD800 <= ord(c) < 0xE000 for c in json.dumps(value, ensure_ascii=False))
        seen.add(whole)
        assert outcome(data, limits) == ([value] if whole else "invalid_json")
        if whole:
            assert outcome(data, replace(limits, max_json_depth=depth)) == "json_too_deep"
            assert outcome(data, replace(limits, max_json_values=count)) == "too_many_values"
    assert seen == {True, False}


def test_millions_of_values_are_refused_unparsed_from_the_start_of_the_body(monkeypatch):
    read, slices = [], body._slices
    monkeypatch.setattr(
        body, "_slices", lambda text: (read.append(len(each)) or each for each in slices(text))
    )
    monkeypatch.setattr(json, "JSONDecoder", None)
    assert outcome(b'{"unknown": [' + b"[]," * 5_000_000 + b"0]}", Limits()) == "too_many_values"
    assert sum(read) < 2_000_000


def test_a_large_body_is_parsed_by_python_code_which_lets_other_threads_run(monkeypatch):
    arrays, parse = [], json.decoder.JSONArray
    monkeypatch.setattr(json.decoder, "JSONArray", lambda *args: arrays.append(1) or parse(*args))
    assert outcome(b"[[]]", Limits()) == [[]] and not arrays
    assert outcome(b"[[]]" + b" " * 200_000, Limits()) == [[]] and len(arrays) == 2
    assert outcome(b"[" * 800 + b"]" * 800 + b" " * 200_000, Limits(max_json_depth=800)) != "invalid_json"
    for bad in (b"[NaN]", b"[1e999]", b'["\n"]', b"[1,]"):
        assert outcome(bad + b" " * 200_000, Limits()) == "invalid_json"
