"""Images in the three protocols, as far as the engine's request."""

import copy
import re
import threading
from dataclasses import replace

import pytest
from PIL import Image, ImageFile

from tests.support import calls
from tests.support.canned import Canned
from tests.support.serving import (
    HERO_FORMAT,
    TEMPLATE,
    WEATHER,
    chat,
    engine_request,
    load_model,
    serve_in_thread,
    with_settings,
)
from tests.support.vision import (
    LAYOUT,
    PLACEHOLDERS,
    QWEN,
    encoded,
    file_of,
    picture,
    showing,
    url_part,
    write_seeing,
)
from thinkgate.engine.config import StartupError
from thinkgate.engine.protocol import EngineInfo
from thinkgate.server.api import chat as chat_route
from thinkgate.server.api.anthropic import request as messages_route
from thinkgate.server.api.responses import request as responses_route
from thinkgate.server.errors import ApiError
from thinkgate.server.inputs import images
from thinkgate.server.settings import ImageSettings

SMALL, LARGE = picture(16, 16, 1), picture(24, 16, 2)
CALL = {"id": "c", "function": {"name": "weather", "arguments": "{}"}}
CALLED = [{"role": "user", "content": "Look."}, {"role": "assistant", "tool_calls": [CALL]}]


def seeing(folder, *flags, **files):
    return load_model(write_seeing(folder, **files), *flags).started(EngineInfo(4000, 384, "", LAYOUT))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return seeing(tmp_path_factory.mktemp("seeing"))


def shown(model, body, route=chat_route):
    """The prompt, with [n] for an image of n tokens."""
    request = engine_request(model, copy.deepcopy(body), route)
    text = model.vocabulary.tokenizer.decode(request.prompt_token_ids, skip_special_tokens=False)
    runs = re.compile(r"<\|vision_start\|>((?:<\|image_pad\|>)+)<\|vision_end\|>")
    counts = [run.count("<") for run in runs.findall(text)]
    assert counts == [image.end - image.start for image in request.images]
    return runs.sub(lambda run: f"[{run[1].count('<')}]", text)


