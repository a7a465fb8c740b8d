"""What users of a release rely on. More may be added beside it; nothing in `released/` may stop working."""

import json
import re
import shutil
from contextlib import closing
from pathlib import Path

import pytest
import yaml

from tests.support.serving import ROOT, events
from tests.support.surface import flags_of, metrics_of, shape_of
from thinkgate.engine.children import child_environment
from thinkgate.engine.config import SpeculativeConfig
from thinkgate.server.batch.origin import Origin
from thinkgate.server.batch.requests import read_requests
from thinkgate.server.batch.results import Results
from thinkgate.server.bench.results import Result
from thinkgate.server.cli import main
from thinkgate.server.jsonl import Journal
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve

FOLDER = Path(__file__).with_name("released")
RELEASED = yaml.safe_load((FOLDER / "surface.yaml").read_text())
# These are now filled in after parsing, since --questions has other defaults.
LATE_DEFAULTS = ("--concurrency", "--rounds", "--context-words")
# Clients showed reasoning twice. The changelog has the upgrade step.
WITHDRAWN_EVENT = "<response.reasoning_text.delta>"


def settings(folder, *flags):
    return settings_from(parse_serve([str(folder), *flags]))


def test_every_command_keeps_its_flags_their_defaults_and_their_choices(folder):
    commands = flags_of(main._parser())
    for command, flags in RELEASED["flags"].items():
        assert flags.keys() <= commands[command].keys()
        for flag, released in flags.items():
            now = commands[command][flag]
            if released.get("default") and flag not in LATE_DEFAULTS:
                assert now["default"] == released["default"], flag
            for choice in released.get("choices", ()):
                assert choice in now["choices"] or settings(folder, flag, str(choice)), flag


def test_json_flags_keep_their_keys_and_parsers_their_names(folder):
    for flag, keys in RELEASED["json_keys"].items():
        assert settings(folder, flag, json.dumps(dict.fromkeys(keys)))
    for flag, names in RELEASED["parsers"].items():
        assert all(settings(folder, flag, name) for name in names)


@pytest.mark.parametrize("exchange", RELEASED["exchanges"], ids=lambda exchange: exchange["path"])
def test_every_route_answers_with_every_field_that_it_had(reciting, exchange):
    response = reciting.request(exchange["method"], exchange["path"], json=exchange["body"])
    assert response.status_code == exchange["status"] and response.headers["x-request-id"]
    reply = events(response) if (exchange["body"] or {}).get("stream") else response.json()
    # A model's entry has gained a `type`, which a shape's paths would name.
    shape = {path.replace("<model>", "") for path in shape_of(reply)}
    released = {path for path in exchange["reply"] if WITHDRAWN_EVENT not in path}
    assert released - shape - {path.partition(":")[0] for path in shape} == set()


@pytest.mark.parametrize("path", RELEASED["request_fields"])
def test_every_request_field_is_still_read(reciting, path):
    """An unknown key is ignored, so a field is known if nonsense in it is refused under its name."""
    body, fields = RELEASED["request_fields"][path].values()
    for field in fields:
        outer, _, inner = field.partition(".")
        response = reciting.post(path, json=body | {outer: {inner: [[None]]} if inner else [[None]]})
        assert response.status_code == 400 and response.json()["error"]["param"].startswith(outer), field


def test_every_metric_keeps_its_name_and_labels_and_the_page_its_address(reciting):
    assert set(RELEASED["metrics"]) - metrics_of(reciting.get("/metrics").text) == set()
    assert reciting.get("/").headers["content-type"].startswith("text/html")
    assert all(reciting.head(f"/health{tail}").is_success for tail in ("", "/ready", "/live"))


def test_environment_variables_are_still_read(folder, monkeypatch):
    for name in ("THINKGATE_API_KEY", "GOMP_SPINCOUNT", "OMP_WAIT_POLICY"):
        monkeypatch.delenv(name, raising=False)
    for name in ("VLLM_API_KEY", "THINKGATE_API_KEY"):
        monkeypatch.setenv(name, name.lower())
        assert settings(folder).api_keys == (name.lower(),)
    monkeypatch.setenv("OMP_WAIT_POLICY", "active")
    assert "GOMP_SPINCOUNT" not in child_environment()
    monkeypatch.delenv("OMP_WAIT_POLICY")
    monkeypatch.setenv("GOMP_SPINCOUNT", "7")
    assert child_environment()["GOMP_SPINCOUNT"] == "7"


def test_compose_keeps_its_variables_services_and_volumes():
    compose = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())
    text = json.dumps([compose, yaml.safe_load((ROOT / "docker/ports.yaml").read_text())])
    assert set(RELEASED["compose_variables"]) <= set(re.findall(r"\w+", text))
    assert compose["services"].keys() >= {"thinkgate", "prometheus", "grafana"}
    assert compose["name"] == "thinkgate" and compose["volumes"].keys() >= {"models", "metrics"}


@pytest.mark.parametrize("name", ["bench.json", "bench-questions.json"])
def test_a_stored_bench_result_opens_and_is_saved_as_it_was(capsys, name):
    path = FOLDER / name
    assert main.main(["bench", "--compare", str(path)]) == 0
    assert capsys.readouterr().out.count("released") == 2
    assert Result.load(path).to_json() == json.loads(path.read_text())


def test_a_stored_batch_keeps_every_reply_and_runs_only_what_failed(tmp_path):
    output = Path(shutil.copy(FOLDER / "batch-output.jsonl", tmp_path))
    replies = output.read_text().splitlines()[:2]
    with closing(Journal(output, "id")) as journal:
        requests = read_requests(FOLDER / "batch-input.jsonl", "tiny")
        results = Results(journal, requests, Origin("input", "model", {"seed": 1}))
    assert [request.line for request in results.todo] == [3, 4] and results.failures == {"reply_cut": 1}
    assert output.read_text().splitlines() == replies


def test_a_stored_config_file_means_what_it_meant(folder):
    found = settings(folder, "--config", str(FOLDER / "config.yaml"))
    engine = found.engine
    assert (found.names, found.api_keys) == (("acme/tiny", "tiny-2", "tiny"), ("sesame",))
    assert (engine.max_model_len, engine.max_num_seqs, engine.kv_cache_memory_bytes) == (8192, 64, 2 << 30)
    assert (engine.gpu_memory_utilization, engine.enable_prefix_caching, engine.max_redraws) == (
        0.85,
        False,
        2,
    )
    assert engine.speculative == SpeculativeConfig("ngram", num_speculative_tokens=3)
    assert (engine.reasoning.name, found.call_format, engine.grammar.backend) == (
        "deepseek_r1",
        "hermes",
        "xgrammar",
    )
    assert (found.answer_reserve, found.show_schema, len(found.reasoning_fields)) == (64, True, 2)
    assert (found.sampling.temperature, found.sampling.top_k, found.limits.max_n) == (0.6, 20, 4)
    assert (found.template_defaults, found.allowed_origins) == (
        {"enable_thinking": False},
        ("https://app.example",),
    )
