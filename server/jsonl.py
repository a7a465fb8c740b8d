"""JSON Lines files: those that people write, and those that a run appends to so that it can be resumed."""

from __future__ import annotations

import fcntl
import json
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any


class FileError(Exception):
    """A file cannot be used. The message names it and says why, in one sentence."""


@dataclass(frozen=True)
class Line:
    number: int
    text: str

    def parse(self) -> dict[str, Any]:
        """The line's object. A `ValueError` completes the sentence "Line N ..."."""
        try:
            self.text.encode()
            value = json.loads(self.text)
        except UnicodeError:
            raise ValueError("is not UTF-8; save the file as UTF-8") from None
        except json.JSONDecodeError as error:
            is_array = self.text.startswith("[")
            advice = (
                "turn an array into lines with jq -c '.[]'"
                if is_array
                else "write one JSON object on each line"
            )
            raise ValueError(f"is not JSON ({error.msg}, column {error.colno}); {advice}") from None
        except (ValueError, RecursionError):
            raise ValueError("is nested too deep, or has too long a number") from None
        if not isinstance(value, dict):
            raise ValueError("is not a JSON object; write one on each line")
        return value


def read_lines(path: Path) -> Iterator[Line]:
    """The lines that are not blank. Bytes that are not UTF-8 spoil only their own line."""
    with path.open(encoding="utf-8", errors="surrogateescape") as file:
        for number, text in enumerate(file, 1):
            # Files that were joined with `cat` have a byte-order mark at each seam.
            if text := text.removeprefix("\ufeff").strip():
                yield Line(number, text)


class Journal:
    """A file of records that one run at a time appends to. A kill loses at most the record being written.

    Read `recover` to its end before the first `append`. Until then the file is left as it was.
    """

    def __init__(self, path: Path, first_key: str) -> None:
        """Every record starts with `first_key`, which tells a torn record from somebody else's text."""
        self.path = path
        self._opening = f'{{"{first_key}":'.encode()
        self._offsets: list[int] = []
        if path.exists() and not path.is_file():
            raise FileError(f"{path} is not a regular file, so a run could not be resumed from it.")
        self._file = path.open("a+b")
        try:
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self._file.close()
            raise FileError(f"Another run is writing {path}; wait for it, or name another file.") from None

    def recover(self) -> Iterator[dict[str, Any]]:
        """The records of earlier runs. A last one that was torn by a kill is removed."""
        self._file.seek(0)
        line = b"\n"
        for number, line in enumerate(self._file, 1):
            if not (text := line.removeprefix(b"\xef\xbb\xbf").strip()):
                continue
            try:
                record = Line(number, text.decode()).parse()
            except ValueError:
                if line.endswith(b"\n") or not self._opening.startswith(line[: len(self._opening)]):
                    raise self.foreign(f"line {number}") from None
                self._file.truncate(self._file.tell() - len(line))
                return
            self._offsets.append(self._file.tell() - len(line))
            yield record
        if not line.endswith(b"\n"):
            self._file.write(b"\n")

    def foreign(self, what: str) -> FileError:
        return FileError(
            f"{self.path} holds {what}, which this run did not write; move it, or name another file."
        )

    def append(self, record: dict[str, Any]) -> None:
        self._offsets.append(self._file.seek(0, os.SEEK_END))
        # ASCII, since some readers of JSON Lines also split at U+2028 and the like.
        self._file.write(json.dumps(record).encode() + b"\n")
        self._file.flush()

    def line(self, index: int) -> bytes:
        """A record as it is stored. An editor may have put a byte-order mark before the first."""
        self._file.seek(self._offsets[index])
        return self._file.readline().removeprefix(b"\xef\xbb\xbf")

    def keep(self, indices: Iterable[int]) -> None:
        """Replace the file, in one step, by these of its records in this order."""
        target = self.path.resolve()
        temporary = target.with_name(f".{target.name}.new")
        temporary.unlink(missing_ok=True)
        new, offsets = temporary.open("a+b"), []
        fcntl.flock(new, fcntl.LOCK_EX)
        shutil.copymode(target, temporary)
        for index in indices:
            offsets.append(new.tell())
            new.write(self.line(index))
        new.flush()
        os.fsync(new.fileno())
        temporary.replace(target)
        self._file.close()
        self._file, self._offsets = new, offsets

    def close(self) -> None:
        self._file.close()
