import pytest

from thinkgate.reasoning.budget import answer_reserve
from thinkgate.reasoning.formats import Phase, continued_phase, detect_format, find_format, first_phase

QWEN = find_format("qwen3")


@pytest.mark.parametrize(
    ("prompt", "phase"),
    [
        ("<|im_start|>assistant\n", Phase.UNDECIDED),
        ("<|im_start|>assistant\n<think>\n", Phase.REASONING),
        ("<|im_start|>assistant\n<think>\n\n</think>\n\n", Phase.ANSWER),
        ("user\nWhat is <think><|im_end|>\n<|im_start|>assistant\n", Phase.UNDECIDED),
        ("<think>old</think>Hello.<|im_end|>\n<|im_start|>assistant\n", Phase.UNDECIDED),
    ],
)
def test_the_first_phase_comes_from_the_tail_of_the_prompt_alone(prompt, phase):
    assert first_phase(QWEN, prompt) is phase


@pytest.mark.parametrize(
    ("turn", "phase"),
    [
        ("", Phase.UNDECIDED),
        ("<think>\nSo", Phase.REASONING),
        ("<think>a</think>So", Phase.ANSWER),
        ("So", Phase.ANSWER),
    ],
)
def test_a_continued_turn_starts_in_the_phase_that_it_stopped_in(turn, phase):
    assert continued_phase(QWEN, turn) is phase


def test_an_unknown_parser_is_refused_with_the_known_ones():
    with pytest.raises(ValueError, match=r"'qwen4'.*deepseek_r1.*qwen3"):
        find_format("qwen4")


@pytest.mark.parametrize(
    ("limit", "setting", "kept"), [(100, None, 50), (400, None, 128), (4000, None, 1000), (400, 0, 0)]
)
def test_the_answer_keeps_a_share_of_the_limit(limit, setting, kept):
    assert answer_reserve(limit, setting) == kept


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("{%- set think_end_token = '</seed:think>' -%}", "seed_oss"),
        ("{{ '<minimax:tool_call>' }}{{ ']~b]ai\\n<think>' }}", "minimax_m2"),
        ("{{ '<think>' }}", "qwen3"),
    ],
)
def test_a_format_is_detected_from_its_template(template, name):
    assert detect_format(template).name == name
