"""Saves a mismatch so that it can be shown upstream, with numpy and ncnn alone."""

import json
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import numpy as np

from patcher.bundle.files import Files
from patcher.diagnose.divergence import Divergence
from patcher.toolchain.files import cache_folder
from patcher.verify.trials import Trial

_KEPT = 5

_SCRIPT = '''\
"""Runs model.ncnn.param on saved inputs, and exits with 1 if it differs from what PyTorch gave."""

import sys
from pathlib import Path

import ncnn
import numpy as np

BATCH_AXES = {axes}
TOLERANCE = {tolerance}
# The first layer that diverges: {layer}

here = Path(__file__).parent
net = ncnn.Net()
net.opt.use_fp16_packed = net.opt.use_fp16_storage = net.opt.use_fp16_arithmetic = False
net.opt.use_bf16_storage = False
net.load_param(str(here / "model.ncnn.param"))
net.load_model(str(here / "model.ncnn.bin"))

is_wrong = False
with net.create_extractor() as extractor:
    for blob, array in np.load(here / "inputs.npz").items():
        extractor.input(blob, ncnn.Mat(array, batch_index=BATCH_AXES[blob]).clone())
    for blob, expected in np.load(here / "expected.npz").items():
        mat = extractor.extract(blob)[1]
        actual = mat.numpy(batch_index=BATCH_AXES.get(blob, 0)).ravel()
        expected = expected.astype(float).ravel()
        error = np.inf
        if actual.size == expected.size:
            differs = (actual != expected) & ~(np.isnan(actual) & np.isnan(expected))
            scale = np.abs(expected[np.isfinite(expected)]).max(initial=0) or 1
            error = np.abs(actual[differs] - expected[differs]).max(initial=0) / scale
        print(f"{{blob}}: error {{error:.3g}} of its scale")
        is_wrong |= not error <= TOLERANCE
sys.exit(int(is_wrong))
'''


def save_reproduction(
    files: Files | None, trial: Trial, tolerance: float, divergence: Divergence | None
) -> Path | None:
    """In the cache folder, because a failed run writes nothing among the user's files."""
    home = cache_folder() / "mismatches"
    with suppress(OSError):
        home.mkdir(parents=True, exist_ok=True)
        for old in sorted(home.iterdir(), key=lambda path: -path.stat().st_mtime)[_KEPT - 1 :]:
            shutil.rmtree(old, ignore_errors=True)
        folder = Path(tempfile.mkdtemp(prefix="", dir=home))
        if files is None:
            np.savez(folder / "inputs.npz", *(x.numpy() for x in trial.inputs))
        else:
            _save_with_script(folder, files, trial, tolerance, divergence)
        return folder
    return None


def _save_with_script(
    folder: Path, files: Files, trial: Trial, tolerance: float, divergence: Divergence | None
) -> None:
    manifest = files.manifest
    pairs = zip(manifest.inputs, trial.inputs, strict=True)
    inputs = {b.blob: np.ascontiguousarray(x.numpy(), b.dtype) for b, x in pairs}
    expected = {b.blob: x for b, x in zip(manifest.outputs, trial.expected, strict=False)}
    if (
        divergence
        and divergence.expected is not None
        and isinstance(divergence.step.outputs[0], str)
    ):
        expected = {divergence.step.outputs[0]: divergence.expected, **expected}
    for name, arrays in (("inputs", inputs), ("expected", expected)):
        np.savez(folder / name, allow_pickle=False, **arrays)
    shutil.copyfile(files.param, folder / "model.ncnn.param")
    shutil.copyfile(files.bin, folder / "model.ncnn.bin")
    blobs = manifest.inputs + manifest.outputs
    axes = {b.blob: b.batch_index for b in blobs}
    layer = json.dumps(divergence.step.name) if divergence else "not found"
    script = _SCRIPT.format(axes=axes, tolerance=tolerance, layer=layer)
    (folder / "reproduce.py").write_text(script, encoding="utf-8")
