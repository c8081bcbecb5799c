"""Finds the files that a manifest names, and refuses any that the export did not write."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from .digests import digest, plain_text
from .errors import UsageError
from .manifest import CONSTANTS, SUFFIX, Manifest


@dataclass(frozen=True)
class Stored:
    manifest: Manifest
    path: Path  # of the manifest

    def path_of(self, name: str) -> Path:
        """Files that were copied under a new stem, together with the manifest, are found too."""
        old, new = self.manifest.stem, self.path.name.removesuffix(SUFFIX)
        names = [new + name.removeprefix(old)] if old and name.startswith(old) else []
        paths = (self.path.parent / each for each in (*names, name))
        if not (found := next(filter(Path.is_file, paths), None)):
            raise UsageError(f"{self.path} needs {self.path.parent / name}, which is missing")
        return found

    def text(self, name: str) -> bytes:
        with self._reading(name) as path:
            content = plain_text(path.read_bytes())
        self._check(name, content)
        return content

    def checked_path(self, name: str) -> Path:
        """Of a binary file."""
        with self._reading(name) as path:
            self._check(name, np.memmap(path, mode="r") if path.stat().st_size else b"")
        return path

    def checked(self, name: str) -> Path:
        """Of any file."""
        if not name.endswith((".param", ".json")):
            return self.checked_path(name)
        self.text(name)
        return self.path_of(name)

    def constants(self) -> dict[str, np.ndarray]:
        if not (places := self.manifest.constants):
            return {}
        content = self.checked_path(self.manifest.assets[CONSTANTS]).read_bytes()
        return {
            name: np.ndarray(x["shape"], x["dtype"], content, x["offset"])
            for name, x in places.items()
        }

    @contextmanager
    def _reading(self, name: str) -> Iterator[Path]:
        try:
            yield self.path_of(name)
        except OSError as error:
            raise UsageError(f"cannot read {self.path_of(name)}: {error.strerror}") from error

    def _check(self, name: str, content: Any) -> None:
        if name in self.manifest.digests and digest(content) != self.manifest.digests[name]:
            raise UsageError(
                f"{self.path_of(name)} is damaged or edited, or is from another export than "
                f"{self.path}; copy all the files of one export together"
            )
