"""ncnn's run time and the size of the weights, beside the files that stock pnnx gets right."""

import tempfile
from pathlib import Path
from typing import Any

from measuring import median_seconds, ncnn_runner, print_table  # isort: skip

import judge
import models
import pretrained
import torch
from score import export_with_pnnx

import patcher

SECONDS_EACH = 1.5


def compared(name: str, folder: Path, stock_inputs: Any, inputs: Any) -> tuple[Any, ...]:
    rivals = {
        "stock": ncnn_runner(folder / "stock", stock_inputs),
        "ours": ncnn_runner(folder / "ours", inputs),
    }
    rounds = int(SECONDS_EACH / median_seconds(rivals, 1)["stock"]) + 15
    seconds = median_seconds(rivals, rounds)
    stock, ours = ((folder / f"{route}.ncnn.bin").stat().st_size for route in rivals)
    return name, seconds["stock"] * 1e3, seconds["ours"] / seconds["stock"], ours / stock


def require_right(model: Any, inputs: Any, stem: Path) -> None:
    expected = judge.reference(model, inputs)
    judge.compare(expected, judge.run_ncnn(stem, inputs, len(expected)))


class HandPatched(torch.nn.Module):
    """MiniLM as people get it through stock pnnx: no mask builder, and constant positions."""

    def __init__(self, bert: Any, length: int) -> None:
        super().__init__()
        self.parts, self.encoder = bert.embeddings, bert.encoder
        places = (
            self.parts.position_embeddings.weight[:length]
            + self.parts.token_type_embeddings.weight[0]
        )
        self.register_buffer("places", places.detach()[None])

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        x = self.parts.LayerNorm(self.parts.word_embeddings(ids) + self.places)
        return self.encoder(x, mask)[0]


def minilm(folder: Path) -> tuple[Any, ...]:
    case = next(case for case in pretrained.CASES if case.name == "all_minilm_l6_v2")
    model, (ids, mask) = case.model().eval(), case.inputs()
    ready = ids, ((mask - 1) * 1e4)[:, None, None].expand(1, 1, 32, 32).contiguous()
    by_hand = HandPatched(model.model, 32).eval()
    export_with_pnnx(by_hand, folder / "stock.pt", ready, None)
    require_right(by_hand, ready, folder / "stock")
    patcher.export(model, folder / "ours.pt", (ids, mask), fp16=False)
    return compared("MiniLM, against a hand-patched export", folder, ready, (ids, mask))


def main() -> None:
    rows, stock_converts = (
        [],
        (Path(__file__).parents[1] / "scoreboard/results/pnnx").glob("*.jsonl"),
    )
    lines = [
        line for file in stock_converts for line in file.read_text().splitlines() if '"ok"' in line
    ]
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for case in (*models.CASES, *pretrained.CASES):
            if any(f'"{case.name}"' in line for line in lines):
                model, inputs = case.model().eval(), case.inputs()
                second = case.inputs2 and case.inputs2()
                export_with_pnnx(model, folder / "stock.pt", inputs, second)
                patcher.export(model, folder / "ours.pt", inputs, second, fp16=False)
                rows.append(compared(case.name, folder, inputs, inputs))
        rows.append(minilm(folder))
    print_table(("Model", "Stock ms", "Run time ratio", ".bin ratio"), rows)


if __name__ == "__main__":
    main()
