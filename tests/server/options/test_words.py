import pytest

from thinkgate.engine.config import SpeculativeConfig, StartupError
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve


@pytest.fixture
def settings(folder, tmp_path, monkeypatch):
    """From the text of config files, and flags."""
    for name in ("THINKGATE_API_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)

    def settings(*files, flags=""):
        words = [str(folder), *flags.split()]
        for number, text in enumerate(files):
            (tmp_path / f"{number}.yaml").write_bytes(text.replace("\n", "\r\n").encode("utf-8-sig"))
            words.append(f"--config={tmp_path}/{number}.yaml")
        return settings_from(parse_serve(words))

    return settings


def test_a_config_file_gives_way_to_the_command_line(settings):
    file = "max_model_len: 4K\nmax-num-seqs: 3\nasync-scheduling: false"
    engine = settings(file, flags="--max-num-seqs=9").engine
    assert (engine.max_model_len, engine.max_num_seqs, engine.async_scheduling) == (4096, 9, False)


def test_a_list_on_the_command_line_replaces_the_files(settings):
    file = "api_key: [old, older]\nallowed-origins: https://old.example\nserved-model-name: old"
    found = settings(file, flags="--api-key new --api_key=newer --allowed-origins [] --served-model-name new")
    assert (found.api_keys, found.allowed_origins, found.names) == (("new", "newer"), (), ("new",))
    assert settings(file).api_keys == ("old", "older")
    assert settings(file, "api-key: later").api_keys == ("later",)


def test_a_json_flag_is_replaced_key_by_key_under_any_of_its_names(settings):
    file = "speculative-config:\n  method: ngram\n  num_speculative_tokens: 3\n"
    file += "hf-overrides: {rope_theta: 5, text_config: {a: 1}}"
    engine = settings(file, flags="--spec-tokens 2 --rope-theta 6 --hf-overrides.text_config.b 2").engine
    assert engine.speculative == SpeculativeConfig("ngram", num_speculative_tokens=2)
    assert engine.hf_overrides == {"rope_theta": 6, "text_config": {"a": 1, "b": 2}}
    quoted = """speculative-config: '{"method": "ngram", "adaptive": true}'"""
    speculative = settings(quoted, flags="-sc.adaptive false").engine.speculative
    assert speculative == SpeculativeConfig("ngram", adaptive=False)


@pytest.mark.parametrize("value", ["", "null", "[]", "''", "' '", "[a, '']"])
def test_an_empty_key_in_a_file_never_opens_the_server(settings, value):
    with pytest.raises(StartupError, match="key is empty"):
        settings(f"api-key: {value}")
    assert settings(f"api-key: {value}", flags="--api-key new").api_keys == ("new",)


def test_an_empty_key_in_a_file_gives_way_to_the_environments(settings, monkeypatch):
    monkeypatch.setenv("THINKGATE_API_KEY", "sesame")
    assert settings("api-key:").api_keys == ("sesame",)


def test_text_that_looks_like_a_number_keeps_its_spelling(settings):
    found = settings("api-key: [0123, 1_000, yes]\nrevision: 1.10\nserved-model-name: 3.10")
    assert (found.api_keys, found.engine.revision, found.names) == (
        ("0123", "1_000", "yes"),
        "1.10",
        ("3.10",),
    )
