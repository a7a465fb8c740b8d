"""The flags for images. They have vLLM's names and forms."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path
from typing import Any

import httpx

from thinkgate.engine.config import StartupError
from thinkgate.server.settings import ImageSettings

logger = logging.getLogger(__name__)

_SIZES = ("min_pixels", "max_pixels")
_PROCESSOR_KEYS = (*_SIZES, "size", "do_image_splitting")


def image_settings(args: argparse.Namespace) -> ImageSettings:
    folder = None
    if args.allowed_local_media_path:
        folder = Path(args.allowed_local_media_path).expanduser().resolve()
        if not folder.is_dir():
            logger.warning("--allowed-local-media-path %s is not a folder.", folder)
    domains = frozenset(_host(name) for names in args.allowed_media_domains or () for name in names)
    return ImageSettings(_max_count(args.limit_mm_per_prompt or {}), args.max_image_pixels, domains, folder)


def processor_settings(args: argparse.Namespace) -> dict[str, Any] | None:
    given: dict[str, Any] = args.mm_processor_kwargs or {}
    if ignored := sorted(given.keys() - _PROCESSOR_KEYS):
        logger.warning("These keys of --mm-processor-kwargs have no effect here: %s.", ", ".join(ignored))
    kept = {key: value for key, value in given.items() if key in _PROCESSOR_KEYS and value is not None}
    size = kept.get("size", {})
    counts = [kept[key] for key in _SIZES if key in kept] + (
        list(size.values()) if isinstance(size, dict) else [0]
    )
    if not all(type(count) is int and count > 0 for count in counts):
        raise StartupError(
            "In --mm-processor-kwargs, min_pixels, max_pixels and the edges in size must be whole numbers above 0, "
            'as in {"size": {"longest_edge": 1024}}.'
        )
    if not isinstance(kept.get("do_image_splitting", True), bool):
        raise StartupError("--mm-processor-kwargs.do_image_splitting must be true or false.")
    return kept or None


def _max_count(limits: dict[str, Any]) -> int:
    """Limits for other media are met already."""
    count = limits.get("image", {})
    count = count.get("count", ImageSettings.max_count) if isinstance(count, dict) else count
    if type(count) is not int or count < 0:
        raise StartupError(f"--limit-mm-per-prompt.image must be a whole number, not {count!r}.")
    return count


def _host(name: str) -> str:
    """Returns the name as a request's URL would give it."""
    try:
        host = httpx.URL(scheme="http", host=name).host
    except (httpx.InvalidURL, ValueError):
        host = ""
    if not host or set(name) & set("/*@ "):
        raise StartupError(
            f"--allowed-media-domains takes exact host names, such as cdn.example.com, not {name!r}."
        )
    return host
