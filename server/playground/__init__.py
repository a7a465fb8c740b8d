"""Serves the playground: one page that needs no build step, and may talk to this server alone."""

from __future__ import annotations

import base64
import hashlib
import re
from importlib.resources import files

from fastapi import APIRouter
from fastapi.responses import HTMLResponse


def _policy(page: str) -> str:
    """Only the page's own script and style may run, so a slip that let model text in as HTML is harmless."""
    rules = ["default-src 'none'", "connect-src 'self'", "img-src data:"]
    for tag, source in re.findall(r"<(script|style)>(.*?)</\1>", page, re.DOTALL):
        digest = base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()
        rules.append(f"{tag}-src 'sha256-{digest}'")
    return "; ".join([*rules, "base-uri 'none'", "form-action 'none'", "frame-ancestors 'none'"])


_PAGE = files(__name__).joinpath("index.html").read_text("utf-8")
_HEADERS = {"Content-Security-Policy": _policy(_PAGE), "Cache-Control": "no-cache"}

router = APIRouter()


@router.get("/", include_in_schema=False)
async def playground() -> HTMLResponse:
    return HTMLResponse(_PAGE, headers=_HEADERS)
