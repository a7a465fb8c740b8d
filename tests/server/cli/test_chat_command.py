import io
import json
from functools import partial

import pytest

from tests.support.canned import Canned
from tests.support.serving import HERO
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.server.cli import main, terminal


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*words, piped=None, typed=""):
        stdin = io.TextIOWrapper(io.BytesIO(typed.encode() if piped is None else piped))
        stdin.isatty = lambda: piped is None
        monkeypatch.setattr("sys.stdin", stdin)
        return main.main(["chat", *map(str, words)]), *capsys.readouterr()

    return run


def test_piped_input_is_one_message_and_standard_output_is_the_answer_alone(run, reciting, tmp_path):
    (tmp_path / "hero.json").write_text(json.dumps(HERO), "utf-8-sig")
    words = ("--url", reciting.base_url, "--schema", tmp_path / "hero.json", "--temperature", 0)
    status, out, err = run(*words, piped="A hero.\r\n".encode("utf-8-sig"))
    assert (status, json.loads(out), err.strip()) == (0, {"name": "Zoë 🦊", "age": 7}, "A fox 🦊.")
    status, _, err = run(*words, "--max-tokens", 9, "--quick", "A hero.")
    assert status == 1 and "was cut" in err
    assert "not UTF-8" in run(*words, piped=b"\xff")[2]


def test_a_conversation_keeps_its_turns_but_not_one_that_failed(run, reciting, monkeypatch):
    def recording(client, body, on_chunk):
        sent.append([message["content"][:3] for message in body["messages"]])
        return send(client, body, on_chunk)

    sent, send = [], terminal._send_to_server
    monkeypatch.setattr(terminal, "_send_to_server", recording)
    typed = f"Go.\n{'x' * 700}\n\nOn.\n/clear\nNew\n"
    status, _, err = run("--url", reciting.base_url, "--system-prompt", "Hi.", typed=typed)
    assert status == 0 and "too long" in err
    assert sent[2:] == [["Hi.", "Go.", "One", "On."], ["Hi.", "New"]]


def test_an_image_goes_with_the_first_message(run, reciting, monkeypatch, tmp_path):
    def recording(client, body, on_chunk):
        sent.append([message["content"] for message in body["messages"][::2]])
        return {"finish_reason": "stop"}

    sent, words = [], ("--url", reciting.base_url, "--image", tmp_path / "a.png")
    assert "Cannot read --image" in run(*words, "--quick", "What?")[2]
    (tmp_path / "a.png").write_bytes(b"abc")
    monkeypatch.setattr(terminal, "_send_to_server", recording)
    run(*words, typed="What?\nWhy?\n")
    first = [{"type": "image_url", "image_url": "data:;base64,YWJj"}, {"type": "text", "text": "What?"}]
    assert sent == [[first], [first, "Why?"]]


def test_a_named_model_is_loaded(run, folder, monkeypatch):
    engine = partial(AsyncEngine, build=Canned())
    monkeypatch.setattr(terminal, "Service", partial(terminal.Service, make_engine=engine))
    monkeypatch.setattr(terminal, "start_logging", lambda level: None)
    assert run(folder, "--max-model-len", 99, "--quick", "Hi.")[:2] == (0, "Hello there.\n")


def test_a_models_text_cannot_command_the_terminal():
    screen = io.StringIO()
    screen.isatty = lambda: True
    terminal._write(screen, "a\x1b]0;title\x07\r\x9bb\n")
    assert screen.getvalue() == "a]0;titleb\n"
