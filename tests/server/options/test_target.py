import json
import sys
from importlib import import_module
from unittest.mock import MagicMock

import pytest

from tests.support.serving import write_model
from thinkgate.engine.config import SpeculativeConfig, StartupError
from thinkgate.engine.spec_decode.methods import AUTO
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve


def settings(model, *flags):
    return settings_from(parse_serve([str(model), *flags]))


def speculator(folder, verifier):
    stated = {"verifier": {"name_or_path": verifier}, "proposal_methods": [{"speculative_tokens": 3}]}
    folder.mkdir(exist_ok=True)
    config = {"speculators_model_type": "eagle3", "speculators_config": stated}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def test_a_speculators_folder_serves_its_verifier_and_drafts_for_it(folder, tmp_path):
    head = speculator(tmp_path / "head", str(folder))
    found = settings(head)
    assert (found.engine.model, found.folder, found.names[0]) == (str(folder), folder, str(head))
    assert found.engine.speculative == SpeculativeConfig(AUTO, str(head), num_speculative_tokens=3)
    assert settings(head, "--spec-tokens=2").engine.speculative.num_speculative_tokens == 2
    assert settings(head, "--draft=none").engine.speculative is None


def test_the_revision_of_a_speculator_is_not_taken_for_its_verifiers(hub, folder):
    hub.publish("acme/big", "a")
    speculator(hub.publish("acme/head", "b"), "acme/big")
    speculator(hub.publish("acme/head", "c"), str(folder))
    engine = settings("acme/head", f"--download-dir={hub.folder}", "--revision", "b" * 40).engine
    assert (engine.model, engine.revision, engine.speculative.revision) == ("acme/big", "a" * 40, "b" * 40)
    with pytest.raises(StartupError, match="its author's own folder"):
        settings("acme/head", f"--download-dir={hub.folder}")


@pytest.mark.parametrize(
    "config",
    [
        {"speculators_config": None},
        {"speculators_config": {"verifier": {"name_or_path": "/data/absent"}}},
        {"architectures": ["LlamaForCausalLMEagle3"]},
        {"architectures": ["Qwen3DSparkModel"]},
    ],
)
def test_a_drafter_with_no_target_at_hand_says_how_it_is_served(tmp_path, config):
    (write_model(tmp_path) / "config.json").write_text(json.dumps(config))
    with pytest.raises(StartupError, match=r"is a drafter.* with --draft "):
        settings(tmp_path)


def test_a_replica_that_starts_later_gets_the_commits_of_the_deployment(hub, monkeypatch):
    ray = MagicMock()
    for name in ("ray", "ray.serve", "ray.serve.config", "ray.serve.exceptions"):
        monkeypatch.setitem(sys.modules, name, ray)
    monkeypatch.delitem(sys.modules, "thinkgate.server.replicas.deploy", raising=False)
    hub.publish("acme/big", "a"), hub.publish("acme/small", "b")
    build = import_module("thinkgate.server.replicas.deploy").build
    build({"flags": f"acme/big --draft acme/small --download-dir {hub.folder}"})
    hub.publish("acme/big", "c"), hub.publish("acme/small", "d")
    found = settings_from(ray.serve.deployment().bind.call_args.args[0])
    assert (found.folder.name, found.engine.revision) == ("a" * 40, "a" * 40)
    assert found.engine.speculative.revision == "b" * 40
