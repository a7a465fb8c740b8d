import pytest

from thinkgate.reasoning.early_exit import EarlyExit
from thinkgate.reasoning.tracker import ANSWERING, CLOSING, DONE, ReasoningEnd, TokenState


def settles(written, rival, share=0.5):
    """A trial writes `written`, whose last token has `rival` beside it."""
    pieces = (*(piece.encode() for piece in written), rival.encode(), b"<|end|>")
    trials, last = EarlyExit(pieces, 1000), len(written) - 1
    trials.observe(TokenState(CLOSING, 100, ending=ReasoningEnd.EARLY_EXIT), ())
    for token in range(len(written)):
        candidates = [(token, 1 - share), (last + 1, share)] if token == last else [(token, 1.0)]
        trials.observe(TokenState(ANSWERING, 101 + token, token=token, answer=pieces[token]), candidates)
    trials.observe(TokenState(DONE, 110, token=last + 2), [(last + 2, 1.0)])
    assert trials.settled != trials.failed
    return trials.settled


@pytest.mark.parametrize(
    ("written", "rival"), [(['{"'], "{\n"), (['"', "answer"], "ans"), ([":", " "], "48"), (["48", "}"], "\n")]
)
def test_another_layout_or_tokenization_is_no_doubt(written, rival):
    assert settles(written, rival)


@pytest.mark.parametrize(
    ("written", "rival"),
    [([":", "48"], "4"), (["48", "\n"], "0"), ([":", " true"], " false"), (["1", "]"], ",")],
)
def test_another_value_is_a_doubt_unless_it_is_unlikely(written, rival):
    assert not settles(written, rival, 0.1) and settles(written, rival, 0.01)


def test_trials_that_agree_multiply_their_doubts():
    trials, outcomes = EarlyExit((b"1", b"2", b"<|end|>"), 9999), []
    for start, (token, confidence) in enumerate([(0, 0.9), (1, 0.9), (1, 0.5), (1, 0.9), (1, 0.9)], 1):
        trials.observe(TokenState(CLOSING, 100 * start, ending=ReasoningEnd.EARLY_EXIT), ())
        state = TokenState(ANSWERING, 100 * start + 1, token=token, answer=b"12"[token : token + 1])
        trials.observe(state, [(token, confidence), (1 - token, 1 - confidence)])
        trials.observe(TokenState(DONE, 100 * start + 2, token=2), [(2, 1.0)])
        outcomes.append(trials.settled or trials.drop_trial().length)
    assert outcomes == [100, 200, 300, 400, True]
