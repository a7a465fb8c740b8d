"""A server on a free local port, for the benchmarks of models and heads."""

import json
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress

import httpx


@contextmanager
def serving(model, *flags, speculative=None):
    """Yields the server's URL once it is ready, and stops it afterwards."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "thinkgate.server", "serve", str(model), "--port", str(port), *flags]
    command += [
        "--disable-log-requests",
        *(["--speculative-config", json.dumps(speculative)] if speculative else []),
    ]
    with subprocess.Popen(command) as server:
        try:
            url = f"http://127.0.0.1:{port}"
            while not _ready(url):
                if server.poll() is not None:
                    sys.exit("The server did not start.")
                time.sleep(0.5)
            yield url
        finally:
            server.terminate()


def _ready(url):
    with suppress(httpx.TransportError):
        return httpx.get(f"{url}/health").is_success
    return False
