from unittest.mock import Mock

from tests.support.scripted import generate, scripted_core
from tests.support.tokenizer import build_vocabulary
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.engine.protocol import EngineCoreRequest, SamplingParams


def test_the_step_tells_the_length_policy_and_the_pacer_what_it_did():
    def draft(context):
        return 0 if len(context) % 3 == 2 else 5

    speculative = SpeculativeConfig(
        "draft_model", num_speculative_tokens=4, adaptive=False, forced_tokens=False
    )
    core, stats = scripted_core(build_vocabulary(), lambda context: 5, draft, speculative=speculative), []
    core.policy.record_windows, core.policy.record_step, core.pacer.record = windows, steps, prompts = (
        Mock(),
        Mock(),
        Mock(),
    )
    generate(core, [EngineCoreRequest("r", [1] * 20, 10, SamplingParams(temperature=0))], stats)

    outcomes = [(*call.args[1], *call.args[2]) for call in windows.call_args_list]
    assert outcomes == [(0, 0), (4, 2), (4, 2), (2, 2)]
    assert [call.kwargs["ordinary"] for call in steps.call_args_list] == [False, False, True, True]
    assert steps.call_args_list[1].args[0] == (1, 4, 4, 0, 0)
    assert [length for report in stats for length in report.draft_lengths] == [4] * 4
    assert [call.args[0] for call in prompts.call_args_list] == [20]
