"""The chunked scan on one thread, beside two forms through stock pnnx and an ONNX Loop."""

import json
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from measuring import in_child, median_seconds, memory_of, ncnn_runner, print_table, profile_of

SHAPES = ((672, 4, 8, 196), (672, 4, 16, 784))  # D, G, N, L
FORMS = ("chunked", "pairwise", "unrolled")
ARITHMETIC = "BinaryOp", "Reduction", "UnaryOp"
CHUNK = 14  # of the pairwise form, which divides both lengths


def inputs_for(channels: int, groups: int, states: int, length: int) -> list[np.ndarray]:
    shapes = [(1, channels, length)] * 2 + [(1, groups, states, length)] * 2
    return [np.random.default_rng(0).standard_normal(shape, np.float32) for shape in shapes]


def write_files(folder: Path, shape: tuple[int, ...]) -> None:
    import judge
    import torch
    import torch.nn.functional as F
    from case import Fn
    from score import export_with_pnnx

    import patcher

    channels, groups, states, _ = shape
    A = -torch.arange(1.0, states + 1).repeat(channels, 1)
    D, bias = torch.rand(channels), torch.rand(channels) * 4 - 5

    def chunked(u: Any, delta: Any, B: Any, C: Any) -> Any:
        return patcher.selective_scan(u, delta, A, B, C, D, None, bias, True)

    def terms(u: Any, delta: Any) -> tuple[Any, Any, Any]:
        dt = F.softplus(delta + bias[:, None])
        x, dt = (v.reshape(groups, -1, 1, u.shape[-1]) for v in (dt * u, dt))
        return x, dt, A.reshape(groups, -1, states)

    def unrolled(u: Any, delta: Any, B: Any, C: Any) -> Any:
        x, dt, rates = terms(u, delta)
        decay, drive, state, y = (dt * rates[..., None]).exp(), x * B[0, :, None], 0, []
        for t in range(u.shape[-1]):
            state = decay[..., t] * state + drive[..., t]
            y.append((state * C[0, :, None, :, t]).sum(-1))
        return torch.stack(y, -1).reshape(u.shape) + D[:, None] * u

    def pairwise(u: Any, delta: Any, B: Any, C: Any) -> Any:
        """A chunk at a time, which stays in the cache. `method="pairwise"` takes all at once."""
        x, dt, rates = terms(u, delta)
        is_earlier, state, y = torch.ones(1, CHUNK, CHUNK).tril(), 0, []
        for part in (slice(t, t + CHUNK) for t in range(0, shape[-1], CHUNK)):
            so_far = (dt[..., part] * rates[..., None]).cumsum(3)
            drive = (x[..., part] * B[0, :, None, :, part]).reshape(-1, 1, CHUNK)
            between = so_far.reshape(-1, CHUNK, 1) - so_far.reshape(-1, 1, CHUNK)
            own = (between.clamp(max=0).exp() * is_earlier * drive).sum(2)
            h = own.reshape(groups, -1, states, CHUNK) + so_far.exp() * state
            state = h[..., -1:]
            y.append((h * C[0, :, None, :, part]).sum(2))
        return torch.cat(y, 2).reshape(u.shape) + D[:, None] * u

    def loop(
        x: torch.Tensor, dt: torch.Tensor, rates: torch.Tensor, B: torch.Tensor, C: torch.Tensor
    ) -> torch.Tensor:
        state, y = torch.zeros_like(rates), []
        for t in range(x.size(0)):
            state = (dt[t] * rates).exp() * state + x[t] * B[t]
            y.append((state * C[t]).sum(-2))
        return torch.stack(y, -1)

    scripted = torch.jit.script(loop)

    def with_loop(u: Any, delta: Any, B: Any, C: Any) -> Any:
        x, dt, rates = terms(u, delta)
        x, dt, B, C = (
            v.permute(3, 0, 2, 1).contiguous() for v in (x, dt, B[0, :, None], C[0, :, None])
        )
        return scripted(x, dt, rates.mT.contiguous(), B, C).reshape(u.shape) + D[:, None] * u

    inputs = tuple(map(torch.from_numpy, inputs_for(*shape)))
    patcher.export(Fn(chunked), folder / "chunked.pt", inputs, fp16=False)
    for form in (pairwise, unrolled):
        export_with_pnnx(Fn(form), folder / f"{form.__name__}.pt", inputs, None)
    for stem in FORMS:
        expected = judge.reference(Fn(unrolled), inputs)
        judge.compare(expected, judge.run_ncnn(folder / stem, inputs, 1))
    torch.onnx.export(Fn(with_loop), inputs, folder / "loop.onnx", dynamo=False)


def runner(folder: Path, form: str, shape: tuple[int, ...]) -> Callable[[], object]:
    if form in FORMS:
        return ncnn_runner(folder / form, inputs_for(*shape))
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(folder / "loop.onnx", options)
    feed = dict(zip((x.name for x in session.get_inputs()), inputs_for(*shape), strict=True))
    return partial(session.run, None, feed)


def print_memory(folder: str, form: str, shape: str) -> None:
    run = runner(Path(folder), form, tuple(json.loads(shape)))
    print(json.dumps({"run MiB": round(memory_of(run))}))


def conversion_seconds(folder: Path, length: int) -> float:
    import torch
    import transformers

    import patcher

    config = transformers.MambaConfig(
        vocab_size=96, hidden_size=32, num_hidden_layers=2, use_cache=False
    )
    model, start = transformers.MambaForCausalLM(config).eval(), time.perf_counter()
    patcher.export(model, folder / "mamba.pt", torch.randint(96, (1, length)))
    return time.perf_counter() - start


def main() -> list[tuple[float, float]]:
    """At each shape: its speed over the unrolled loop, and its share of time in arithmetic."""
    rows, found = [], []
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for shape in SHAPES:
            write_files(folder, shape)
            forms = (*FORMS, "ONNX Loop in onnxruntime")
            seconds = median_seconds({form: runner(folder, form, shape) for form in forms}, 9)
            times = profile_of(folder / "chunked")
            share = sum(x.seconds for x in times if x.kind in ARITHMETIC) / sum(
                x.seconds for x in times
            )
            found.append((seconds["unrolled"] / seconds["chunked"], share))
            for form in forms:
                layers = (
                    (folder / f"{form}.ncnn.param").read_text().split()[1] if form in FORMS else ""
                )
                memory = in_child(__file__, folder, form, list(shape))["run MiB"]
                label = "D={} G={} N={} L={}".format(*shape)
                rows.append(
                    (
                        label,
                        form,
                        layers,
                        seconds[form] * 1e3,
                        seconds[form] / seconds["chunked"],
                        memory,
                    )
                )
        print_table(("Shape", "Form", "Layers", "ms", "Over chunked", "Peak MiB"), rows)
        _, short, long = (conversion_seconds(folder, length) for length in (32, 256, 2048))
    print_table(
        ("Two-layer Mamba: seconds at 256", "At 2,048", "Ratio"), [(short, long, long / short)]
    )
    return found


if __name__ == "__main__":
    print_memory(*sys.argv[1:]) if sys.argv[1:] else main()
