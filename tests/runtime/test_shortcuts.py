"""Work that the runtime takes over from a graph, which must stay right without it."""

import json

import numpy as np
import pytest
import torch
import torchvision
from device_runs import run_on
from generators import assert_same_tokens, exported, mixture

import patcher
from patcher.runtime.shortcuts import _places, _survivors


def kinds_in(loaded):
    return [shortcut.kind for shortcut in loaded.manifest.shortcuts or ()]


def without_shortcuts(folder):
    stored = json.loads((path := folder / "m.patcher.json").read_text())
    del stored["shortcuts"], stored["digest"]
    path.write_text(json.dumps(stored))
    return patcher.load(folder / "m")


def test_only_the_chosen_experts_run(tmp_path):
    loaded, _ = exported(model := mixture(), tmp_path)
    assert kinds_in(loaded) == ["top", "experts"] * 2
    assert_same_tokens(model, loaded, torch.randint(3, 96, (1, 40)))
    assert_same_tokens(model, without_shortcuts(tmp_path))


@pytest.mark.slow
def test_experts_are_right_on_vulkan(vulkan, tmp_path):
    model, ids = mixture(), torch.randint(3, 96, (1, 12))
    patcher.export(lambda x: model(x, use_cache=False).logits, tmp_path / "m.pt", ids, fp16=False)
    assert "experts" in kinds_in(patcher.load(tmp_path / "m"))
    (got,) = run_on(vulkan[0], tmp_path / "m", ids)
    np.testing.assert_allclose(got, model(ids).logits.detach(), atol=1e-4)


def test_sorting_and_suppression_run_on_the_host(tmp_path):
    def detect(corners, scores):
        best = scores.topk(200)
        boxes = torch.cat([corners, corners + 0.6], 1)[best.indices]
        return torchvision.ops.nms(boxes, best.values, 0.3), scores[:9].sort().values

    example, other = ((torch.randn(900, 2), torch.randn(900)) for _ in range(2))
    patcher.export(detect, tmp_path / "m.pt", example, fp16=False)
    loaded = patcher.load(tmp_path / "m")
    assert {*kinds_in(loaded)} == {"top", "nms", "sort"}
    for each in loaded, without_shortcuts(tmp_path):
        for got, wanted in zip(each(*other).values(), detect(*other), strict=True):
            np.testing.assert_allclose(got, wanted, atol=1e-5)


@pytest.mark.parametrize(("count", "spread"), [(0, 1), (1, 1), (300, 9), (3000, 0.5), (3000, 30)])
def test_suppression_is_torchvisions(count, spread):
    low = torch.randn(count, 2) * spread
    high, threshold = low + torch.rand(count, 2) + 0.2, 0.4
    allowed = (high - low).prod(1, keepdim=True) * threshold / (1 + threshold)
    kept = _survivors(torch.cat([low, high, allowed, torch.ones(count, 1)], 1).numpy())[0]
    wanted = torchvision.ops.nms(torch.cat([low, high], 1), -torch.arange(count).float(), threshold)
    assert np.flatnonzero(kept).tolist() == wanted.tolist()


def test_of_equal_values_the_first_comes_first():
    rows = torch.randint(5, (2, 700)).float()
    wanted = rows.sort(descending=True, stable=True).indices
    assert np.array_equal(_places(rows.numpy(), 150), wanted[:, :150])
