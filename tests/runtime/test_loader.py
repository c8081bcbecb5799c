"""The loader and the manifest."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import patcher
from patcher.runtime.formulas import evaluate_formula

# Files as the first release wrote them, for `ids, x -> table(ids) + x, ids > 2`. Never regenerate.
FORMAT_1 = Path(__file__).parents[1] / "data" / "format1" / "net"
# Files as the second release wrote them, with PyTorch's answers. Never regenerate.
FORMAT_2 = FORMAT_1.parents[1] / "format2"
IDS, X = np.array([[1, 4, 2]]), np.arange(6.0).reshape(1, 3, 2)


def test_format_1_opens_whole():
    model = patcher.load(FORMAT_1)
    stored = json.loads(FORMAT_1.with_suffix(".patcher.json").read_text())
    for key in ("sizes", "conditions", "fp16", "patches", "warnings", "verification", "versions"):
        assert getattr(model.manifest, key) == stored[key]
    outputs = model(x=X, ids=IDS)
    assert outputs["sum"].tolist() == [[[2, 4], [10, 12], [8, 10]]]
    assert outputs["large"].tolist() == [[False, True, False]]


def test_format_2_opens_whole():
    answers = json.loads((FORMAT_2 / "answers.json").read_text())
    x = np.arange(108.0).reshape(1, 3, 6, 6) % 7 / 7
    plain, state, quantized, generator, translator = (patcher.load(FORMAT_2 / k) for k in answers)
    np.testing.assert_allclose(plain(x)["output"], answers["plain"], atol=1e-3)
    with pytest.raises(patcher.UsageError, match=r"image\.max"):
        plain(x * 200)
    assert (plain.manifest.picture.size, plain.manifest.picture.std) == ([6, 6], [0.25] * 3)
    assert [state(np.ones(3))["output"].tolist() for _ in range(3)] == answers["state"]
    np.testing.assert_allclose(quantized(x)["output"], answers["quantized"], atol=0.01)
    assert quantized.manifest.verification["quantization"]["kind"] == "int8"
    assert "".join(generator.answer("w7 w8", max_new_tokens=8)) == answers["generator"]
    assert translator.generate([[5, 17, 9]], max_new_tokens=8).tolist() == answers["translator"]


@pytest.fixture(scope="module")
def two_exports(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")
    models = {stem: torch.nn.Linear(300, 9) for stem in ("net", "other")}
    for stem, model in models.items():
        patcher.export(model, folder / f"{stem}.pt", torch.ones(1, 300), fp16=False)
    return folder, models["net"](torch.ones(1, 300)).detach().numpy()


def flipped(content):
    return content[:5000] + bytes([content[5000] ^ 1]) + content[5001:]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("net.ncnn.bin", flipped),
        ("net.ncnn.bin", lambda x: x[:8] + x[16:24] + x[8:16] + x[24:]),
        ("net.ncnn.bin", lambda x: x[4096:8192] + x[:4096] + x[8192:]),
        ("net.ncnn.bin", lambda x: x + bytes(4)),
        ("net.ncnn.bin", lambda x: b""),
        ("net.ncnn.param", lambda x: x.replace(b"0=9", b"0=8")),
    ],
)
def test_a_changed_file_is_refused(name, change, two_exports, tmp_path):
    shutil.copytree(two_exports[0], tmp_path, dirs_exist_ok=True)
    (tmp_path / name).write_bytes(change((tmp_path / name).read_bytes()))
    with pytest.raises(patcher.UsageError, match=f"{name} is damaged or edited"):
        patcher.load(tmp_path / "net")


def test_copied_files_are_the_ones_that_run(two_exports, tmp_path):
    folder, wanted = two_exports
    for path in folder.glob("net.*"):
        shutil.copy(path, tmp_path / path.name.replace("net", "v1"))
        shutil.copy(path.with_name(path.name.replace("net", "other")), tmp_path / path.name)
    param = tmp_path / "v1.ncnn.param"
    param.write_bytes(b"\xef\xbb\xbf" + param.read_bytes().replace(b"\n", b"\r\n"))
    for name in param, tmp_path / "v1":
        np.testing.assert_allclose(patcher.load(name)(np.ones((1, 300)))["output"], wanted, 1e-4)
    shutil.copy(folder / "other.ncnn.bin", tmp_path / "v1.ncnn.bin")
    with pytest.raises(patcher.UsageError, match="from another export"):
        patcher.load(param)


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


def test_an_input_that_is_not_contiguous(converts):
    """As a picture is once its channels are moved to the front."""
    pixels = np.random.default_rng(0).random((1, 64, 48, 3), np.float32).transpose(0, 3, 1, 2)
    loaded = converts(lambda x: x * 2, torch.rand(1, 3, 64, 48)).loaded
    np.testing.assert_array_equal(loaded(pixels)["output"], pixels * 2)


AT_THE_END_OF_A_PAGE = """
import ctypes, mmap, sys, numpy as np, patcher
page = mmap.PAGESIZE
memory = np.frombuffer(mmap.mmap(-1, 2 * page), np.float32)
x = memory[page // 4 - 5 : page // 4]
x[:] = range(5)
assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(memory.ctypes.data + page), page, 0) == 0
print(patcher.load(sys.argv[1])(x)["output"].tolist())
"""


@pytest.mark.skipif(sys.platform == "win32", reason="it uses mprotect")
def test_an_input_that_ends_where_its_memory_does(converts):
    """As the tail of a mapped file of samples can."""
    stem = converts(lambda x: x * 2, torch.rand(5)).stem
    printed = subprocess.check_output([sys.executable, "-c", AT_THE_END_OF_A_PAGE, stem])
    assert json.loads(printed) == [0, 2, 4, 6, 8]
