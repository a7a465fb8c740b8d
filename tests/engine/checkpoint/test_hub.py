import pytest

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError


def test_a_hub_model_is_found_in_the_download_folder(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    commit = "a" * 40
    snapshot = tmp_path / "models--someone--tiny" / "snapshots" / commit
    snapshot.mkdir(parents=True)
    (snapshot / "config.json").write_text("{}")
    assert (
        Checkpoint.find("someone/tiny", commit, weights=False, download_dir=str(tmp_path)).folder == snapshot
    )
    with pytest.raises(StartupError, match=r"--download-dir .* is not a folder"):
        Checkpoint.find("someone/tiny", download_dir=str(snapshot / "config.json"))
