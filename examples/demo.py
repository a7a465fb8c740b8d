"""Serve a small model with its draft, send one request, show the reasoning and the JSON, and stop.

Another model may be named, and then drafts for itself: `make demo MODEL=HuggingFaceTB/SmolLM3-3B`.
"""

import json
import socket
import subprocess
import sys
import time
from contextlib import suppress

import httpx
import jsonschema

MODEL, DRAFT = "HuggingFaceTB/SmolLM2-360M-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = (
    "Ada Lovelace was born in London in 1815 and died in 1852. Who is this, and where and when was she born?"
)
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "city": {"type": "string", "maxLength": 40},
        "year": {"type": "integer", "minimum": 0, "maximum": 2100},
    },
    "required": ["name", "city", "year"],
    "additionalProperties": False,
}


def wait_until_ready(client, server):
    while server.poll() is None:
        with suppress(httpx.TransportError):
            if client.get("/health").is_success:
                return
        time.sleep(0.25)
    sys.exit("The server did not start.")


def ask(client):
    body = {
        "messages": [{"role": "user", "content": QUESTION}],
        "response_format": {"type": "json_schema", "json_schema": {"name": "person", "schema": SCHEMA}},
        # A reasoning model then knows what it is thinking towards. The small one would only copy the schema.
        "show_schema": bool(sys.argv[1:]),
        "temperature": 0,
        "max_tokens": 300,
    }
    message = (
        client.post("/v1/chat/completions", json=body).raise_for_status().json()["choices"][0]["message"]
    )
    jsonschema.validate(json.loads(message["content"]), SCHEMA)
    print(f"\nQuestion:\n{QUESTION}\n\nReasoning:\n{(message['reasoning'] or '').strip()}")
    print(f"\nAnswer, valid against its schema:\n{message['content']}\n")


def main():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    small = [MODEL, "--draft", DRAFT, "--reasoning-parser", "think", "--max-model-len", "2048"]
    words = ["serve", *([*sys.argv[1:], "--draft", "self"] if sys.argv[1:] else small), "--port", str(port)]
    print("thinkgate", *words, flush=True)
    with (
        subprocess.Popen([sys.executable, "-m", "thinkgate.server", *words]) as server,
        httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600, trust_env=False) as client,
    ):
        try:
            wait_until_ready(client, server)
            ask(client)
        finally:
            server.terminate()


if __name__ == "__main__":
    main()
