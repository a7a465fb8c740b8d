"""A client that says only what a test tells it to."""

import json
import socket

import httpx


def connect(url, data):
    connection = socket.create_connection(("127.0.0.1", httpx.URL(url).port), 60)
    connection.sendall(data)
    return connection


def last_response(connection):
    """The status and the error code of what the server sent last before it closed the connection."""
    head, _, body = connection.makefile("rb").read().rpartition(b"HTTP/1.1 ")[2].partition(b"\r\n\r\n")
    return (int(head[:3]), json.loads(body).get("error", {}).get("code")) if head else None
