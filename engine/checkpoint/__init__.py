"""Finds a model's files, on disk or on the Hugging Face hub, and reads all but the weights.

Nothing here runs code from a checkpoint or opens a pickle.
"""

from __future__ import annotations

import filecmp
import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from thinkgate.engine.config import StartupError
from thinkgate.engine.checkpoint.overrides import apply_overrides
from thinkgate.reasoning.formats import ReasoningFormat
from thinkgate.reasoning.vocabulary import Vocabulary

_DOCUMENTS = ["*.json", "*.jinja", "*.txt", "*.model"]
# Families that ship their own code for what transformers has under another name.
_SAME_ARCHITECTURE = {"mimo": "qwen2", "kimi_k2": "deepseek_v3"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    hf_overrides: Mapping[str, Any] | None = field(default=None, hash=False)

    @classmethod
    def find(
        cls,
        name: str,
        revision: str | None = None,
        *,
        weights: bool = True,
        download_dir: str | None = None,
        hf_overrides: Mapping[str, Any] | None = None,
    ) -> Checkpoint:
        """Take a folder as it is, or download a hub model, with progress bars."""
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if name.startswith(("/", ".", "~")) or folder.exists():
                raise StartupError(f"The model path {name!r} is not a folder.")
            folder = _download(name, revision, download_dir, _DOCUMENTS + ["*.safetensors"] * weights)
        if weights and not any(folder.glob("*.safetensors")):
            raise StartupError(f"The model {name!r} has no .safetensors files, and no other format is read.")
        return cls(name, folder, hf_overrides)

    def document(self, file: str) -> dict[str, Any]:
        """One of the checkpoint's JSON files, or nothing if it has no such file."""
        path = self.folder / file
        try:
            content = json.loads(path.read_bytes()) if path.exists() else {}
        except (OSError, ValueError) as error:
            raise StartupError(f"Cannot read {path}: {error}.") from error
        if not isinstance(content, dict):
            raise StartupError(f"{path} must hold a JSON object.")
        return content

    @cached_property
    def config_fields(self) -> dict[str, Any]:
        """config.json, with the overrides."""
        fields = apply_overrides(self.document("config.json"), self.hf_overrides or {})
        if kind := _SAME_ARCHITECTURE.get(str(fields.get("model_type"))):
            fields = {key: value for key, value in fields.items() if key != "auto_map"} | {"model_type": kind}
        return fields

    @cached_property
    def config(self) -> Any:
        """The transformers config."""
        from transformers import AutoConfig

        stored = self.document("config.json")
        if not stored:
            raise StartupError(f"The model {self.name!r} has no config.json.")
        fields = self.config_fields
        try:
            if fields == stored:
                return AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
            # Keyword overrides are set after the derived fields, so transformers reads an edited file.
            with TemporaryDirectory() as folder:
                Path(folder, "config.json").write_text(json.dumps(fields))
                return AutoConfig.from_pretrained(folder, trust_remote_code=False)
        except Exception as error:
            edited = " with --hf-overrides" if self.hf_overrides else ""
            reason = " ".join(str(error).split()) if self.hf_overrides else first_line(error)
            raise StartupError(f"Cannot read the config of {self.name!r}{edited}: {reason}") from error

    @cached_property
    def tokenizer(self) -> Any:
        """The transformers tokenizer."""
        from transformers import AutoTokenizer

        if not any((self.folder / file).exists() for file in ("tokenizer.json", "tokenizer_config.json")):
            raise StartupError(f"The model {self.name!r} has no tokenizer files.")
        renamed = self.config_fields.get("model_type") != self.document("config.json").get("model_type")
        config = self.config if renamed else None
        try:
            return AutoTokenizer.from_pretrained(self.folder, config=config, trust_remote_code=False)
        except Exception as error:
            raise StartupError(f"Cannot load the tokenizer of {self.name!r}: {first_line(error)}") from error

    def shares_tokenizer(self, other: Checkpoint) -> bool:
        """The ordinary tokens have the same ids. Added tokens and padding may differ."""
        ours, theirs = (checkpoint.folder / "tokenizer.json" for checkpoint in (self, other))
        if ours.exists() and theirs.exists() and filecmp.cmp(ours, theirs, shallow=False):
            return True
        first, second = (
            c.tokenizer.backend_tokenizer.get_vocab(with_added_tokens=False) for c in (self, other)
        )
        return bool(first == second)

    def vocabulary(self, reasoning: ReasoningFormat | None = None) -> Vocabulary:
        config = self.config_fields | (self.config_fields.get("text_config") or {})
        stops: list[int] = []
        listed = self.document("generation_config.json").get("eos_token_id")
        for ids in (self.tokenizer.eos_token_id, config.get("eos_token_id") if listed is None else listed):
            stops += [ids] if isinstance(ids, int) else ids or []
        if not stops:
            raise StartupError(f"The model {self.name!r} names no end-of-turn token (eos_token_id).")
        # A second end marker, inside the answer, is only text.
        as_text = (reasoning.start, reasoning.end) if reasoning else ()
        size = config.get("vocab_size", 0)
        return Vocabulary.from_tokenizer(self.tokenizer.backend_tokenizer, stops, size, as_text)


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


def _download(name: str, revision: str | None, download_dir: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    cache = Path(download_dir).expanduser() if download_dir else None
    if cache and cache.exists() and not cache.is_dir():
        raise StartupError(f"--download-dir {download_dir!r} is not a folder.")
    try:
        skipped = ["*/*", "consolidated*"]
        return Path(
            snapshot_download(
                name, revision=revision, cache_dir=cache, allow_patterns=patterns, ignore_patterns=skipped
            )
        )
    except Exception as error:
        raise StartupError(
            f"The model {name!r} is not a folder here and could not be fetched from the Hugging Face hub "
            f"({first_line(error).rstrip('.')})."
        ) from error
