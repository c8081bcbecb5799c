"""The plugin interface, and the engine that applies module patches."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

import patcher

EXAMPLE = Path(__file__).parents[2] / "examples" / "plugin"


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """The environment of the example plugin, beside one that cannot be imported."""
    site = tmp_path_factory.mktemp("site")
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-deps"]
    subprocess.run([*pip, "--target", site, EXAMPLE], check=True)
    (broken := site / "broken-1.dist-info").mkdir()
    (broken / "METADATA").write_text("Name: broken\nVersion: 1\n")
    (broken / "entry_points.txt").write_text("[pnnx_patcher.patches]\nbroken = no_such_module\n")
    return {"PYTHONPATH": str(site)}


def test_the_example_plugin_works_beside_a_broken_one(installed, command):
    result = json.loads(
        command("convert", "example_library:limiter", "--json", env=installed).stdout
    )
    assert {"snake", "limiter_gain"} <= {patch["name"] for patch in result["patches"]}
    assert [finding["code"] for finding in result["findings"]] == ["plugin-failed"]


def test_patches_can_be_turned_off_by_name(installed, command):
    switches = "--disable", "snake", "--disable", "limiter_gain"
    done = command("convert", "example_library:limiter", *switches, status=1, env=installed)
    assert "example.snake cannot be converted" in done.stdout
    assert "error[frozen-value]" in done.stdout


class Block(nn.Module):
    @staticmethod
    def activate(x):
        return x.relu()

    def forward(self, x):
        return self.activate(x)


X = torch.linspace(-1, 1, 9)


@pytest.mark.parametrize("fails", [False, True])
def test_a_patch_is_undone(fails, own_patches):
    original = vars(Block)["activate"]

    @patcher.module_patch(f"{__name__}:Block.activate", why="test")
    def replacement(x):
        return 1 / 0 if fails else Block.activate(x * 2) / 2

    codes = [finding.code for finding in patcher.check(Block(), X)]
    assert codes == ["capture-failed"] * fails
    assert vars(Block)["activate"] is original


@pytest.mark.parametrize(
    ("target", "words"),
    [("Block.gone", "is not in this release"), ("Block.activate", "takes other arguments")],
)
def test_a_target_that_has_moved_is_a_finding(target, words, own_patches, converts):
    @patcher.module_patch(f"{__name__}:{target}", why="test")
    def replacement(x, option):
        raise AssertionError

    (finding,) = converts(Block(), X).result.report.findings
    assert (finding.code, finding.severity) == ("patch-target", "warning")
    assert words in finding.message


def test_a_library_that_is_not_in_use_is_not_imported(own_patches):
    patcher.module_patch("tabnanny:check", why="test")(lambda: None)
    assert patcher.check(Block(), X) == []
    assert "tabnanny" not in sys.modules


def test_a_rule_that_declines_gives_its_reason(own_patches):
    @patcher.rule(torch.ops.aten.igamma, why="test")
    def declining(a, x):
        raise patcher.Unsupported("a is too large")

    (finding,) = patcher.check(lambda x: torch.igamma(x.exp(), x.exp()), X)
    assert finding.why == "a is too large"


def test_a_name_cannot_be_taken_twice(own_patches):
    def where(*args):
        pass

    with pytest.raises(patcher.UsageError, match="already has a patch named 'where'"):
        patcher.rule("aten::where", why="test")(where)


def test_a_rule_that_crashes_is_not_taken_for_one_that_declines(own_patches):
    @patcher.rule(torch.ops.aten.hypot, why="test")
    def faulty(a, b):
        return a.no_such_method(b)

    (finding,) = patcher.check(lambda x: torch.hypot(x, x + 1), X)
    assert "the rule faulty failed with AttributeError" in finding.why
    assert "no_such_method" in finding.log


def kernel(x, error):
    raise error


@pytest.mark.parametrize(
    ("error", "disabled", "code"),
    [
        (RuntimeError("Expected x.is_cuda() to be true"), (), "reference"),
        (RuntimeError("Expected x.is_cuda() to be true"), "portable", "model-failed"),
        (ValueError("x has too few columns"), (), "model-failed"),
    ],
)
def test_a_patch_is_the_reference_only_for_a_missing_kernel(error, disabled, code, own_patches):
    @patcher.module_patch(f"{__name__}:kernel", why="test", kernel=True)
    def portable(x, error):
        return x * 2

    findings = patcher.check(lambda x: kernel(x, error), X, disable=disabled)
    assert [finding.code for finding in findings] == [code]
