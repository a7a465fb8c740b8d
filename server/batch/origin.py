"""What a batch's results depend on beside their requests, so that one file never mixes two kinds of result."""

from __future__ import annotations

import argparse
import hashlib
import json
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from thinkgate.engine.checkpoint.pinning import folder_digest
from thinkgate.server.options.flags import reply_defaults

if TYPE_CHECKING:
    from thinkgate.server.settings import Settings

_COMMIT_DIGITS = 40


@dataclass(frozen=True)
class Origin:
    """Stored with each result."""

    input: str
    """A digest of the input file's path."""
    model: str
    """The hub commit, or a digest of the folder's configs and tokenizer."""
    flags: dict[str, Any]
    """Those that change replies, where they are not at their default."""

    @classmethod
    def of(cls, args: argparse.Namespace, settings: Settings) -> Origin:
        given = vars(args) | {
            "chat_template": args.chat_template and _digest(settings.chat_template),
            "quantization": settings.engine.quantization,
            "kv_cache_dtype": settings.engine.kv_cache_dtype,
        }
        flags = {name: given[name] for name, default in reply_defaults().items() if given[name] != default}
        from_hub = settings.engine.revision == settings.folder.name
        model = settings.folder.name if from_hub else folder_digest(settings.folder)
        return cls(_digest(args.input_file.resolve()), model, flags)

    def difference(self, stored: dict[str, Any]) -> str | None:
        """Completes "results that were made ...", if the replies of `stored` may differ from this run's."""
        if (model := str(stored.get("model"))) != self.model:
            advice = f" (--revision {model})" if len(model) == _COMMIT_DIGITS else ""
            return f"by another version of the model{advice}"
        for name, default in reply_defaults().items():
            then, now = (stored.get("flags") or {}).get(name, default), self.flags.get(name, default)
            if then != now:
                return (
                    f"with --{name.replace('_', '-')} {json.dumps(then):.80}, and not {json.dumps(now):.80}"
                )
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(str(value)).encode()).hexdigest()[:16]
