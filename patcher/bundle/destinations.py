"""Where each file will go. Its key is pnnx's name for it, where pnnx has one."""

import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from patcher.errors import UsageError
from patcher.runtime.manifest import SUFFIX
from patcher.toolchain.files import require_writable
from patcher.toolchain.pnnx_runner import NCNN_FILES, SIDE_FILES

Destinations = Mapping[str, Path]

MANIFEST, ONNX = "manifest", "onnx"
CPP_FILES = {"header": "_ncnn.h", "program": "_cpp/main.cpp", "cmake": "_cpp/CMakeLists.txt"}
_SCRIPTS = NCNN_FILES["ncnnpy"], SIDE_FILES["pnnxpy"]


def plan_files(
    stem: Path, further: Mapping[str, str], given: Destinations, keep: Path | None
) -> dict[str, Path]:
    """`further` has the suffixes beyond the usual ones. `keep` must not be among the files."""
    suffixes = {**NCNN_FILES, MANIFEST: SUFFIX, **further}
    if "pnnxpy" in given:  # the script reads the weights
        suffixes["pnnxbin"] = SIDE_FILES["pnnxbin"]
    name = stem.name.replace("-", "_")
    files = {key: stem.parent / f"{name}{suffix}" for key, suffix in suffixes.items()}
    files.update(given)
    taken = {keep.resolve(): "the model"} if keep else {}
    taken |= _imported_among(files.values())
    for key, path in files.items():
        if (other := taken.setdefault(path.resolve(), key)) != key:
            raise UsageError(f"{path} cannot be both {other} and {key}")
    require_writable(files.values())
    return files


def with_files(
    given: Destinations, suffixes: Mapping[str, str], without: Sequence[str]
) -> dict[str, Path]:
    """With further files beside the manifest."""
    home = given[MANIFEST]
    added = {key: home.with_name(home.name.removesuffix(SUFFIX) + x) for key, x in suffixes.items()}
    require_writable(added.values())
    return {key: path for key, path in given.items() if key not in without} | added


def _imported_among(paths: Iterable[Path]) -> dict[Path, str]:
    """The model's source is whatever Python has loaded so far."""
    names = {path.resolve().name for path in paths}
    loaded = (vars(m).get("__file__") for m in list(sys.modules.values()) if type(m) is type(sys))
    sources = (Path(file) for file in loaded if isinstance(file, str) and Path(file).name in names)
    # An earlier export's script may have been imported to try it, and is ours to replace.
    return {x.resolve(): "a source file" for x in sources if not x.name.endswith(_SCRIPTS)}
