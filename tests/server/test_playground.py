import json
import os
import shutil
import subprocess

import pytest

from tests.support.scripted import Recital
from tests.support.serving import serve_in_thread, write_model

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt install chromium, or set CHROMIUM")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ANSWER = json.dumps({"name": MARKUP, "age": 7, "role": "mage"})
REPLIES = (("ponder", "<think>" + "Step the " * 900), ("", f"<think>Zoë 🦊 {MARKUP}</think>\n\n{ANSWER}"))


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--api-key", KEY, "--draft", "scripted", "--speculative-config.adaptive", "false")
    with serve_in_thread(write_model(tmp_path_factory.mktemp("model")), Recital(REPLIES), *flags) as client:
        yield str(client.base_url).rstrip("/")


@pytest.fixture(scope="module")
def browser():
    expect.set_options(timeout=120_000)
    with playwright.sync_playwright() as driver:
        # No name resolves, so that the browser calls nothing but our server.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        yield driver.chromium.launch(executable_path=CHROMIUM, args=offline)


@pytest.fixture
def page(server, browser):
    """The playground, with its key entered. It must raise nothing, and load nothing from elsewhere."""
    with browser.new_context(permissions=["clipboard-read", "clipboard-write"]) as context:
        page, trouble = context.new_page(), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on("request", lambda request: request.url.startswith(server) or trouble.append(request.url))
        page.goto(server)
        expect(page.locator("#error")).to_contain_text("needs an API key")
        page.fill("#key", KEY)
        page.press("#key", "Enter")
        expect(page.locator("#model")).to_have_text("acme/tiny")
        page.fill("#temperature", "0")
        yield page
        assert not trouble


def test_reasoning_streams_then_the_json_and_model_text_stays_text(page):
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("valid")
    assert page.text_content("#reasoning") == f"<think>Zoë 🦊 {MARKUP}</think>"
    assert page.text_content("#answer") == ANSWER
    assert page.locator("main img, main b").count() == 0
    expect(page.locator("#boundary")).to_contain_text("The schema binds from here")
    assert all(page.locator(f"pre span.{origin}").count() for origin in ("target", "drafted", "forced"))
    assert "%" in page.text_content("#acceptance") and page.text_content("#speed").isdigit()


def test_a_budget_cuts_reasoning_and_a_limit_cuts_the_answer(page):
    page.fill("#prompt", "ponder")
    page.fill("#budget", "5")
    page.fill("#limit", "14")
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("cut at the token limit")
    expect(page.locator("#boundary")).to_contain_text("The budget cut reasoning")


def test_every_example_is_served_and_a_bad_schema_is_explained_as_text(page):
    report = page.locator("#report")
    page.select_option("#example", "A support ticket")
    expect(report).to_contain_text("Checked on the finished answer: uniqueItems")
    page.select_option("#example", "A meeting")
    expect(report).to_contain_text("format")
    page.fill("#schema", "{")
    expect(report).to_contain_text("not JSON")
    page.fill("#schema", json.dumps({"$ref": "#/<b>gone</b>"}))
    expect(report).to_contain_text("<b>gone")
    page.click("#send")
    expect(page.locator("#error")).to_contain_text("<b>gone")
    assert page.locator("main b").count() == 0


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_copied_curl_command_runs_and_holds_no_key(page):
    page.fill("#prompt", 'It\'s $(false) a \\ "hero"\n!')
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied.")
    command = page.evaluate("navigator.clipboard.readText()")
    reply = subprocess.check_output(["sh", "-c", command], env={**os.environ, "THINKGATE_API_KEY": KEY})
    assert KEY not in command and json.loads(reply)["choices"][0]["message"]["content"] == ANSWER
