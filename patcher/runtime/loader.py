"""Opens converted files. It needs numpy and ncnn, and never imports torch."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from .engine import NcnnEngine
from .errors import UsageError
from .generation import Generator
from .manifest import CONSTANTS, SUFFIX, Manifest
from .model import Loaded, NcnnModel
from .noise import Random
from .pipelines import Pipeline
from .schedule import FORWARD, GENERATE
from .stored import Stored
from .tables import Rows

_CALLERS = {FORWARD: NcnnModel, GENERATE: Generator}  # what a user gets, by the method's name


def load(
    path: str | os.PathLike[str],
    threads: int | None = None,
    precision: str = "fp32",
    *,
    seed: int | None = None,
    lazy: bool = False,
) -> Any:
    """Opens `STEM.patcher.json`, which may also be named by its stem or by `STEM.ncnn.param`.

    `precision="default"` leaves ncnn's own options on, so that an ARM CPU computes in fp16.
    `seed` makes a model's noise repeatable. With `lazy`, each of a pipeline's graphs is loaded when
    a call needs it, and freed after its last use.
    """
    if precision not in ("fp32", "default"):
        raise UsageError(f'precision must be "fp32" or "default", not {precision!r}')
    return open_files(manifest_path(path), threads, () if precision == "fp32" else None, seed, lazy)


def manifest_path(path: str | os.PathLike[str]) -> Path:
    name = os.fspath(path)
    manifest = Path(name if name.endswith(".json") else name.removesuffix(".ncnn.param") + SUFFIX)
    if name.endswith(".ncnn.param"):
        stored = Stored(Manifest.read(manifest), manifest)
        if (param := stored.path_of(stored.manifest.param)) != Path(name):
            raise UsageError(f"{manifest} is the manifest of {param}, and not of {name}")
    return manifest


def open_files(
    path: Path,
    threads: int | None,
    options: Sequence[str] | None,
    seed: int | None = None,
    lazy: bool = False,
) -> Any:
    stored, random = Stored(manifest := Manifest.read(path), path), Random(seed)
    engines = {x.name: NcnnEngine(x, stored, threads, options, random) for x in manifest.graphs}
    tables: dict[tuple[str, int], Rows] = {}  # graphs that share one read it once
    for engine in engines.values():
        _ = lazy or engine.net
        for table in (blob.table for blob in engine.ports.inputs if blob.table):
            if (place := (table.bin, table.offset)) not in tables:
                tables[place] = Rows(table, stored.path_of(table.bin))
            engine.tables[table.blob] = tables[place]
    assets = {key: stored.text(name) for key, name in manifest.assets.items() if key != CONSTANTS}
    loaded = Loaded(manifest, engines, assets, random, stored.constants(), lazy)
    return (Pipeline if manifest.is_pipeline else _CALLERS[manifest.method_name])(loaded)
