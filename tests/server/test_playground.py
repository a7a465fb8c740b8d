import json
import os
import shutil
import subprocess

import pytest

from tests.support.scripted import Recital
from tests.support.serving import serve_in_thread, write_model
from tests.support.vision import file_of, picture, showing

CHROMIUM = os.environ.get("CHROMIUM") or shutil.which("chromium") or shutil.which("chromium-browser")
pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium: apt install chromium, or set CHROMIUM")
playwright = pytest.importorskip("playwright.sync_api")
expect = playwright.expect

KEY = "open-sesame"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
ANSWER = json.dumps({"name": MARKUP, "age": 7, "role": "mage"})
REPLIES = (
    ("ponder", "<think>" + " ".join(map(str, range(300)))),
    ("silent", "<think>Hm.</think>"),
    ("", f"<think>Zoë 🦊 {MARKUP}</think>\n\n{ANSWER}"),
)


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    flags = ("--api-key", KEY, "--draft", "scripted", "--speculative-config.adaptive", "false")
    with serve_in_thread(write_model(tmp_path_factory.mktemp("model")), Recital(REPLIES), *flags) as client:
        yield str(client.base_url).rstrip("/")


@pytest.fixture(scope="module")
def tab(server):
    """One for all tests, since each costs a process. It lists errors, dialogs and requests to elsewhere."""
    expect.set_options(timeout=60_000)
    with playwright.sync_playwright() as driver:
        # No name resolves, so that the browser calls nothing but our server.
        offline = ["--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1", "--no-proxy-server"]
        browser = driver.chromium.launch(executable_path=CHROMIUM, args=[*offline, "--disable-gpu"])
        page, trouble = browser.new_page(permissions=["clipboard-read", "clipboard-write"]), []
        page.on("pageerror", lambda error: trouble.append(error))
        page.on("dialog", lambda dialog: (trouble.append(dialog.message), dialog.dismiss()))
        page.on(
            "request",
            lambda request: request.url.startswith((server, "data:")) or trouble.append(request.url),
        )
        yield page, trouble


@pytest.fixture
def page(server, tab):
    """A fresh playground, with its key entered."""
    page, trouble = tab
    page.set_viewport_size({"width": 900, "height": 760})
    page.goto(server)
    expect(page.locator("#problem")).to_contain_text("needs an API key")
    page.fill("#key", KEY)
    page.press("#key", "Enter")
    expect(page.locator("#model")).to_have_text("acme/tiny")
    expect(page.locator("#problem")).to_be_hidden()
    page.fill("#temperature", "0")
    page.uncheck("#shown")
    yield page
    page.evaluate("sessionStorage.clear()")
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
    expect(page.locator("#send")).to_be_focused()
    schema = page.input_value("#schema")
    for typed, verdict in (("{}", "for an earlier schema"), (schema, "valid")):
        page.fill("#schema", typed)
        expect(page.locator("#validity")).to_have_text(verdict)


def test_an_image_is_sent_and_copied_until_it_is_removed(page):
    image = picture(300, 300)  # It is too long for a command's argument.
    page.set_input_files("#files", {"name": MARKUP, "mimeType": "image/png", "buffer": file_of(image)})
    expect(page.locator("#images img")).to_have_js_property("naturalWidth", 300)
    with page.expect_request("**/chat/completions") as sent:
        page.click("#send")
    assert sent.value.post_data_json["messages"] == [showing(image, page.input_value("#prompt"))]
    expect(page.locator("#error")).to_contain_text("reads text alone")
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied.")
    if shutil.which("curl"):
        command = page.evaluate("navigator.clipboard.readText()")
        environment = {**os.environ, "THINKGATE_API_KEY": KEY}
        assert "reads text alone" in subprocess.check_output("sh", input=command, env=environment, text=True)
    page.click("#images button")
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("valid")


def test_an_overruled_value_is_marked_and_named_as_text(page):
    texts = ['{"a/b"', ": [", '"]"', ", {", '"c"', ": ", '"15', '03"', "}], ", '"c"', ": ", "1", "}"]
    choice = {
        "delta": {"content": "".join(texts)},
        "token_details": [{"id": 0, "text": text, "phase": "answer", "origin": "target"} for text in texts],
        "finish_reason": "stop",
        "second_thoughts": 1,
        "overruled": [{"path": "/a~1b/1/c", "wanted": MARKUP, "call": None}],
    }
    page.evaluate("(choice) => { const t = new Transcript('{}'); t.add(choice); t.end(); }", choice)
    assert page.locator("#answer .overruled").all_text_contents() == ['"15', '03"']
    assert MARKUP in page.text_content("#overruled") and page.locator("main img").count() == 0
    assert "Thought again" in page.text_content("#boundary")
    assert page.text_content("#validity") == "valid, but overruled"


def test_a_budget_cuts_reasoning_and_a_limit_cuts_the_answer(page):
    page.fill("#prompt", "ponder")
    page.fill("#budget", "5")
    page.fill("#limit", "14")
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("cut at the token limit")
    expect(page.locator("#boundary")).to_contain_text(
        "The budget cut reasoning after 7 tokens, markers included."
    )
    page.fill("#budget", "")
    page.fill("#limit", "24")
    page.click("#send")
    expect(page.locator("#boundary")).to_contain_text("The tokens kept for the answer cut reasoning")
    page.fill("#limit", "200")
    page.click("#send")
    expect(page.locator("#reasoning .server").last).to_be_visible()
    expect(page.locator("#send")).to_have_attribute("aria-disabled", "false")
    assert not page.locator("#reasoning .forced").count()


