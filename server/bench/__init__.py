"""`thinkgate bench`: measures any OpenAI-compatible server, at several numbers of clients."""

from thinkgate.server.bench.command import add_parser, run

__all__ = ["add_parser", "run"]
