import random
import re

import pytest

from thinkgate.grammar.ir.emit import to_lark
from thinkgate.grammar.ir.emptiness import captures
from thinkgate.grammar.ir.regex_lowering import are_disjoint, pattern
from thinkgate.grammar.ir.regex_parser import PatternError
from thinkgate.grammar.ir.rules import Rule, prune

ATOMS = ("a", "b", ".", "[ab]", "[^a]", r"\d", r"\W", r"[\w-]", "^", "$", "1", r"\.", r"\b", "(?<=a)")


def random_pattern(rng, depth=2):
    def piece():
        if depth and rng.random() < 0.3:
            opener = rng.choice(["(", "(?:", "(?:", "(?=", "(?!"])
            atom = f"{opener}{random_pattern(rng, depth - 1)})"
        else:
            atom = rng.choice(ATOMS)
        repeatable = atom not in ("^", "$", r"\b") and not atom.startswith(("(?=", "(?!", "(?<"))
        return atom + (rng.choice(["", "", "", "*", "+", "?", "{2}", "{1,2}", "+?"]) if repeatable else "")

    return "|".join("".join(piece() for _ in range(rng.randint(1, 3))) for _ in range(rng.randint(1, 2)))


def masked(expression):
    rule = Rule([(expression,)])
    prune(rule)
    return lambda text: bool(rule.alternatives) and captures(to_lark(rule), text.encode()) is not None


@pytest.mark.parametrize("whole", [False, True])
def test_random_patterns_mean_what_they_do_to_pythons_re(whole):
    rng = random.Random(0)
    for _ in range(60):
        source = random_pattern(rng)
        ours, theirs = pattern(source, whole), re.compile(source)
        takes = masked(ours.narrow.expression)
        for text in {"".join(rng.choices("ab1.-", k=rng.randint(0, 4))) for _ in range(8)}:
            expected = bool(theirs.fullmatch(text) if whole else theirs.search(text))
            assert ours.matches(text) == expected, (source, text)
            assert takes(text) == expected or not (expected or ours.narrow.exact), (source, text)


@pytest.mark.parametrize(
    ("source", "good", "bad"),
    [
        (r"^\p{Lu}\p{Ll}+$", "Éa", "éa"),
        (r"^(?<year>\d{4})$", "2024", "٢٠٢٤"),
        (r"^\u{1F600}\ud83d\ude00$", "😀😀", "😀"),
        (r"^[\w-.]+$", "a-b.c", "a/b"),
        (r"^a{,$", "a{,", "a"),
        (r"^[^]$", "\n", ""),
        (r"(?i)^yes$", "YeS", "no"),
        (r"^(?=.*\d)(?=.*[A-Z]).{4,}$", "a1Bc", "abcD"),
        (r"^a$", "a", "a\n"),
        (r"^[[:alpha:]]+$", "abC", "a1"),
    ],
)
def test_the_syntax_of_other_dialects_is_masked_exactly(source, good, bad):
    ours = pattern(source)
    takes = masked(ours.narrow.expression)
    assert (ours.narrow.exact, takes(good), takes(bad)) == (True, True, False)
    assert (ours.matches(good), ours.matches(bad)) == (True, False)


def test_masks_allow_only_what_both_javascript_and_python_match():
    assert not any(masked(pattern(source).narrow.expression)("é") for source in (r"^\w$", r"^\W$"))
    assert masked(pattern(r"^[\w\W]$").narrow.expression)("é")


@pytest.mark.parametrize(
    "source", ["(", "a)", "[a", "*a", "a{2,1}", "[z-a]", "\\", r"\q", r"\2", "(?#x)", "a**"]
)
def test_a_broken_pattern_is_refused_with_its_position(source):
    with pytest.raises(PatternError, match="at position"):
        pattern(source)


def test_patterns_are_disjoint_only_when_no_text_matches_both():
    pairs = {("^cat$", "^dog$"): True, ("^cat$", "a"): False, ("^a+$", "b"): True, ("^a", "b$"): False}
    assert {pair: are_disjoint(tuple(map(pattern, pair))) for pair in pairs} == pairs