def test_an_empty_answer_is_not_shown_as_a_success(page):
    page.select_option("#example", "Free text")
    page.fill("#prompt", "silent")
    page.click("#send")
    expect(page.locator("#validity.bad")).to_have_text("empty")
    expect(page.locator("#boundary")).to_contain_text("The model ended its reasoning")


def test_an_answer_that_is_held_back_is_not_called_thinking(page):
    page.select_option("#example", "A support ticket")
    expect(page.locator("#report")).to_contain_text("uniqueItems")
    states = page.evaluate("""() => {
        const transcript = new Transcript(responseFormat());
        return [["<think>", ""], ["Hm.", "Hm."], ["\\n", ""], ["</think>", ""]].map(([text, reasoning]) => {
            transcript.add({delta: {reasoning}, token_details: [{id: 0, text, phase: "reasoning", origin: "target"}]});
            return $("validity").textContent;
        });
    }""")
    assert states == ["waiting", "thinking", "thinking", "held back until it is checked"]


def test_a_schema_constrains_the_answer_in_every_form_that_people_paste(page):
    named = {"name": "n", "strict": True, "schema": {"const": 10**20 + 1}}
    whole = {"type": "json_schema", "json_schema": named}
    page.fill("#budget", "0")
    flat = [{"type": kind, **named} for kind in ("json_schema", "json_object")]
    for form in (named["schema"], named, whole, *flat, {"response_format": whole}):
        page.fill("#schema", json.dumps(form, indent=1))
        page.click("#send")
        expect(page.locator("#validity")).to_have_text("valid, but overruled")
        assert page.text_content("#answer").strip() == str(10**20 + 1)
        expect(page.locator("#report")).to_contain_text("Enforced while writing: const at #")
    page.fill("#schema", '{"tpye": "integer"}')
    page.click("#send")
    expect(page.locator("#report")).to_contain_text("constrains nothing")
    expect(page.locator("#validity")).to_have_text("JSON, of any shape")


def test_the_report_says_where_each_keyword_is(page):
    formats = {name: {"type": "string", "format": name} for name in ("date", "colour")}
    page.fill("#schema", json.dumps({"properties": formats}))
    expect(page.locator("#report li", has_text="Only annotations")).to_contain_text(
        "format at #/properties/colour"
    )
    assert "format at #/properties/date" in page.locator("#report li", has_text="Enforced").text_content()


def test_what_was_typed_outlives_an_example_and_a_reload(page):
    typed = {"#prompt": "Mine.", "#schema": "{unfinished", "#budget": "7"}
    for field, text in typed.items():
        page.fill(field, text)
    page.select_option("#example", "A meeting")
    page.fill("#prompt", "Also mine.")
    page.reload()
    assert page.input_value("#prompt") == "Also mine." and KEY not in page.evaluate(
        "JSON.stringify(sessionStorage)"
    )
    page.select_option("#example", label="A hero (edited)")
    assert {field: page.input_value(field) for field in typed} == typed
    page.click("#reset")
    assert page.input_value("#prompt").startswith("Create a hero")


def test_on_a_phone_the_result_and_a_refused_key_come_into_view(page):
    page.set_viewport_size({"width": 360, "height": 640})
    page.route("**/v1/chat/completions", lambda route: None)
    page.click("#send")
    expect(page.locator("#stop")).to_be_in_viewport()
    page.click("#stop")
    expect(page.locator("#validity")).to_have_text("stopped")
    page.unroute_all()
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("valid")
    expect(page.locator("#answer")).to_be_in_viewport()
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    page.fill("#key", "wröng 🦊")
    page.click("#send")
    expect(page.locator("#problem")).to_have_text("The server refused this API key.")
    expect(page.locator("#problem")).to_be_in_viewport()
    expect(page.locator("#key")).to_be_in_viewport()


def test_the_page_outlives_a_restart_under_another_model_name(page):
    page.route("**/v1/**", lambda route: route.abort())
    page.click("#send")
    expect(page.locator("#problem")).to_contain_text("The server cannot be reached")
    page.route("**/v1/models", lambda route: route.fulfill(json={"data": [{"id": "before-the-restart"}]}))
    page.route("**/v1/schemas/check", lambda route: route.continue_())
    expect(page.locator("#model")).to_have_text("before-the-restart")
    expect(page.locator("#problem")).to_be_hidden()
    page.unroute_all()
    page.click("#send")
    expect(page.locator("#validity")).to_have_text("valid")
    assert page.text_content("#model") == "acme/tiny"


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
    page.fill("#schema", "{}")
    expect(page.locator("#error")).to_be_hidden()


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_copied_curl_command_runs_and_holds_no_key(page):
    page.fill("#prompt", 'It\'s $(false) a \\ "hero"\n!')
    page.click("#copy")
    expect(page.locator("#copied")).to_have_text("Copied.")
    command = page.evaluate("navigator.clipboard.readText()")
    reply = subprocess.check_output(["sh", "-c", command], env={**os.environ, "THINKGATE_API_KEY": KEY})
    assert KEY not in command and json.loads(reply)["choices"][0]["message"]["content"] == ANSWER