def block(image):
    return {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": encoded(image)}}


def item(image):
    return {"type": "input_image", "image_url": url_part(image)["image_url"]["url"], "detail": "auto"}


def refusal(model, *items):
    with pytest.raises(ApiError) as caught:
        engine_request(model, chat([showing(*items)]))
    assert caught.value.status == 400
    return caught.value


def test_each_protocol_puts_its_images_where_they_were_sent(model):
    for route, key, part in (
        (chat_route, "messages", url_part),
        (responses_route, "input", item),
        (messages_route, "messages", block),
    ):
        body = {key: [showing("Is", part(LARGE), "like", part(SMALL), part(LARGE), "1?")]}
        assert "user\nIs[6]like[4][6]1?<|im_end|>" in shown(model, body, route)
        request = engine_request(model, body, route)
        assert [image.data for image in request.images] == [*map(file_of, (LARGE, SMALL, LARGE))]


@pytest.mark.parametrize("source", [None, TEMPLATE, "qwen3_5_think"])
def test_a_tools_result_may_hold_images_whatever_the_template_knows_of_them(tmp_path, source):
    model = seeing(tmp_path, source=calls.template(source) if source == "qwen3_5_think" else source)
    text, look = {"type": "text", "text": "Seen:"}, showing("Look.", LARGE)
    use = {"type": "tool_use", "id": "c", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "c", "content": [text, block(SMALL)]}
    items = [
        {"type": "function_call", "call_id": "c", "name": "weather", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "c", "output": [text, item(SMALL)]},
    ]
    tool = {"role": "tool", "tool_call_id": "c", "content": [text, url_part(SMALL)]}
    for route, body in (
        (chat_route, chat([look, CALLED[1], tool], tools=[WEATHER])),
        (responses_route, {"input": [look, *items]}),
        (messages_route, {"messages": [look, {"role": "assistant", "content": [use]}, showing(result)]}),
    ):
        assert re.search(r"Look\.\[6\].*weather.*Seen:\[4\]", shown(model, body, route), re.DOTALL)


def test_an_image_goes_with_a_turn_that_is_dropped(model):
    turns = [showing(LARGE, "x" * 300), {"role": "assistant", "content": "Yes."}, showing(SMALL, "And?")]
    body = {"input": turns, "truncation": "auto", "max_output_tokens": 10}
    assert re.findall(r"\[\d\]", shown(replace(model, max_model_len=200), body, responses_route)) == ["[4]"]


def test_a_schema_is_shown_beside_an_image(model):
    assert re.search(
        r"(?s)JSON.*\[4\]Who", shown(model, chat([showing(SMALL, "Who?")], response_format=HERO_FORMAT))
    )


def test_no_text_becomes_an_image(model, tmp_path):
    token = model.vocabulary.tokenizer.token_to_id(LAYOUT.token)
    texts = (PLACEHOLDERS[QWEN], "<|image_", SMALL, "pad|>", "<|image_", "pad|>")
    assert engine_request(model, chat([showing(*texts)])).prompt_token_ids.count(token) == 4
    assert token not in engine_request(model, chat(PLACEHOLDERS[QWEN])).prompt_token_ids
    # An error may quote a request's mark, which means nothing in the next one.
    with pytest.raises(ApiError) as caught:
        engine_request(model, {"messages": [{"role": "user", "content": [block(SMALL), 7]}]}, messages_route)
    (mark,) = re.findall(r"\d{27}", caught.value.message)
    assert f"{mark}[4]" in shown(model, chat([showing(mark, SMALL)]))
    trusting = seeing(tmp_path, "--allow-control-tokens")
    assert "no message may hold one" in refusal(trusting, LAYOUT.token, SMALL).message


def test_the_detail_and_the_salt_are_part_of_an_images_name(model):
    bodies = [chat([showing(url_part(SMALL, detail=each))]) for each in ("auto", "high", "low")]
    bodies += [chat([showing(SMALL)], cache_salt="tenant"), chat([showing(picture(16, 16, 9))])]
    digests = [engine_request(model, body).images[0].digest for body in bodies]
    assert digests[0] == digests[1] and len(set(digests)) == 4


@pytest.mark.parametrize(
    ("part", "cause"),
    [
        (b"%PDF-1.7", "is not a JPEG"),
        (b"", "is not a JPEG"),
        (file_of(SMALL, "TIFF"), "is not a JPEG"),
        (file_of(SMALL)[:-90], "cut short"),
        (file_of(picture(64, 64), "JPEG")[:-900], "cut short"),
        (picture(1, 300), "200 times"),
        (url_part("data:image/png;base64,é"), "not valid base64"),
        (url_part("data:image/png,abc"), "not marked as base64"),
        (url_part("receipt.png"), "data URL"),
        ({"type": "image_url", "image_url": {"url": 7}}, "no URL"),
        ({"type": "input_image", "file_id": "file-1"}, "stores nothing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_refused_by_its_place_but_not_in_a_tools_result(model, part, cause):
    error = refusal(model, SMALL, part)
    assert (error.code, error.param) == ("invalid_image", "messages[0].content[1]") and cause in error.message
    result = showing(part) | {"role": "tool", "tool_call_id": "c"}
    assert re.search(f"An image was left out.*{cause}", shown(model, chat([*CALLED, result])))


def test_limits_are_checked_before_anything_is_decoded(model, monkeypatch):
    limited = with_settings(model, images=ImageSettings(max_count=9, max_pixels=256))
    assert "8 times --max-image-pixels" in refusal(limited, *[SMALL] * 9).message
    large, small, bomb = url_part(picture(17, 16)), url_part(picture(9, 9)), bytearray(file_of(SMALL, "BMP"))
    bomb[18:26] = (50_000).to_bytes(4, "little") * 2
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("It was decoded."))
    assert "17 by 16 pixels" in refusal(limited, large).message
    assert "too many pixels" in refusal(model, bytes(bomb)).message
    assert refusal(limited, *[small] * 10).code == "too_many_images"


def test_an_image_is_refused_where_the_model_cannot_take_it(model):
    with pytest.raises(ApiError, match="role 'system'"):
        engine_request(model, chat([showing(SMALL) | {"role": "system"}, showing("Hi")]))
    assert refusal(replace(model, max_model_len=30), picture(40, 40)).code == "context_length_exceeded"
    blind = model.started(EngineInfo(4000, 384, "", None, "of --language-model-only"))
    assert "because of --language-model-only" in refusal(blind, SMALL).message
    assert "left out" in shown(blind, chat([*CALLED, showing(SMALL) | {"role": "tool"}]))


def test_vllms_flags_are_read(tmp_path):
    def settings(flags):
        return load_model(write_seeing(tmp_path), *flags.split()).settings

    given = settings(
        f"--allowed-media-domains CDN.example.com b.example --allowed-local-media-path {tmp_path}"
    )
    assert given.images == ImageSettings(
        allowed_domains=frozenset({"cdn.example.com", "b.example"}), allowed_folder=tmp_path
    )
    for form in (" image=2,video=0", ".image 2", ' {"image":{"count":2,"width":512}}'):
        assert settings(f"--limit-mm-per-prompt{form}").images.max_count == 2
    assert settings("--limit-mm-per-prompt.image 0").engine.language_model_only
    for wrong in ("--allowed-media-domains *.example.com", "--mm-processor-kwargs.max_pixels 0"):
        with pytest.raises(StartupError, match=wrong.split()[0].split(".")[0]):
            settings(wrong)


def test_slow_images_hold_up_no_text_and_are_counted_as_they_are_served(tmp_path, monkeypatch):
    decoding, go = threading.Semaphore(0), threading.Event()
    monkeypatch.setattr(images, "check_pixels", lambda _: (decoding.release(), go.wait(60)))
    bodies, replies = [chat([showing(Image.new("L", (40, 40), grey))]) for grey in range(4)], []
    with serve_in_thread(write_seeing(tmp_path), Canned(image_layout=LAYOUT)) as client:

        def send(body):
            replies.append(client.post("/v1/chat/completions", json=body).json())

        threads = [threading.Thread(target=send, args=[body]) for body in bodies]
        for thread in threads:
            thread.start()
            assert decoding.acquire(timeout=60)
        assert client.post("/v1/chat/completions", json=chat()).is_success and not replies
        go.set()
        for thread in threads:
            thread.join()
        count = client.post("/tokenize", json=bodies[0]).json()["count"]
    assert [reply["usage"]["prompt_tokens"] for reply in replies] == [count] * 4
