"""Gets an image's file from its URL. No host is contacted and no path is opened unless the operator has named it."""

from __future__ import annotations

import base64
import time
from pathlib import Path
from urllib.parse import unquote, urlsplit

import httpx

from thinkgate.server.settings import ImageSettings

_FETCH_SECONDS = 20.0  # For all the images of a request.
_MAX_REDIRECTS = 5
_USE_DATA = "send the image itself, as a base64 data URL"


class ImageError(Exception):
    """The message completes "The image at messages[0].content[1] ..."."""


class ImageSources:
    """Reads the images of one request. Those that are not in its body share a limit on bytes, and one on time."""

    def __init__(self, settings: ImageSettings, max_bytes: int) -> None:
        self._settings, self._max_bytes = settings, max_bytes
        self._bytes_left, self._seconds_left = max_bytes, _FETCH_SECONDS

    def read(self, url: str) -> bytes:
        scheme = url[:8].partition(":")[0].lower()
        if scheme == "data":
            return _from_data_url(url)
        if scheme == "file":
            return self._open(url)
        if scheme not in ("http", "https"):
            raise ImageError(f"has {url!r:.60} for a URL; {_USE_DATA}")
        deadline = time.monotonic() + self._seconds_left
        try:
            return self._fetch(httpx.URL(url), deadline)
        except httpx.TimeoutException:
            raise ImageError(f"did not arrive in {_FETCH_SECONDS:g} s") from None
        except (httpx.HTTPError, httpx.InvalidURL, ValueError) as error:
            raise ImageError(f"could not be fetched ({error})") from None
        finally:
            self._seconds_left = deadline - time.monotonic()

    def _fetch(self, url: httpx.URL, deadline: float) -> bytes:
        for redirects in range(_MAX_REDIRECTS + 1):
            if url.scheme not in ("http", "https") or url.host not in self._settings.allowed_domains:
                raise ImageError(
                    f"{'redirects to' if redirects else 'is on'} the host {url.host!r}, which is not in this "
                    f"server's --allowed-media-domains; {_USE_DATA}"
                )
            # The bytes are taken as they come, so that no small reply can unpack into a large one.
            headers = {"accept-encoding": "identity"}
            with httpx.stream("GET", url, headers=headers, timeout=_seconds_to(deadline)) as response:
                if response.next_request:
                    url = response.next_request.url
                    continue
                if not response.is_success:
                    raise ImageError(f"could not be fetched (HTTP {response.status_code})")
                data = bytearray()
                for chunk in response.iter_raw():
                    _seconds_to(deadline)
                    data += self._counted(chunk)
                return bytes(data)
        raise ImageError(f"redirects more than {_MAX_REDIRECTS} times")

    def _open(self, url: str) -> bytes:
        if (folder := self._settings.allowed_folder) is None:
            raise ImageError(f"is a path, and this server has no --allowed-local-media-path; {_USE_DATA}")
        try:
            parts = urlsplit(url)
            path = Path(unquote(parts.path)).resolve()
            if parts.netloc not in ("", "localhost") or not path.is_relative_to(folder):
                raise ImageError("is outside this server's --allowed-local-media-path")
            if not path.is_file():
                raise ImageError("is not a file that exists")
            with path.open("rb") as file:
                return self._counted(file.read(max(self._bytes_left, 0) + 1))
        except (OSError, ValueError, RuntimeError) as error:
            raise ImageError(f"cannot be opened ({getattr(error, 'strerror', 'not a path')})") from None

    def _counted(self, data: bytes) -> bytes:
        self._bytes_left -= len(data)
        if self._bytes_left < 0:
            raise ImageError(f"takes the request's images past {self._max_bytes} bytes (--max-body-bytes)")
        return data


def _from_data_url(url: str) -> bytes:
    """The stated media type is ignored, since clients often give the wrong one."""
    header, _, payload = url.partition(",")
    if not header.lower().endswith(";base64"):
        raise ImageError(f"is a data URL that is not marked as base64; {_USE_DATA}")
    try:
        # This takes both alphabets, line breaks and missing padding.
        return base64.urlsafe_b64decode(payload + "==")
    except ValueError:
        raise ImageError("is not valid base64") from None


def _seconds_to(deadline: float) -> float:
    if (seconds := deadline - time.monotonic()) <= 0:
        raise httpx.TimeoutException("")
    return seconds
