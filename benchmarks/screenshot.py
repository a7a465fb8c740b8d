"""Retakes docs/playground.png from a running server: `python -m benchmarks.screenshot URL`. Needs Chromium."""

from __future__ import annotations

import argparse
import shutil
from pathlib import Path

from playwright.sync_api import expect, sync_playwright

PICTURE = Path(__file__).parent.parent / "docs" / "playground.png"


def main() -> None:
    parser = argparse.ArgumentParser(description="Take the playground's screenshot.")
    parser.add_argument("url")
    expect.set_options(timeout=600_000)
    with sync_playwright() as driver:
        # No name resolves, so that the browser calls nothing but a server on this machine.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = driver.chromium.launch(executable_path=shutil.which("chromium"), args=offline)
        page = browser.new_page(viewport={"width": 1200, "height": 600}, device_scale_factor=1.5)
        page.goto(parser.parse_args().url)
        expect(page.locator("#report")).to_contain_text("Compiled")
        page.fill("#budget", "120")
        page.fill("#temperature", "0.6")
        page.click("#send")
        expect(page.locator("#stop")).to_be_disabled()
        page.screenshot(path=PICTURE, full_page=True)
        print(f"Wrote {PICTURE}; the answer is {page.text_content('#validity')}.")


if __name__ == "__main__":
    main()
