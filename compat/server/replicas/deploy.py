"""Keeps Ray Serve configs that name `server.replicas.deploy:build` working."""

from thinkgate.server.replicas.deploy import build

__all__ = ["build"]
