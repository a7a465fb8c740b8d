"""Fetches a model from the Hugging Face hub. Its small files come first, and its weights only when asked for."""

from __future__ import annotations

import logging
from dataclasses import dataclass
from pathlib import Path

from thinkgate.engine.checkpoint.files import StoredTensor, refuse_other_kinds
from thinkgate.engine.config import StartupError, first_line

logger = logging.getLogger(__name__)

_DOCUMENTS = ["*.json", "*.jinja", "*.txt", "*.model"]
_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN"


@dataclass(frozen=True)
class HubModel:
    name: str
    revision: str | None
    download_dir: str | None

    def download(self, *, weights: bool) -> Path:
        """With progress bars. Returns the folder."""
        from huggingface_hub import snapshot_download

        cache = Path(self.download_dir).expanduser() if self.download_dir else None
        if cache and cache.exists() and not cache.is_dir():
            raise StartupError(f"--download-dir {self.download_dir!r} is not a folder.")
        try:
            folder = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=cache,
                allow_patterns=_DOCUMENTS + ["*.safetensors"] * weights,
                ignore_patterns=["*/*", "consolidated*"],
            )
        except Exception as error:
            raise self._refusal(error) from error
        return Path(folder)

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
