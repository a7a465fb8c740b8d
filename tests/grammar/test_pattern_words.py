import pytest

from thinkgate.grammar.pattern_words import in_words


@pytest.mark.parametrize(
    ("pattern", "words"),
    [
        ("^PX-[0-9]{5}$", '"PX-", then 5 digits'),
        (r"^\+?\d{7,15}$", 'at most 1 "+", then 7 to 15 digits'),
        (r"^[a-zA-Z][\da-z]{2,}\.$", '1 letter, then at least 2 lowercase letters or digits, then "."'),
        (r"^\d{4}-[0-9]{2}-\d{2}$", "digits in the form YYYY-MM-DD"),
        (r"^^\d+\$$$", 'one or more digits, then "$"'),
    ],
)
def test_a_flat_pattern_is_said_piece_by_piece(pattern, words):
    assert in_words(pattern) == words


@pytest.mark.parametrize(
    "pattern",
    ["[A-Z]", "^[A-Z]", r"\d$", r"^\d\$", r"^\d|x$", "^[^0-9]$", "^[1-9]$", r"^(\d)$", r"^\d.$", "^abc$"],
)
def test_a_pattern_that_words_would_misstate_is_not_said(pattern):
    assert in_words(pattern) == ""
