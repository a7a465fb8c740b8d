from types import SimpleNamespace

import httpx
import pytest
from huggingface_hub import errors

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError


def test_a_hub_model_is_found_in_the_download_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit = "a" * 40
    snapshot = tmp_path / "models--someone--tiny" / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot.parents[1] / "refs").mkdir()
    (snapshot.parents[1] / "refs" / "main").write_text(commit)
    (snapshot / "config.json").write_text("{}")
    assert Checkpoint.find("someone/tiny", weights=False, download_dir=str(tmp_path)).folder == snapshot
    with pytest.raises(StartupError, match=r"--download-dir .* is not a folder"):
        Checkpoint.find("someone/tiny", download_dir=str(snapshot / "config.json"))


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
