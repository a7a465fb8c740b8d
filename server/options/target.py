"""Finds the model that a command serves. A drafter in speculators' format stands for the model it drafts for."""

from __future__ import annotations

import argparse
import logging
import re
from copy import copy
from pathlib import Path
from typing import Any

from thinkgate.engine.checkpoint import Checkpoint
from thinkgate.engine.config import StartupError
from thinkgate.server.options.json_flags import hf_overrides

logger = logging.getLogger(__name__)

_DRAFTER_CLASS = re.compile("eagle|dflash|dspark", re.IGNORECASE)


def model_name(args: argparse.Namespace) -> str:
    if not (name := args.model_tag or args.model):
        raise StartupError("Name a model, as in: thinkgate serve Qwen/Qwen3-8B.")
    return str(name)


def find_target(args: argparse.Namespace) -> tuple[Checkpoint, argparse.Namespace]:
    """The model's small files, and the flags as they apply to that model."""
    named = _find(args, model_name(args), args.revision)
    config = named.document("config.json")
    if "speculators_config" in config:
        verifier, length = _verifier(named, config["speculators_config"])
        logger.info("%s is a drafter for %s, which is therefore the model.", named.name, verifier)
        return _find(args, verifier, None), _drafting_with(args, named, verifier, length)
    if "dflash_config" in config or _DRAFTER_CLASS.search(str(config.get("architectures"))):
        raise StartupError(
            f"{named.name!r} is a drafter, and cannot be served alone; serve the model that it was trained for, "
            f"with --draft {named.name}."
        )
    return named, args


def _find(args: argparse.Namespace, name: str, revision: str | None) -> Checkpoint:
    revision = args.commits.get(name, revision)
    return Checkpoint.find(
        name, revision, weights=False, download_dir=args.download_dir, hf_overrides=hf_overrides(args)
    )


def _verifier(drafter: Checkpoint, stated: Any) -> tuple[str, int | None]:
    """The name of the drafter's target, and the number of drafts that its config proposes."""
    advice = f"serve the model that it was trained for, with --draft {drafter.name}"
    try:
        name = stated["verifier"]["name_or_path"].strip()
        length = (stated.get("proposal_methods") or [{}])[0].get("speculative_tokens")
    except (LookupError, TypeError, AttributeError):
        name = ""
    if not name:
        raise StartupError(f"{drafter.name!r} is a drafter whose config names no verifier; {advice}.")
    # A hub repository does not get to choose among this machine's folders.
    is_folder = Path(name).expanduser().is_dir()
    if (is_folder and drafter.hub) or (not is_folder and name.startswith(("/", ".", "~"))):
        raise StartupError(f"{drafter.name!r} is a drafter for {name!r}, its author's own folder; {advice}.")
    return name, length


def _drafting_with(
    args: argparse.Namespace, drafter: Checkpoint, verifier: str, length: int | None
) -> argparse.Namespace:
    args, given = copy(args), args.speculative_config or {}
    args.served_model_name = args.served_model_name or [drafter.name, verifier]
    if "none" not in (args.draft, args.spec_method, given.get("method"), given.get("model")):
        own = {"model": drafter.name, "revision": drafter.commit}
        args.speculative_config = (
            own | ({} if args.spec_tokens else {"num_speculative_tokens": length}) | given
        )
    return args
