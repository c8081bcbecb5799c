"""Runs bundles in the C++ runtime, installed as a package and built with the sanitizers."""

import hashlib
import json
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import numpy as np
from filelock import FileLock

import patcher
from patcher.bundle.cpp.folder import SOURCES, read_words, write_words

SANITIZERS = "-fsanitize=address,undefined -fno-sanitize-recover=all"
STRICT = f"-Wall -Wextra -Werror -fno-exceptions -fno-rtti {SANITIZERS}"
ENVIRONMENT = {**os.environ, "ASAN_OPTIONS": "detect_leaks=0"}  # which needs ptrace
DRIVER = Path(__file__).parent / "runtime" / "driver"


def built_driver(ncnn_dir):
    """It is kept beside ncnn until a source changes."""
    sources = sorted(x for folder in (SOURCES, DRIVER) for x in folder.rglob("*") if x.is_file())
    digest = hashlib.sha256(b"".join(map(Path.read_bytes, sources))).hexdigest()[:16]
    driver = Path(ncnn_dir).parents[2] / f"driver-{digest}"
    with FileLock(driver.with_name("driver.lock")), tempfile.TemporaryDirectory() as scratch:
        if driver.exists():
            return driver
        options = [f"-Dncnn_DIR={ncnn_dir}", f"-DCMAKE_CXX_FLAGS={STRICT}", "-GNinja"]
        for command in (
            ["-S", SOURCES, "-B", "library", "-DPATCHER_TEXT=ON", "-DPATCHER_JSON=ON", *options],
            ["--build", "library"],
            ["--install", "library", "--prefix", "installed"],
            ["-S", DRIVER, "-B", "driver", f"-DCMAKE_PREFIX_PATH={scratch}/installed", *options],
            ["--build", "driver"],
        ):
            subprocess.run(["cmake", *command], cwd=scratch, check=True)
        return Path(shutil.move(Path(scratch, "driver", "driver"), driver))


class Cpp:
    def __init__(self, driver):
        self.driver = driver

    def jobs(self, jobs):
        text = json.dumps(jobs, default=str)
        done = subprocess.run(
            [self.driver], input=text, capture_output=True, env=ENVIRONMENT, text=True
        )
        assert done.returncode == 0, done.stderr[-3000:]
        return [*map(json.loads, done.stdout.splitlines())]

    @staticmethod
    def job(stem, **asked):
        return {"manifest": f"{stem}.patcher.json", "folder": stem.parent, **asked}

    def talk(self, stem, *turns, **asked):
        return self.jobs([self.job(stem, turns=turns, **asked)])[0]

    def replay(self, stem, cases, **asked):
        """The outputs of each case, or else the error."""
        paths = [write_words(stem.with_name(f"case{n}"), x) for n, x in enumerate(cases)]
        (answer,) = self.jobs([self.job(stem, cases=paths, **asked)])
        return answer.get("error") or [read_words(Path(f"{path}.out")) for path in paths]

    def assert_as_python(self, stem, cases, **asked):
        loaded, answers = patcher.load(stem, seed=0), self.replay(stem, cases, **asked)
        assert not isinstance(answers, str), answers
        for case, arrays in zip(cases, answers, strict=True):
            for got, wanted in zip(arrays, loaded.replay(case, False), strict=True):
                assert got.shape == wanted.shape
                scale = np.abs(wanted.astype("f")).max(initial=1e-3)
                np.testing.assert_allclose(got, wanted, atol=1e-4 * scale)


def raw_picture(path, pixels):
    """As the driver takes one."""
    path.write_bytes(np.asarray(pixels).tobytes())
    return [path, *np.shape(pixels)[1::-1]]
