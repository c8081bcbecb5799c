"""Builds the programs that --cpp writes for five real bundles, and compares them with Python.

    pnnx-patcher setup-arm
    python cpp_programs.py FOLDER PHOTOGRAPH [NAME ...]    # the folder keeps the exports

Each is built in an empty folder from the written files. It needs CMake and espeak-ng.
"""

import platform
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

from PIL import Image

import patcher
from patcher.cli.predicting import predict
from patcher.devices import building, emulator

SOURCES = {
    "resnet": ["timm:resnet18.a1_in1k"],
    "detr": ["hf:facebook/detr-resnet-50", "input=../photo.ppm", "fp16=0"],
    "smol32": ["hf:HuggingFaceTB/SmolLM2-135M-Instruct", "--task=generate", "fp16=0"],
    "whisper": ["hf:openai/whisper-tiny", "--task=generate", "fp16=0"],
    "f5_tts": [],
}
TURNS = "My name is Ada. Reply in three words.", "What is my name?"
Run = Callable[..., str]


def exported(folder: Path) -> Path:
    folder.mkdir(exist_ok=True)
    if not any(folder.glob("*.patcher.json")) and SOURCES[folder.name]:
        command = [sys.executable, "-m", "patcher", "convert", *SOURCES[folder.name], "--cpp"]
        subprocess.run(command, cwd=folder, check=True, stdout=sys.stderr)
    elif not any(folder.glob("*.patcher.json")):
        sys.path.insert(0, str(Path(__file__).with_name("suites")))
        from pipelines import PIPELINES

        made = PIPELINES[folder.name]()
        examples = map(made.inputs, (0, 1))
        patcher.export(made.function, folder / "f5.pt", *examples, task="pipeline", cpp=True)
    return Path(str(next(folder.glob("*.patcher.json"))).removesuffix(".patcher.json"))


def built(stem: Path, system: building.System, scratch: Path) -> Run:
    folder = shutil.copytree(stem.parent, scratch / system.name)
    ncnn = building.runner_for(system).with_name("ncnn") / "lib" / "cmake" / "ncnn"
    options = [*building.toolchain(system), f"-Dncnn_DIR={ncnn}"]
    for words in (
        ["-S", f"{stem.name}_cpp", "-B", "build", *options],
        ["--build", "build", "--parallel", "2", "--target", "example", "check"],
    ):
        subprocess.run(["cmake", *words], cwd=folder, check=True, stdout=subprocess.DEVNULL)
    launcher = emulator.emulator() if system.is_emulated else ()
    return lambda program, *words, typed="": subprocess.check_output(
        [*launcher, folder / "build" / program, folder, *words], input=typed, text=True
    )


def answers(name: str, stem: Path, run: Run, inputs: Path) -> tuple[object, object]:
    """That of the program, and that of the Python runtime."""
    photograph, sound = inputs / "photo.ppm", inputs / "said.wav"
    if name == "resnet":
        best = predict(str(stem), str(photograph), 0.5, None, 1)[0]["labels"][0]
        return run("example", photograph).splitlines()[-1], best["label"]
    if name == "detr":
        found = re.findall(r"(?m)^([\d.]+) (.*) at ", run("example", photograph))
        rows = predict(str(stem), str(photograph), 0.5, None, 1)[0]["boxes"]
        got = [(round(float(score), 2), label) for score, label in sorted(found)[::-1]]
        return got, [(round(round(x["score"], 3), 2), x["label"]) for x in rows]
    if name == "whisper":
        return run("example", sound).strip(), "".join(patcher.load(stem).transcribe(sound)).strip()
    if name == "smol32":
        chat = patcher.load(stem).chat()
        wanted = "".join("".join(chat.send(text)) + "\n" for text in TURNS)
        return run("example", typed="\n".join(TURNS)), wanted
    return "output" in run("example"), True  # `check` compares its values


def main(folder: Path, photograph: str, *names: str) -> bool:
    Image.open(photograph).convert("RGB").save(folder / "photo.ppm")
    sentence = "The weather is very nice today, and we are going to the park."
    subprocess.run(["espeak-ng", "-s", "130", "-w", folder / "said.wav", sentence], check=True)
    here, is_right = building.System(platform.machine()), True
    for name in names or SOURCES:
        stem = exported(folder / name)
        for system in (here, emulator.EMULATED) if name in ("smol32", "f5_tts") else (here,):
            with tempfile.TemporaryDirectory() as scratch:
                run = built(stem, system, Path(scratch))
                got, wanted = answers(name, stem, run, folder)
                is_right &= got == wanted
                verdict = "as in Python" if got == wanted else f"and Python gives {wanted!r}"
                checked = "" if system.is_emulated and name == "smol32" else run("check").strip()
                print(f"{name} on {system.name}: {got!r}, {verdict}. {checked}", flush=True)
    return is_right


if __name__ == "__main__":
    (place := Path(sys.argv[1]).absolute()).mkdir(exist_ok=True)
    sys.exit(not main(place, *sys.argv[2:]))
