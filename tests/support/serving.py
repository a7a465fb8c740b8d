"""Runs the real server over the test tokenizer and an engine build of the caller's choice."""

import asyncio
import contextlib
import json
import pickle
import re
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from functools import partial
from pathlib import Path

import httpx
import uvicorn

from tests.support.tokenizer import build_tokenizer, build_vocabulary
from thinkgate.engine.async_engine import AsyncEngine
from thinkgate.server.api import chat as chat_route
from thinkgate.server.cli import serve
from thinkgate.server.http.app import create_app
from thinkgate.server.inputs.served_model import ServedModel
from thinkgate.server.options.configure import settings_from
from thinkgate.server.options.flags import parse_serve
from thinkgate.server.service import Service

ROOT = Path(__file__).parents[2]
# Short, since the test tokenizer spends a token on nearly every byte.
TEMPLATE = (
    "{% if tools %}<|im_start|>tools\n{{ tools | map(attribute='function.name') | join(' ') }}<|im_end|>{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}{{ m.content }}"
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
    "<|im_end|>{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think></think>{% endif %}{% endif %}"
)
HERO = {
    "type": "object",
    "properties": {"name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["name", "age"],
    "additionalProperties": False,
}
HERO_FORMAT = {"type": "json_schema", "json_schema": {"name": "hero", "schema": HERO}}
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": CITY}}
_CALL = '<tool_call>\n{{"name": "weather", "arguments": {{"city": "{}"}}}}\n</tool_call>'.format
REPLIES = (
    ("7 degrees", "<think>Done.</think>\n\nIt is cold."),
    ("Oslo", f"<think>Look it up.</think>\n\n{_CALL('Oslo')}\n{_CALL('Lima')}"),
    ("hero", '<think>A fox 🦊.</think>\n\n{"name": "Zoë 🦊", "age": 7}'),
    (
        "Patch",
        '<think>Edit.</think><tool_call>\n{"name": "fs__patch", "arguments": {"input": "+é\\n\\"🦊\\""}}\n</tool_call>',
    ),
    ("Quit", "<think>Well.<|im_end|>\nDone."),
    ("ponder", "<think>" + "Step the " * 400),
    ("", "<think>Say two.</think>\n\nOne, two, three.\u2028Four."),
)


def write_model(folder, template=TEMPLATE, generation=None):
    """A checkpoint with everything but weights."""
    folder.mkdir(parents=True, exist_ok=True)
    vocabulary = build_vocabulary()
    build_tokenizer().save(str(folder / "tokenizer.json"))
    special = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": "<|im_end|>",
        "bos_token": "<|im_start|>",
    }
    documents = {
        "config.json": {"vocab_size": len(vocabulary)},
        "generation_config.json": {"eos_token_id": vocabulary.end_of_turn, **(generation or {})},
        "tokenizer_config.json": special | {"chat_template": template},
    }
    for name, content in documents.items():
        (folder / name).write_text(json.dumps(content))
    return folder


def load_model(folder, *flags, max_model_len=1000):
    return replace(
        ServedModel.load(settings_from(parse_serve([str(folder), "--served-model-name", "tiny", *flags]))),
        max_model_len=max_model_len,
    )


def with_settings(model, **settings):
    return replace(model, settings=replace(model.settings, **settings))


def engine_request(model, body, route=chat_route):
    return route.prepare(body, model).processed.requests[0]


def prompt_of(model, body, route=chat_route):
    token_ids = engine_request(model, body, route).prompt_token_ids
    return b"".join(model.vocabulary.pieces[token] for token in token_ids).decode()


def chat(prompt="Count.", **fields):
    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
    return {"messages": messages, "temperature": 0, **fields}


def events(response):
    assert response.status_code == 200, response.text
    lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: ")]
    return [json.loads(line) for line in lines if line != "[DONE]"]


def metric(text, name):
    values = re.findall(rf"^thinkgate:{name}\{{.*\}} (\S+)$", text, re.MULTILINE)
    assert values, name
    return sum(map(float, values))


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "The condition never held."
        time.sleep(0.02)
    return result


@contextlib.contextmanager
def serve_in_thread(folder, build, *flags):
    """The app as another host would run it, started and stopped by its lifespan. Yields a client."""
    settings = settings_from(parse_serve([str(folder), "--served-model-name", "acme/tiny", *flags]))
    app = create_app(Service(settings, partial(AsyncEngine, build=build)))
    server = uvicorn.Server(
        uvicorn.Config(app, log_config=None, access_log=False, timeout_graceful_shutdown=1)
    )
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=lambda: asyncio.run(server.serve([listener])), daemon=True)
        thread.start()
        try:
            eventually(lambda: server.started or not thread.is_alive(), 200)
            assert server.started
            url = f"http://127.0.0.1:{listener.getsockname()[1]}"
            with httpx.Client(base_url=url, timeout=60, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            thread.join(30)


@contextlib.contextmanager
def serve_in_process(folder, build, *flags):
    """`thinkgate serve` in a process of its own, which logs to `folder`/log. Yields it and its address."""
    log = folder / "log"
    command = [sys.executable, "-m", "tests.support.serving", str(folder), "--port", "0", *flags]
    with (
        log.open("w") as sink,
        subprocess.Popen(command, stdin=subprocess.PIPE, stderr=sink, cwd=ROOT) as process,
    ):
        try:
            process.stdin.write(pickle.dumps(build))
            process.stdin.close()
            eventually(lambda: " at http://" in log.read_text() or process.poll() is not None, 400)
            assert process.poll() is None, log.read_text()
            yield process, re.search(r" at (http://\S+)", log.read_text())[1]
        finally:
            process.kill()


if __name__ == "__main__":
    sys.exit(serve.run(parse_serve(sys.argv[1:]), partial(AsyncEngine, build=pickle.load(sys.stdin.buffer))))
