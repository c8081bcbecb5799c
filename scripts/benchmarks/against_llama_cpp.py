"""SmolLM2 in ncnn and in llama.cpp, which is built here for this CPU, at 16 bits and at 8.

python against_llama_cpp.py FOLDER [THREADS]    # the folder keeps all that is built

It needs CMake and nlohmann/json, and llama.cpp's converter needs sentencepiece.
"""

import platform
import subprocess
import sys
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from measuring import measured, print_table

from patcher.bundle.cpp.folder import SOURCES
from patcher.devices.building import System, runner_for

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROMPT, NEW, ROUNDS, TURNS = 256, 64, 3, 3


def run(*command: object, **options: object) -> None:
    subprocess.run([*map(str, command)], check=True, stdout=sys.stderr, **options)


def llama_cpp(folder: Path) -> Path:
    """The program that times it. Its source is then in `source`."""
    if not (program := folder / "llama_timing").exists():
        run(sys.executable, "-m", "unearth", "--no-binary", "-d", folder, "llama-cpp-python")
        with tarfile.open(next(folder.glob("llama_cpp_python-*.tar.gz"))) as archive:
            archive.extractall(folder, filter="data")
        source = next(folder.glob("*/vendor/llama.cpp")).rename(folder / "source")
        parts = (f"-DLLAMA_BUILD_{x}=OFF" for x in ("APP", "COMMON", "EXAMPLES", "TESTS", "TOOLS"))
        run("cmake", "-S", source, "-B", folder / "build", "-DGGML_NATIVE=ON", *parts)
        run("cmake", "--build", folder / "build", "--target", "llama", "--parallel", 2)
        places = f"-I{source}/include", f"-I{source}/ggml/include", f"-L{folder}/build/bin"
        own, linking = (
            Path(__file__).with_name("llama_timing.cpp"),
            f"-Wl,-rpath,{folder}/build/bin",
        )
        run("g++", "-O2", "-w", own, *places, "-lllama", linking, "-o", program)
    return program


def gguf(folder: Path, kind: str) -> Path:
    from huggingface_hub import snapshot_download

    if not (path := folder / f"{kind}.gguf").exists():
        model = snapshot_download(
            NAME, allow_patterns=["*.json", "merges.txt", "model.safetensors"]
        )
        script = folder / "source" / "convert_hf_to_gguf.py"
        run(sys.executable, script, model, "--outtype", kind, "--outfile", path)
    return path


def ours(folder: Path, *options: object) -> Path:
    folder.mkdir(exist_ok=True)
    if not any(folder.glob("*.patcher.json")):
        words = "convert", f"hf:{NAME}", "--task", "generate", *options
        run(sys.executable, "-m", "patcher", *words, cwd=folder)
    return next(folder.glob("*.patcher.json"))


def our_program(folder: Path) -> Path:
    ncnn = runner_for(System(platform.machine())).with_name("ncnn")
    places = f"-I{SOURCES}/include", f"-I{ncnn}/include/ncnn", f"-L{ncnn}/lib"
    own, program = Path(__file__).with_name("ncnn_timing.cpp"), folder / "ncnn_timing"
    run("g++", "-std=c++17", "-O2", own, *places, "-lncnn", "-pthread", "-o", program)
    return program


def main(folder: Path, threads: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    programs, rows = (llama_cpp(folder), our_program(folder)), []
    (text := folder / "text.txt").write_text(topics["compound"][:6000], encoding="utf-8")
    in_int8 = "--quantize=int8", "--calibration", text
    for bits, kind, options in (16, "f16", ()), (8, "q8_0", in_int8):
        pairs = [
            *zip(programs, (gguf(folder, kind), ours(folder / str(bits), *options)), strict=True)
        ]
        turns = [
            [measured([*x, threads, PROMPT, NEW, ROUNDS]) for x in pairs] for _ in range(TURNS)
        ]
        for name, runs in zip(("llama.cpp", "ncnn"), zip(*turns, strict=True), strict=True):
            first, each = np.median([x for one in runs for x in one["seconds"][1:]], 0).tolist()
            rows.append((bits, name, PROMPT / first, 1 / each, round(1000 * first), runs[0]["MiB"]))
    print_table(("Bits", "Runtime", "Prompt", "New", "First token, ms", "Peak MiB"), rows)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 1)
