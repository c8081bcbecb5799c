"""`STEM_ncnn.h` and the folder `STEM_cpp`: the runtime, the programs, and the cases."""

import math
import shutil
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.resources import files
from pathlib import Path

import numpy as np

from patcher.bundle.cpp.header import LIBRARY, header, signatures_of
from patcher.bundle.cpp.program import checker, cmake, program
from patcher.runtime.manifest import RECORDS, Manifest
from patcher.runtime.packing import packed
from patcher.runtime.wording import in_words

SOURCES = Path(str(files("patcher.runtime"))) / "cpp"
_TOLERANCE, _QUANTIZED_TOLERANCE = 2e-3, 5e-2  # another CPU rounds some activations another way


@dataclass(frozen=True)
class Travelling:
    """A case of one method, with the Python runtime's answer."""

    inputs: Sequence[np.ndarray]
    outputs: Sequence[np.ndarray]


def for_cpp(manifest: Manifest) -> bytes:
    """Without the records, and with its conditions in words."""
    content = {key: x for key, x in manifest.as_stored().items() if key not in RECORDS}
    return packed(
        content
        | {"wording": {x: in_words(x, manifest.graphs[0]) for x in manifest.graphs[0].limits}}
    )


def write_words(path: Path, arrays: Sequence[np.ndarray]) -> Path:
    """As `cases.h` reads them."""
    with path.open("wb") as file:
        for x in arrays:
            file.write(np.array([x.ndim, *x.shape], "<u4").tobytes() + x.astype("<f4").tobytes())
    return path


def read_words(path: Path) -> list[np.ndarray]:
    words, arrays = np.fromfile(path, "<u4"), []
    while words.size:
        shape, rest = np.split(words[1:], [words[0]])
        values, words = np.split(rest, [math.prod(shape.tolist())])
        arrays.append(values.view("<f4").reshape(shape))
    return arrays


def write_cpp(manifest: Manifest, cases: Sequence[Travelling], scratch: Path) -> list[Path]:
    """It gives the paths of the files, below `scratch`."""
    stem = str(manifest.stem)
    signatures = signatures_of(manifest, [[x.dtype.name for x in each.outputs] for each in cases])
    shutil.copytree(SOURCES, (folder := scratch / f"{stem}_cpp") / LIBRARY)
    (folder / "cases").mkdir()
    for number, case in enumerate(cases):
        write_words(folder / "cases" / f"{number}.in", case.inputs)
        write_words(folder / "cases" / f"{number}.out", case.outputs)
    tolerance = _QUANTIZED_TOLERANCE if manifest.verification.get("quantization") else _TOLERANCE
    texts = {
        scratch / f"{stem}_ncnn.h": header(stem, manifest, signatures),
        folder / "main.cpp": program(stem, manifest, signatures, cases[0].inputs),
        folder / "check.cpp": checker(stem, manifest, len(cases), tolerance),
        folder / "CMakeLists.txt": cmake(manifest),
        folder / "manifest.inc": textwrap.fill(", ".join(map(str, for_cpp(manifest))), 100) + "\n",
    }
    for path, text in texts.items():
        path.write_text(text, encoding="utf-8")
    return [path.relative_to(scratch) for path in scratch.rglob("*") if path.is_file()]
