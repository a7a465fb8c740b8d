"""Which hosts and paths an image may come from. Every host here is a mock on the loopback address."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from thinkgate.server.inputs import image_sources
from thinkgate.server.inputs.image_sources import ImageError, ImageSources
from thinkgate.server.settings import ImageSettings


class Host(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        port = self.server.server_port
        moves = {"/moved": "/image", "/loop": "/loop", "/away": f"http://localhost:{port}/image"}
        self.send_response(302 if self.path in moves else 404 if self.path == "/missing" else 200)
        self.send_header("location", moves.get(self.path, ""))
        self.end_headers()
        time.sleep(0.5 * (self.path == "/slow"))
        self.wfile.write(b"x" * 40)

    def log_message(self, *_):
        pass


@pytest.fixture
def host(monkeypatch):
    monkeypatch.setenv("no_proxy", "*")
    with ThreadingHTTPServer(("127.0.0.1", 0), Host) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def sources(*domains, folder=None):
    return ImageSources(ImageSettings(allowed_domains=frozenset(domains), allowed_folder=folder), 100)


def test_by_default_no_host_is_asked_and_no_file_is_opened(host, tmp_path):
    (tmp_path / "image").write_bytes(b"x")
    for url, cause in (
        (f"{host.url}/image", "--allowed-media-domains"),
        ((tmp_path / "image").as_uri(), "--allowed-local-media-path"),
        (str(tmp_path / "image"), "data URL"),
    ):
        with pytest.raises(ImageError, match=cause):
            sources().read(url)
    assert not host.asked


def test_redirects_are_held_to_the_list(host):
    assert sources("127.0.0.1").read(f"{host.url}/moved") == b"x" * 40
    host.asked.clear()
    with pytest.raises(ImageError, match="redirects to the host 'localhost'"):
        sources("127.0.0.1").read(f"{host.url}/away")
    with pytest.raises(ImageError, match="is on the host 'localhost'"):
        sources("127.0.0.1").read(f"http://127.0.0.1@localhost:{host.server_port}/image")
    assert host.asked == ["/away"]
    for path, cause in (("/loop", "more than 5 times"), ("/missing", "HTTP 404")):
        with pytest.raises(ImageError, match=cause):
            sources("127.0.0.1").read(host.url + path)


def test_a_requests_fetches_share_their_bytes_and_their_time(host, monkeypatch):
    shared = sources("127.0.0.1")
    assert shared.read(f"{host.url}/image") == shared.read(f"{host.url}/image")
    with pytest.raises(ImageError, match="past 100 bytes"):
        shared.read(f"{host.url}/image")
    monkeypatch.setattr(image_sources, "_FETCH_SECONDS", 0.1)
    with pytest.raises(ImageError, match="did not arrive"):
        sources("127.0.0.1").read(f"{host.url}/slow")


def test_a_path_must_end_in_the_folder(tmp_path):
    folder = tmp_path / "scans"
    folder.mkdir()
    (folder / "a ë.png").write_bytes(b"inside")
    (folder / "large").write_bytes(bytes(101))
    (tmp_path / "scans-old").write_bytes(b"outside")
    (folder / "link").symlink_to(tmp_path / "scans-old")
    assert sources(folder=folder).read((folder / "a ë.png").as_uri()) == b"inside"
    for ending, cause in (
        *(
            (each, "outside")
            for each in ("-old", "/../scans-old", "/%2E%2E/scans-old", "/link", "/../absent")
        ),
        ("/absent", "not a file"),
        ("", "not a file"),
        ("/large", "past 100 bytes"),
        ("/%00", "cannot be opened"),
    ):
        with pytest.raises(ImageError, match=cause):
            sources(folder=folder).read(folder.as_uri() + ending)


@pytest.mark.parametrize("payload", ["+/8A/w==", "-_8A_w", "+/8A\r\n/w==\n"])
def test_base64_is_read_as_clients_write_it(payload):
    assert sources().read(f"DATA:image/jpg;charset=utf-8;base64,{payload}") == b"\xfb\xff\x00\xff"
