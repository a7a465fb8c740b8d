import json
import shlex
from pathlib import Path

import pytest

from tests.support.serving import write_model
from thinkgate.engine.config import StartupError
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve

COMMANDS = Path(__file__).with_name("vllm_commands.txt").read_text().splitlines()[1:]
HOPPER = """
async-scheduling: true
no-enable-prefix-caching: true
max-cudagraph-capture-size: 2048
stream-interval: 20
enable-lora: false
"""


def settings(folder, flags):
    return settings_from(parse_serve([*shlex.split(flags), str(folder)]))


@pytest.mark.parametrize("flags", COMMANDS)
def test_a_published_command_starts_with_at_most_one_warning(folder, tmp_path, monkeypatch, caplog, flags):
    monkeypatch.chdir(tmp_path)
    Path("GPT-OSS_Hopper.yaml").write_text(HOPPER)
    found = settings_from(parse_serve([str(folder), *shlex.split(flags)]))
    assert found.engine.reasoning and len(caplog.records) <= 1
    assert found.engine.enable_prefix_caching == ("Hopper" not in flags)


def test_flags_that_only_tune_change_nothing_and_share_one_warning(folder, caplog):
    flags = f"""-O3 -cc.pass_config.fuse true --cudagraph-capture-sizes 1 2 4 -dp 8 --swap_space=4 --tokenizer {folder}
        --kv-cache-dtype fp8_e5m2 --tool-parser-plugin p.py --tool-call-parser mine --no-enable-lora -ep"""
    assert settings(folder, flags) == settings(folder, "")
    (warning,) = caplog.messages
    assert warning.count(" --") == 9 and "--data-parallel-size (this is one replica" in warning
    assert "--kv-cache-dtype fp8_e5m2 (the types are auto and fp8)" in warning


def test_the_target_and_the_drafter_can_each_have_an_fp8_cache(folder, caplog):
    engine = settings(folder, "--kv-cache-dtype fp8_e4m3 --draft other -sc.kv_cache_dtype auto").engine
    assert (engine.kv_cache_dtype, engine.speculative.kv_cache_dtype, caplog.messages) == ("fp8", "auto", [])


def test_every_flag_that_would_change_results_is_named_at_once_with_what_to_do(folder):
    flags = (
        "--lora-modules a=b c=d --load-format dummy -q awq --hf-token hf_secret --ssl-keyfile k --enable-lora"
    )
    with pytest.raises(StartupError) as refusal:
        settings(folder, flags + " --swap-space 4")
    message = str(refusal.value)
    named = ("lora-modules", "load-format", "quantization", "hf-token", "ssl-keyfile", "enable-lora")
    assert all(f"--{flag} (" in message for flag in named) and "set HF_TOKEN" in message
    assert "hf_secret" not in message and "swap" not in message


def test_every_unknown_flag_is_named_at_once(capsys):
    with pytest.raises(SystemExit):
        parse_serve(["model", "--colour", "red", "--max-num-seq=3"])
    assert "--colour, --max-num-seq (did you mean --max-num-seqs?)" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("fp8", "config.json", {"quantization_config": {"quant_method": "fp8"}}),
        ("moe_wna16", "config.json", {"text_config": {"quantization_config": {"quant_method": "awq"}}}),
        ("compressed-tensors", "config.json", {"compression_config": {"quant_method": "compressed-tensors"}}),
        ("gptq_marlin", "quantize_config.json", {"bits": 4}),
        ("modelopt_fp4", "hf_quant_config.json", {"quantization": {"quant_algo": "NVFP4"}}),
    ],
)
def test_a_quantization_that_describes_the_checkpoint_is_ignored(tmp_path, name, file, content):
    (write_model(tmp_path) / file).write_text(json.dumps(content))
    assert settings(tmp_path, f"-q {name}").engine.quantization is None


def test_the_reasoning_config_may_name_the_parser_and_leave_its_markers_empty(folder):
    flags = """--reasoning-config '{"reasoning_parser":"gemma4","reasoning_start_str":"","reasoning_end_str":""}'"""
    assert settings(folder, flags) == settings(folder, "--reasoning-parser gemma4")
    with pytest.raises(StartupError, match="given twice, as 'qwen3' and 'gemma4'"):
        settings(folder, f"{flags} --reasoning-parser qwen3")


def test_rope_flags_and_nested_keys_become_overrides(folder):
    flags = """--rope-scaling '{"rope_type":"yarn"}' --rope-scaling.factor 4 --rope-theta 1e6
        --hf-overrides.text_config.a 1 --hf_overrides.text_config.b 2"""
    assert settings(folder, flags).engine.hf_overrides == {
        "rope_scaling": {"rope_type": "yarn", "factor": 4},
        "rope_theta": 1e6,
        "text_config": {"a": 1, "b": 2},
    }
    with pytest.raises(StartupError, match="rope_theta is given twice"):
        settings(folder, "--rope-theta 5 --hf-overrides.rope_theta 6")


def test_keys_that_tune_vllms_drafts_are_ignored_and_so_is_switching_off_what_is_always_on(folder, caplog):
    flags = "--draft self -sc.enable_adaptive_verification true -sc.kv_cache_dtype int8 --no-enable-chunked-prefill"
    assert settings(folder, flags) == settings(folder, "--draft self")
    assert all(
        word in caplog.text for word in ("adaptive_verification", "kv_cache_dtype", "--no-enable-chunked")
    )


@pytest.mark.parametrize(("total", "sizes"), [(3, (3, 0)), (8, (8, 0)), (5000, (8, 4992))])
def test_vllms_queue_limit_counts_running_sequences_too(folder, total, sizes):
    found = settings(folder, f"--max-num-seqs 8 --max-num-queued-reqs {total}")
    assert (found.engine.max_num_seqs, found.limits.max_queued_requests) == sizes
