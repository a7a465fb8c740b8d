import pytest

from thinkgate.reasoning.budget import needs_reserve
from thinkgate.reasoning.closing import ends_sentence


@pytest.mark.parametrize("tail", ["so it is.", "is it? ", 'said "no."', "x = 16\n", "is 16.\n\n", "好。"])
def test_a_sentence_ends_at_its_mark_or_with_its_line(tail):
    assert ends_sentence(tail.encode())


@pytest.mark.parametrize("tail", ["it is 3.", "as follows:\n", "as follows:\n\n", "so it is", "a, "])
def test_a_decimal_point_or_a_colon_ends_none(tail):
    assert not ends_sentence(tail.encode())


@pytest.mark.parametrize(
    ("budget", "needed"), [(None, True), (500, True), (160, True), (158, True), (140, False)]
)
def test_the_reserve_holds_unless_the_budget_leaves_room(budget, needed):
    assert needs_reserve(160, budget) is needed
