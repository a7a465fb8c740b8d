"""A Hugging Face cache on disk, with the hub itself switched off."""

import json
from dataclasses import dataclass
from pathlib import Path

from tests.support.serving import write_model
from thinkgate.engine.checkpoint import Checkpoint


@dataclass
class OfflineHub:
    folder: Path

    def publish(self, name, letter, absent=()):
        """Moves `main` to a commit of 40 such letters. The repository has the `absent` files, and the cache not."""
        repository, commit = self.folder / f"models--{name.replace('/', '--')}", letter * 40
        snapshot = write_model(repository / "snapshots" / commit)
        listing = {file: {"size": 1, "blob_id": commit} for file in ("config.json", *absent)}
        for file in absent:
            (snapshot / file).unlink(missing_ok=True)
        tree = json.dumps({"format_version": 1, "files": listing})
        for path, text in (("refs/main", commit), (f"trees/{commit}.json", tree)):
            (repository / path).parent.mkdir(exist_ok=True)
            (repository / path).write_text(text)
        return snapshot

    def find(self, name, revision=None, weights=False):
        return Checkpoint.find(name, revision, weights=weights, download_dir=str(self.folder))
