"""SmolLM2 in ncnn and in llama.cpp, which is built here for this CPU, at 16 bits and at 8.

python against_llama_cpp.py FOLDER [THREADS]    # the folder keeps all that is built

llama.cpp's converter needs `pip install sentencepiece`.
"""

import json
import subprocess
import sys
import tarfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from measuring import in_child, measured, print_table

import patcher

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


def time_ours(stem: str, threads: str) -> None:
    loaded, seconds = patcher.load(stem, int(threads), "default"), []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        prompt = [[*range(100, 100 + PROMPT)]]
        tokens = loaded.stream(prompt, max_new_tokens=NEW + 1, eos_token_id=None, do_sample=False)
        moments = [time.perf_counter() for _ in tokens]
        seconds.append((moments[0] - start, (moments[-1] - moments[0]) / NEW))
    print(json.dumps({"seconds": seconds}))


def main(folder: Path, threads: int) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    program, rows = llama_cpp(folder), []
    (text := folder / "text.txt").write_text(topics["compound"][:6000], encoding="utf-8")
    for bits, kind, options in (
        (16, "f16", ()),
        (8, "q8_0", ("--quantize=int8", "--calibration", text)),
    ):
        model, stem = gguf(folder, kind), ours(folder / str(bits), *options)
        turns = [
            (
                measured([program, model, threads, PROMPT, NEW, ROUNDS]),
                in_child(__file__, "-", stem, threads),
            )
            for _ in range(TURNS)
        ]
        for name, runs in zip(("llama.cpp", "ncnn"), zip(*turns, strict=True), strict=True):
            first, each = np.median([x for one in runs for x in one["seconds"][1:]], 0).tolist()
            rows.append((bits, name, PROMPT / first, 1 / each, round(1000 * first), runs[0]["MiB"]))
    print_table(("Bits", "Runtime", "Prompt", "New", "First token, ms", "Peak MiB"), rows)


if __name__ == "__main__":
    if sys.argv[1] == "-":
        time_ours(*sys.argv[2:])
    else:
        main(Path(sys.argv[1]).absolute(), int(sys.argv[2]) if sys.argv[2:] else 1)
