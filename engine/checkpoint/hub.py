"""Fetches a model from the Hugging Face hub. Its small files come first, and its weights only when asked for."""

from __future__ import annotations

import glob
import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from thinkgate.engine.checkpoint.files import StoredTensor, refuse_other_kinds
from thinkgate.engine.config import StartupError, first_line

logger = logging.getLogger(__name__)

_DOCUMENTS = ["*.json", "*.jinja", "merges.txt", "vocab.txt", "*.model"]
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None
    download_dir: str | None
    partial: bool = False
    """The hub is out of reach, and the cache lacks files. Another program fetches only those that it reads."""

    def download(self, *, weights: bool, progress: bool = False) -> tuple[Path, HubModel]:
        """Returns the folder, and this model at the commit that the folder holds."""
        from huggingface_hub.errors import LocalEntryNotFoundError

        if self.download_dir and Path(self.download_dir).expanduser().is_file():
            raise StartupError(f"--download-dir {self.download_dir!r} is not a folder.")
        patterns = _DOCUMENTS + ["*.safetensors"] * weights
        try:
            folder, partial = self._snapshot(patterns, progress=progress), False
        except Exception as error:
            if not (isinstance(error, LocalEntryNotFoundError) and (cached := self._cached())):
                raise self._refusal(error) from error
            folder, partial = cached, True
        return folder, replace(self, revision=folder.name, partial=partial)

    def require(self, file: str) -> None:
        """Stop if the repository has this file, which is about to be read, and the cache does not."""
        if self.partial and not self._cached(glob.escape(file)):
            raise StartupError(
                f"The cached copy of {self.name!r} lacks {file}, and the Hugging Face hub cannot be reached; "
                "start once with access to it."
            )

    def fetch_extra(self, file: str) -> None:
        """Adds a file that `download` leaves out to the folder, if the repository has it and can be reached."""
        from huggingface_hub import hf_hub_download

        cache_dir = Path(self.download_dir).expanduser() if self.download_dir else None
        try:
            hf_hub_download(
                self.name, file, revision=self.revision, cache_dir=cache_dir, local_files_only=self.partial
            )
        except Exception:
            logger.debug("The hub does not give %s of %s.", file, self.name, exc_info=True)

    def _cached(self, *patterns: str) -> Path | None:
        """The cache's folder, unless it lacks a file of the repository that matches."""
        try:
            return self._snapshot(list(patterns), offline=True)
        except OSError:
            return None

    def _snapshot(self, patterns: list[str], offline: bool = False, progress: bool = False) -> Path:
        from huggingface_hub import snapshot_download
        from tqdm import tqdm

        class Hidden(tqdm):
            def __init__(self, *args: Any, name: str | None = None, **options: Any) -> None:
                super().__init__(*args, **options | {"disable": True})

        return Path(
            snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=Path(self.download_dir).expanduser() if self.download_dir else None,
                local_files_only=offline,
                tqdm_class=None if progress else Hidden,
                allow_patterns=patterns,
                ignore_patterns=["*/*", "consolidated*"],
            )
        )

    def files(self) -> list[str]:
        """Empty if the hub cannot be asked."""
        from huggingface_hub import list_repo_files

        try:
            return list_repo_files(self.name, revision=self.revision)
        except Exception:
            logger.debug("The hub does not list the files of %s.", self.name, exc_info=True)
            return []

    def headers(self, folder: Path) -> dict[str, StoredTensor] | None:
        """The tensors that a download into `folder` would bring, or None if the hub does not say."""
        from huggingface_hub import get_safetensors_metadata

        try:
            files = get_safetensors_metadata(self.name, revision=self.revision).files_metadata
        except Exception:
            logger.debug("The hub does not give the tensors of %s.", self.name, exc_info=True)
            return None
        return {
            name: StoredTensor(folder / file, name, tensor.dtype, tuple(tensor.shape))
            for file, header in files.items()
            for name, tensor in header.tensors.items()
        }

    def _refusal(self, error: Exception) -> StartupError:
        from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

        causes = (error, error.__cause__)
        if any(isinstance(cause, GatedRepoError) for cause in causes):
            return StartupError(
                f"The model {self.name!r} is gated; accept its terms at https://huggingface.co/{self.name}, "
                f"then {_LOG_IN}."
            )
        if "gguf:" in self.name.lower():  # As llama.cpp names one file of a repository.
            refuse_other_kinds(self.name, ["model.gguf"])
        if any(isinstance(cause, RepositoryNotFoundError) for cause in causes):
            return StartupError(
                f"The model {self.name!r} is not a folder here and could not be fetched from the Hugging Face "
                f"hub, which has no public model of that name; check the name or, if it is private, {_LOG_IN}."
            )
        return StartupError(
            f"The model {self.name!r} is not a folder here and could not be fetched from the Hugging Face hub "
            f"({first_line(error).rstrip('.')})."
        )
