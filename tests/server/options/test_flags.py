import re
import socket
import subprocess
import sys
from dataclasses import fields

import pytest

from tests.support.serving import ROOT
from thinkgate.engine.config import LOOKUP_ONLY, EngineConfig, SpeculativeConfig
from thinkgate.engine.spec_decode.methods import AUTO, OWN_LENGTH
from thinkgate.server.cli.main import main
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve


def settings(folder, *flags):
    return settings_from(parse_serve([str(folder), *flags]))


def test_with_no_flags_the_engine_has_its_own_defaults_and_the_templates_formats(folder):
    found = settings(folder)
    assert found.engine == EngineConfig(
        str(folder), reasoning=found.engine.reasoning, speculative=LOOKUP_ONLY
    )
    assert settings(folder, "--draft", "none").engine.speculative is None
    assert (found.engine.reasoning.name, found.call_format) == ("qwen3", "hermes")


def test_every_setting_of_the_engine_has_a_flag(folder):
    flags = """--revision r --device cpu --dtype half --model-impl transformers --max_model_len 8K --max-num-seqs 2
        --max-num-batched-tokens=1k --gpu-memory-utilization 0.5 --kv-cache-memory-bytes 1.5GiB --block-size 32
        --no-enable-prefix-caching --enforce-eager --no-async-scheduling -tp 2 --spec-method ngram --no-stop-loops
        --reasoning-parser think --structured-outputs-config.backend guidance --max-redraws 0 --stall-timeout 1
        --max-restarts 0 -q int4 --enable-auto-tool-choice --tool-call-parser hermes
        --download-dir models --rope-theta 1e6 --no-autotune --language-model-only
        --mm-processor-kwargs.max_pixels 1000000 --kv-cache-dtype fp8"""
    changed, usual = settings(folder, *flags.split()).engine, settings(folder).engine
    assert [
        key.name for key in fields(changed) if getattr(changed, key.name) == getattr(usual, key.name)
    ] == ["model"]
    assert (changed.max_model_len, changed.max_num_batched_tokens) == (8192, 1000)
    assert (changed.dtype, changed.kv_cache_memory_bytes) == ("float16", 3 << 29)


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--draft a/b_c", SpeculativeConfig(AUTO, "a/b_c", None, OWN_LENGTH)),
        (
            '--speculative_config {"method":"dflash","model":"x","enforce_eager":true}',
            SpeculativeConfig("dflash", "x", None, OWN_LENGTH),
        ),
        ("--draft self -sc.tree_nodes 63", SpeculativeConfig("self", tree_nodes=63)),
        ("--draft self -sc.quantization int8", SpeculativeConfig("self", quantization="int8")),
        ('-sc {"method":"qwen3_5_mtp"} --spec-tokens 2', SpeculativeConfig("mtp", num_speculative_tokens=2)),
        (
            "-sc.method=ngram_gpu --speculative-config.adaptive False",
            SpeculativeConfig("ngram", adaptive=False),
        ),
        (
            "-sc.model [ngram] -sc.prompt-lookup-min 7",
            SpeculativeConfig("ngram", prompt_lookup_min=7, prompt_lookup_max=7),
        ),
    ],
)
def test_vllms_aliases_for_speculation_are_understood(folder, flags, expected):
    assert settings(folder, *flags.split()).engine.speculative == expected


def test_showing_the_schema_can_be_switched_on_and_off(folder):
    assert settings(folder, "--show-schema").show_schema
    assert not settings(folder, "--no-show-schema").show_schema


def test_markers_of_ones_own_make_a_format(folder):
    own = settings(folder, '--reasoning-config={"reasoning_start_str": "[[", "reasoning_end_str": "]]"}')
    form = own.engine.reasoning
    assert (form.start, form.end, form.opened_by_server) == ("[[", "]]", True)
    with_phrase = settings(folder, "--reasoning-config.reasoning_end_str", "I must answer now.</think>")
    assert with_phrase.engine.reasoning == settings(folder).engine.reasoning
    assert (with_phrase.reasoning_budget_message, own.reasoning_budget_message) == (
        "I must answer now.",
        None,
    )
    assert settings(folder, "--reasoning-budget-message=").reasoning_budget_message == ""


def test_the_key_comes_from_the_flag_or_the_environment_and_is_never_shown(folder, monkeypatch):
    monkeypatch.setenv("THINKGATE_API_KEY", "")
    monkeypatch.delenv("VLLM_API_KEY", raising=False)
    assert settings(folder).api_keys == ()
    monkeypatch.setenv("THINKGATE_API_KEY", "sesame\n")
    assert settings(folder).api_keys == ("sesame",) and "sesame" not in repr(settings(folder))
    assert settings(folder, "--api-key", "a", "b").api_keys == ("a", "b")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--max-model-length 8", "did you mean --max-model-len"),
        ("--max-num-seqs 0", "'0' is not a whole number"),
        ("--gpu-memory-utilization nan", "'nan' is not a number"),
        ("--speculative-config {method:ngram}", "is not JSON"),
        ("-sc.method medusa", "'medusa' is not supported"),
        ("-sc.method draft_model", 'needs a "model"'),
        ("-sc.method self -sc.model a", "uses no model"),
        ("--draft self -sc.quantization fp4", "use int8 or int4"),
        ("--draft self -sc.tree_nodes 64", "the maximum is 63"),
        ("--draft self -sc.tree_nodes 0", "at least 1"),
        ("-sc.methd ngram", "no key 'methd'"),
        ("--draft a -sc.model b", "given twice"),
        ("--draft a -sc.num_speculative_tokens 1.5", "must be a whole number"),
        ("--structured-outputs-config.backend outlines", "'outlines' is not supported"),
        ("--reasoning-parser qwen9", "choose one of"),
        ("--tool-call-parser qwen9", "qwen9"),
        ("--chat-template missing.jinja", "No such file"),
        ("--override-generation-config.top_p 2", "top_p"),
        ("--api-key=", "key is empty"),
        ("--config missing.yaml", "Cannot read --config"),
    ],
)
def test_a_mistake_stops_start_up_with_one_line(folder, capsys, flags, words):
    try:
        status = main(["serve", str(folder), "--port=0", *flags.split()])
    except SystemExit as stop:
        status = stop.code
    (line,) = capsys.readouterr().err.splitlines()
    assert status and words in line


def test_a_port_in_use_is_reported_before_the_model_is_looked_for(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", "./missing", f"--port={taken.getsockname()[1]}"]) == 1
    assert "Cannot listen on 127.0.0.1" in capsys.readouterr().err


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "thinkgate.server", "serve", "--help"]
    result = subprocess.run(command, capture_output=True, text=True, check=True, cwd=ROOT)
    assert "--speculative-config" in result.stdout
    assert not re.search(r"\| +(torch|transformers|fastapi|xgrammar)$", result.stderr, re.MULTILINE)
