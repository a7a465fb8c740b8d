"""Keeps a running server on the checkpoints that it started with, since it holds their tokenizer and configs."""

from __future__ import annotations

import hashlib
from dataclasses import replace
from pathlib import Path

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import EngineConfig

_HELD_FILES = (
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
)


def pinned(config: EngineConfig) -> EngineConfig:
    """With a commit as the revision of the model and of the drafter, where they come from the hub."""

    def commit(name: str, revision: str | None) -> str | None:
        return Checkpoint.find(name, revision, weights=False, download_dir=config.download_dir).commit

    config = replace(config, revision=commit(config.model, config.revision))
    if not ((drafter := config.speculative) and drafter.model):
        return config
    revision = drafter.revision or (config.revision if drafter.model == config.model else None)
    return replace(config, speculative=replace(drafter, revision=commit(drafter.model, revision)))


def folder_digest(folder: Path) -> str:
    """Of a model's configs, tokenizer and template. A local folder has no commit, so this tells that it changed."""
    digest = hashlib.sha256()
    for name in _HELD_FILES:
        digest.update((folder / name).read_bytes() if (folder / name).is_file() else b"")
    return digest.hexdigest()[:16]
