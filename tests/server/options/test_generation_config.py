import pytest

from tests.support.serving import chat, engine_request, load_model, write_model
from thinkgate.engine.config import StartupError
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve
from thinkgate.server.settings import TokenRules


def settings(folder, flags="", **generation):
    return settings_from(parse_serve([str(write_model(folder, generation=generation)), *flags.split()]))


def test_the_rules_of_a_generation_config_are_read(tmp_path):
    rules = {"suppress_tokens": [7], "bad_words_ids": [[8]], "sequence_bias": [[[9], 1.5]]}
    found = settings(tmp_path, stop_strings="END", min_new_tokens=2, do_sample=False, **rules)
    assert found.token_rules == TokenRules(((9, 1.5), (7, -1e4), (8, -1e4)), ("END",), 2)
    assert found.sampling.temperature == 0
    assert settings(tmp_path, "--generation-config vllm", **rules).token_rules.logit_bias == ((7, -1e4),)
    lifted = settings(tmp_path, "--override-generation-config.suppress_tokens []", suppress_tokens=[7])
    assert lifted.token_rules == TokenRules()


def test_the_rules_reach_a_request_and_its_own_bias_cannot_lift_a_ban(tmp_path):
    generation = {"suppress_tokens": [7, 10**6], "min_new_tokens": 2, "stop_strings": ["END"]}
    model = load_model(write_model(tmp_path, generation=generation))
    request = engine_request(model, chat(logit_bias={"7": 100, "8": 1}))
    assert (dict(request.sampling.logit_bias), request.min_tokens) == ({7: -9900, 8: 1}, 2)


@pytest.mark.parametrize(
    ("key", "value"), [("bad_words_ids", [[1, 2]]), ("no_repeat_ngram_size", 3), ("forced_bos_token_id", 5)]
)
def test_a_rule_that_cannot_be_kept_is_refused_with_advice_that_works(tmp_path, key, value):
    with pytest.raises(StartupError, match=f"{key} in the generation config is not supported") as refusal:
        settings(tmp_path, **{key: value})
    advice = str(refusal.value).rpartition(" add ")[2].removesuffix(".")
    assert settings(tmp_path, advice, **{key: value}).token_rules == TokenRules()


@pytest.mark.parametrize("value", [5, "5", [-1], [[]], [1.5], {"a": 1}])
@pytest.mark.parametrize("key", ["suppress_tokens", "bad_words_ids", "sequence_bias"])
def test_a_malformed_rule_is_named(folder, key, value):
    flag = f"--override-generation-config.{key}={value!r}".replace("'", '"')
    with pytest.raises(StartupError, match=f"{key} in the generation config is .*, not a list of"):
        settings_from(parse_serve([str(folder), flag]))


def test_another_sampler_is_named_in_a_warning_and_neutral_values_are_not(tmp_path, caplog):
    settings(tmp_path, typical_p=0.9, num_beams=1, no_repeat_ngram_size=0, min_length=0, suppress_tokens=None)
    assert caplog.messages == ["These keys of the generation config have no effect here: typical_p."]
