"""Retakes docs/playground.png from a running server: `python -m benchmarks.screenshot URL`. Needs Chromium.

The picture must show a thought that the model ends by itself, and a valid answer. Exits 1 if no attempt does.
"""

from __future__ import annotations

import argparse
import shutil
import sys
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PICTURE = Path(__file__).parent.parent / "docs" / "playground.png"


def main() -> int:
    parser = argparse.ArgumentParser(description="Take the playground's screenshot.")
    parser.add_argument("url", help="of a server on 127.0.0.1")
    parser.add_argument("--example", default="A purchase", help="default: %(default)s")
    parser.add_argument("--attempts", type=int, default=3)
    parser.add_argument("--output", type=Path, default=PICTURE)
    args = parser.parse_args()
    expect.set_options(timeout=1_800_000)
    with sync_playwright() as driver:
        # No name resolves, so that the browser calls nothing but a server on this machine.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 1200, "height": 680}, device_scale_factor=1.5)
        page.goto(args.url)
        page.select_option("#example", args.example)
        page.fill("#temperature", "0.6")
        for _ in range(args.attempts):
            page.click("#send")
            expect(page.locator("#stop")).to_be_disabled()
            ending, validity = page.text_content("#boundary") or "", page.text_content("#validity")
            print(f"{ending} The answer is {validity}: {page.text_content('#answer')}", flush=True)
            if ending.startswith("The model ended its reasoning") and validity == "valid":
                page.screenshot(path=args.output, full_page=True)
                print(f"Wrote {args.output}.")
                return 0
    return 1


if __name__ == "__main__":
    sys.exit(main())
