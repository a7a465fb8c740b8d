from hypothesis import given, settings
from hypothesis import strategies as st

from thinkgate.server.outputs.stop_strings import StopScanner

WORDS = st.text("abé", max_size=4)


@settings(derandomize=True, database=None, deadline=None, max_examples=300)
@given(st.lists(WORDS), st.lists(WORDS.filter(bool), min_size=1, max_size=3), st.booleans())
def test_the_text_ends_at_the_first_stop_however_it_is_cut(pieces, stops, keep_stop):
    text = expected = "".join(pieces)
    for end in range(len(text) + 1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end if keep_stop else end - max(map(len, found))]
            break
    scanner = StopScanner(stops, keep_stop)
    assert "".join(scanner.feed(piece) for piece in pieces if not scanner.found) + scanner.flush() == expected


def test_a_stop_counts_only_if_it_ends_once_armed():
    scanner = StopScanner(["ab"])
    assert scanner.feed("abxa", armed=False) + scanner.feed("b") == "abx"
    assert scanner.found
