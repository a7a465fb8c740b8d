import asyncio
import base64
import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from tests.support.canned import Canned
from tests.support.vision import LAYOUT, file_of, picture, write_seeing
from thinkgate.engine.images.files import decode
from thinkgate.server.llm import bodies


def test_paths_bytes_and_pillow_images_are_parts_and_a_bad_one_fails_alone(load, tmp_path):
    image = picture(40, 40)
    image.save(tmp_path / "a.png")
    parts = (tmp_path / "a.png", file_of(image), image, "a.png", tmp_path / "absent.png", b"text")
    with load(Canned(image_layout=LAYOUT), write_seeing(tmp_path / "model")) as llm:
        replies = llm.chat([[{"role": "user", "content": [part]}] for part in parts], progress=False)
    path, data, pillow, text = (reply.raw["usage"]["prompt_tokens"] for reply in replies[:4])
    assert path == data == pillow == text - len("a.png") + 25 + 2
    assert [reply.error.code for reply in replies[4:]] == ["invalid_image"] * 2


def test_the_error_for_a_path_to_a_document_says_how_to_send_it(load, tmp_path):
    text, pdf = tmp_path / "a.txt", tmp_path / "a.pdf"
    text.write_text("Invoice A-7")
    pdf.write_bytes(b"%PDF-1.7\0")
    conversations = [text, *([{"role": "user", "content": [path]}] for path in (text, pdf))]
    with load(Canned(image_layout=LAYOUT), write_seeing(tmp_path / "model")) as llm:
        alone, as_text, as_pdf = (str(reply.error) for reply in llm.chat(conversations, progress=False))
    assert "read_text()" in alone
    assert "a text file" in as_text and "a.txt" in as_text
    assert "a PDF" in as_pdf and "a.pdf" in as_pdf


@pytest.mark.parametrize("mode", ["RGB", "CMYK"])
def test_a_pillow_image_is_seen_as_its_file_would_be(tmp_path, mode):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture(12, 7).convert(mode).save(tmp_path / "a.jpg", exif=exif)
    with Image.open(tmp_path / "a.jpg") as image:
        sent = base64.b64decode(bodies.image_part(image)["image_url"].partition(",")[2])
    assert np.array_equal(decode(sent), decode((tmp_path / "a.jpg").read_bytes()))


def test_images_are_read_only_while_open_requests_leave_room(monkeypatch):
    monkeypatch.setattr(bodies, "_MAX_OPEN_BYTES", 2000)

    async def scenario():
        writer, read, leave = bodies.Bodies(), asyncio.Queue(), asyncio.Event()

        async def request(body):
            async with writer.written(body) as text:
                read.put_nowait((json.loads(text)["name"], leave.is_set()))
                await leave.wait()

        tasks = [asyncio.create_task(request({"name": name, "image": bytes(1000)})) for name in "abc"]
        order = [await read.get(), await read.get()]
        tasks.append(asyncio.create_task(request({"name": "text"})))
        await asyncio.sleep(0.05)
        leave.set()
        await asyncio.gather(*tasks)
        return [*order, await read.get(), await read.get()]

    assert asyncio.run(scenario()) == [("a", False), ("b", False), ("text", False), ("c", True)]
