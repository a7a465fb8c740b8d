import random

import pytest

from tests.support.tokenizer import build_vocabulary, spell
from thinkgate.reasoning.markers import Scanner, SymbolTable


def scan_all(scanner, tokens):
    """The text before the first marker, that marker, and the tokens that were left unread."""
    text, held = b"", ()
    for index, token in enumerate(tokens):
        scan = scanner.scan(held, token)
        text, held = text + scan.text, scan.rest
        if scan.marker:
            return text, scan.marker, held, tokens[index + 1 :]
    return text + bytes(held), None, (), []


@pytest.mark.parametrize("marker", ["</think>", "aab", "abab", "\n\n"])
def test_a_text_marker_is_found_where_bytes_find_does_under_any_tokenization(marker):
    vocabulary = build_vocabulary(added=())
    symbol_table = SymbolTable(vocabulary)
    scanner = Scanner(symbol_table, (symbol_table.of_text(marker),))
    chance = random.Random(0)
    parts = [marker, marker[:-1], marker[1:], marker[:2], "a", "b", " ", "{", "\n", "é"]
    for _ in range(300):
        text = "".join(chance.choices(parts, k=6))
        before, found, carried, unread = scan_all(scanner, spell(vocabulary, text, chance))
        after = bytes(carried) + b"".join(vocabulary.pieces[token] for token in unread)
        assert (before, bytes(found or ()), after) == text.encode().partition(marker.encode())


def test_a_special_marker_matches_by_id_and_not_by_its_spelling():
    vocabulary = build_vocabulary()
    symbol_table = SymbolTable(vocabulary)
    scanner = Scanner(symbol_table, (symbol_table.of_text("</think>"),))
    spelled = [symbol_table.ordinary[bytes([byte])] for byte in b"</think>"]
    text, marker, _, _ = scan_all(scanner, [*spelled, vocabulary.added["</think>"]])
    assert (text, marker) == (b"</think>", symbol_table.of_text("</think>"))


def test_a_marker_may_mix_text_and_an_added_token_and_a_false_start_stays_text():
    vocabulary = build_vocabulary(added=("｜DSML｜",))
    symbol_table = SymbolTable(vocabulary)
    opener = "<｜DSML｜tool_calls>"
    scanner = Scanner(symbol_table, (symbol_table.of_text(opener),))
    text, marker, _, _ = scan_all(scanner, vocabulary.encode(f"a <｜DSML｜tool_box <{opener}"))
    assert (text.decode(), symbol_table.to_bytes(marker).decode()) == ("a <｜DSML｜tool_box <", opener)


def test_overshooting_tokens_are_those_that_finish_the_marker_and_go_on():
    vocabulary = build_vocabulary(added=())
    symbol_table = SymbolTable(vocabulary)
    scanner = Scanner(symbol_table, (symbol_table.of_text("</think>"),))
    found = {vocabulary.pieces[token] for token in scanner.overshooting(symbol_table.of_text("</think"))}
    assert found == {piece for piece in symbol_table.ordinary if piece.startswith(b">") and len(piece) > 1}
    assert scanner.overshooting(()) == []
