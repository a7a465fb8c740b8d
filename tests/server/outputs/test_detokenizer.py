from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.protocol import EngineCoreOutput, EngineCoreRequest, Origin, Token
from thinkgate.reasoning.formats import Phase
from thinkgate.server.outputs.detokenizer import Detokenizer, OutputOptions
from thinkgate.server.outputs.events import Usage


def test_usage_counts_discarded_answers_and_acceptance_is_the_engines():
    detokenizer = Detokenizer(0, EngineCoreRequest("a", [1, 2], 9), OutputOptions(), build_vocabulary())
    tokens = [
        Token(1, Phase.REASONING, b"a", b"", Origin.TARGET),
        Token(2, Phase.ANSWER, b"", b"b", Origin.DRAFTED),
    ]
    totals = {"discarded_tokens": 100, "drafted_tokens": 70, "accepted_tokens": 50}
    delta = detokenizer.read(EngineCoreOutput("a", tokens, "stop", **totals))
    assert detokenizer.usage == Usage(prompt=2, completion=102, reasoning=1)
    assert (delta.drafted, delta.accepted) == (70, 50)
