"""The installed package's version."""

from importlib import metadata


def installed_version() -> str:
    try:
        return metadata.version("thinkgate")
    except metadata.PackageNotFoundError:
        return "(not installed)"
