import json
from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import errors

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError


def test_a_hub_model_is_found_in_the_download_folder(hub):
    snapshot = hub.publish("someone/tiny", "a")
    assert hub.find("someone/tiny").folder == snapshot
    with pytest.raises(StartupError, match=r"--download-dir .* is not a folder"):
        Checkpoint.find("someone/tiny", download_dir=str(snapshot / "config.json"))


@pytest.mark.parametrize("revision", [None, "a" * 40])
def test_a_cache_that_another_program_filled_needs_only_the_files_that_are_read(hub, revision):
    absent = (
        "LICENSE.txt",
        "merges.txt",
        "trainer_state.json",
        "extra.safetensors",
        "generation_config.json",
    )
    snapshot = hub.publish("someone/tiny", "a", absent)
    (snapshot / "model.safetensors").touch()
    checkpoint = hub.find("someone/tiny", revision, weights=True)
    assert checkpoint.document("config.json") and not checkpoint.file("tekken.json")
    with pytest.raises(StartupError, match=r"lacks generation_config\.json"):
        checkpoint.document("generation_config.json")


def test_a_download_that_was_interrupted_names_the_missing_shard(hub):
    snapshot = hub.publish("someone/tiny", "a", ["two.safetensors"])
    (snapshot / "one.safetensors").touch()
    index = {"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(StartupError, match=r"lacks two\.safetensors"):
        hub.find("someone/tiny", weights=True)


def test_the_weights_come_from_the_commit_of_the_small_files(hub):
    (hub.publish("someone/tiny", "a") / "model.safetensors").touch()
    checkpoint = hub.find("someone/tiny")
    hub.publish("someone/tiny", "b", ["model.safetensors"])
    checkpoint.fetch_weights()
    assert checkpoint.commit == "a" * 40


@pytest.mark.parametrize(
    ("kind", "message"),
    [
        (errors.GatedRepoError, "is gated; accept its terms at .*someone/tiny, then log in"),
        (errors.RepositoryNotFoundError, "check the name or, if it is private, log in"),
    ],
)
def test_a_repository_that_needs_a_login_says_so(monkeypatch, kind, message):
    def refuse(*_, **__):
        raise kind(
            "401 Client Error.\n\nPlease log in.", response=httpx.Response(401, request=SimpleNamespace())
        )

    monkeypatch.setattr("huggingface_hub.snapshot_download", refuse)
    with pytest.raises(StartupError, match=message):
        Checkpoint.find("someone/tiny")


def test_a_repository_of_another_kind_is_named_by_the_files_that_were_not_downloaded(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.snapshot_download", lambda *_, **__: tmp_path)
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda *_, **__: ["README.md", "Q4/tiny.gguf"])
    with pytest.raises(StartupError, match="is in GGUF"):
        Checkpoint.find("someone/tiny")


def test_an_extra_file_is_fetched_at_the_models_commit_and_may_be_out_of_reach(hub, monkeypatch):
    snapshot = hub.publish("someone/tiny", "a")
    checkpoint = hub.find("someone/tiny")
    assert checkpoint.extra_text("notes.txt") == ""
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download",
        lambda _, file, revision, **__: (snapshot / file).write_text(revision),
    )
    assert checkpoint.extra_text("notes.txt") == "a" * 40
