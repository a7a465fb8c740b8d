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

from thinkgate.engine.checkpoint.files import INDEX, StoredTensor, read_headers, refuse_other_kinds
from thinkgate.engine.checkpoint.hub import HubModel
from thinkgate.engine.checkpoint.overrides import apply_overrides
from thinkgate.engine.checkpoint.tokenizer import TOKENIZER_FILES, check_round_trip, load_tokenizer
from thinkgate.engine.config import StartupError, first_line
from thinkgate.reasoning.formats import ReasoningFormat
from thinkgate.reasoning.vocabulary import Vocabulary

__all__ = ["Checkpoint", "first_line"]

# Families that ship their own code for what transformers has under another name.
_SAME_ARCHITECTURE = {"mimo": "qwen2", "kimi_k2": "deepseek_v3"}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    folder: Path
    hf_overrides: Mapping[str, Any] | None = field(default=None, hash=False)
    hub: HubModel | None = None
    """Where the files that `folder` still lacks come from."""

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
        """Take a folder as it is, or download a hub model."""
        folder, hub = Path(name).expanduser(), None
        if not folder.is_dir():
            if folder.is_file() or folder.suffix == ".gguf":
                refuse_other_kinds(name, [folder.name])
            if name.startswith(("/", ".", "~")) or folder.exists():
                raise StartupError(f"The model path {name!r} is not a folder.")
            folder, hub = HubModel(name, revision, download_dir).download(weights=False)
        checkpoint = cls(name, folder, hf_overrides, hub)
        if weights:
            checkpoint.fetch_weights()
        return checkpoint

    @property
    def commit(self) -> str | None:
        """None for a local folder."""
        return self.hub.revision if self.hub else None

    def fetch_weights(self) -> None:
        """For a checkpoint that was found without them."""
        if self.hub:
            absent = sorted(file for file in self._listed_files() if not (self.folder / file).exists())
            _, hub = self.hub.download(weights=True, progress=bool(absent))
            for file in absent:
                hub.require(file)
            vars(self).pop("tensors", None)  # The hub's headers leave out files that the index does not list.
        if not self._has_weights():
            raise self._lacks(".safetensors files")

    @cached_property
    def tensors(self) -> dict[str, StoredTensor]:
        """By name. Before a download they come from the hub, where it gives them."""
        listed = self._listed_files()
        if not all((self.folder / file).exists() for file in listed):
            if self.hub and (headers := self.hub.headers(self.folder)):
                return headers
            self.fetch_weights()
        return read_headers(self.folder, listed)

    def file(self, name: str) -> Path | None:
        """One of the checkpoint's small files, or None if it has no such file."""
        path = self.folder / name
        if self.hub and not path.exists():
            self.hub.require(name)
        return path if path.exists() else None

    @property
    def has_dspark(self) -> bool:
        """Some releases of DeepSeek-V4 keep a DSpark drafter under the names of the MTP head."""
        return any(key.startswith("dspark_") for key in self.config_fields)

    def extra_text(self, name: str) -> str:
        """A file that no model needs in order to run. It is empty if it cannot be had."""
        if self.hub and not (self.folder / name).exists():
            self.hub.fetch_extra(name)
        try:
            return (self.folder / name).read_text("utf-8", "replace")
        except OSError:
            return ""

    def document(self, file: str) -> dict[str, Any]:
        """One of the checkpoint's JSON files, or nothing if it has no such file."""
        path = self.file(file)
        try:
            content = json.loads(path.read_bytes()) if path else {}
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
            raise self._lacks(
                "config.json" if self._has_weights() else ".safetensors files and no config.json"
            )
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
        if not any(map(self.file, TOKENIZER_FILES)):
            raise self._lacks("tokenizer files")
        renamed = self.config_fields.get("model_type") != self.document("config.json").get("model_type")
        config = self.config if renamed else None
        try:
            return load_tokenizer(self, config)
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
        tokenizer = self.tokenizer.backend_tokenizer
        # Some checkpoints are saved with the settings of their training run.
        tokenizer.no_truncation()
        tokenizer.no_padding()
        vocabulary = Vocabulary.from_tokenizer(tokenizer, stops, size, as_text)
        check_round_trip(self.name, vocabulary)
        return vocabulary

    def _listed_files(self) -> set[str]:
        return set(self.document(INDEX).get("weight_map", {}).values()) or {"model.safetensors"}

    def _has_weights(self) -> bool:
        return any(self.folder.glob("*.safetensors"))

    def _lacks(self, what: str) -> StartupError:
        """The error to raise, unless the files turn out to be of another kind, which is then what is said."""
        listed = self.hub.files() if self.hub else []
        refuse_other_kinds(self.name, listed or [path.name for path in self.folder.glob("*")])
        return StartupError(f"The model {self.name!r} has no {what}.")
