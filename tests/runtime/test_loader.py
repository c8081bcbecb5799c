"""The loader and the manifest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import patcher
from patcher.runtime.manifest import evaluate_formula

# Files as the first release wrote them, for `ids, x -> table(ids) + x, ids > 2`. Never regenerate.
FORMAT_1 = Path(__file__).parents[1] / "data" / "format1" / "net"
IDS, X = np.array([[1, 4, 2]]), np.arange(6.0).reshape(1, 3, 2)


def test_format_1_opens_whole():
    model = patcher.load(FORMAT_1)
    stored = json.loads(FORMAT_1.with_suffix(".patcher.json").read_text())
    for key in ("sizes", "conditions", "fp16", "patches", "warnings", "verification", "versions"):
        assert getattr(model.manifest, key) == stored[key]
    outputs = model(x=X, ids=IDS)
    assert outputs["sum"].tolist() == [[[2, 4], [10, 12], [8, 10]]]
    assert outputs["large"].tolist() == [[False, True, False]]


def test_torch_is_not_imported():
    script = "import sys, patcher; patcher.load(sys.argv[1]); sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script, FORMAT_1]).returncode == 0


def test_views_lists_and_other_dtypes_are_converted():
    model = patcher.load(f"{FORMAT_1}.ncnn.param")
    transposed = np.ascontiguousarray(X.transpose(0, 2, 1)).transpose(0, 2, 1)
    assert np.array_equal(model(IDS.tolist(), transposed)["sum"], model(IDS, X)["sum"])


@pytest.mark.parametrize(
    ("args", "kwargs", "complaint"),
    [
        ((IDS,), {}, "takes ids, x"),
        ((IDS, X), {"x": X}, "takes ids, x"),
        ((IDS,), {"y": X}, "takes ids, x"),
        ((IDS, X[0]), {}, "x must be"),
        ((IDS, X.transpose(0, 2, 1)), {}, "x must be"),
        ((IDS + 0.5, X), {}, "holds exactly"),
        ((IDS, "text"), {}, "real numbers"),
    ],
)
def test_wrong_inputs_are_refused(args, kwargs, complaint):
    with pytest.raises(patcher.UsageError, match=complaint):
        patcher.load(FORMAT_1)(*args, **kwargs)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("net.patcher.json", '{"format": 99}', "upgrade"),
        ("net.patcher.json", "[", "not a pnnx-patcher manifest"),
        ("net.patcher.json", None, "cannot read"),
        ("net.ncnn.bin", None, "is missing"),
        ("net.ncnn.param", "nonsense", "could not load"),
    ],
)
def test_bad_files_are_refused(name, content, complaint, tmp_path):
    shutil.copytree(FORMAT_1.parent, tmp_path, dirs_exist_ok=True)
    (tmp_path / name).unlink()
    if content:
        (tmp_path / name).write_text(content)
    with pytest.raises(patcher.UsageError, match=complaint):
        patcher.load(tmp_path / "net")


def test_a_formula_is_arithmetic_and_nothing_else():
    assert evaluate_formula("max(1, (n + 1) // 2) % 3 == 1", {"n": 7}) is True
    with pytest.raises(patcher.UsageError):
        evaluate_formula("print(n)", {"n": 7})
