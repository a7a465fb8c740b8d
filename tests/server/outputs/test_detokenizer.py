from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.protocol import EngineCoreOutput, EngineCoreRequest, Origin, Token
from thinkgate.reasoning.formats import Phase
from thinkgate.server.outputs.detokenizer import Detokenizer, OutputOptions
from thinkgate.server.outputs.events import Usage


def test_usage_counts_trials_and_discarded_answers_and_acceptance_is_the_engines():
    detokenizer = Detokenizer(0, EngineCoreRequest("a", [1, 2], 9), OutputOptions(), build_vocabulary())
    tokens = [
        Token(1, Phase.REASONING, b"a", b"", Origin.TARGET),
        Token(2, Phase.ANSWER, b"", b"b", Origin.DRAFTED),
    ]
    totals = {"trial_tokens": 10, "discarded_tokens": 100, "drafted_tokens": 70, "accepted_tokens": 50}
    delta = detokenizer.read(EngineCoreOutput("a", tokens, "stop", **totals))
    assert detokenizer.usage == Usage(prompt=2, completion=112, reasoning=11, trial=10)
    assert (delta.drafted, delta.accepted) == (70, 50)
