"""The proof runs the bytes that ship, after every pass."""

import numpy as np
import pytest
from generators import llama, save_with_tokenizer

import patcher
from patcher.bundle.bundle import Bundle
from patcher.pipeline import convert


@pytest.fixture
def export(tmp_path):
    """A generator in int8, with its table tied to its head."""
    model, _ = save_with_tokenizer(llama(), tmp_path / "source")
    words = " ".join(f"w{n}" for n in np.random.default_rng(0).integers(5, 96, 900))
    (tmp_path / "text.txt").write_text(words)
    options = dict(task="generate", quantize="int8", calibration=tmp_path / "text.txt")
    return lambda: patcher.export(model, tmp_path / "out" / "m.pt", **options)


def spoil_one_byte(manifest_or_ports):
    """The byte holds most of the exponent of the table's scale."""
    table = manifest_or_ports.inputs[0].table
    weights = np.memmap(table.bin, mode="r+")
    weights[table.scales + 3] ^= 1
    weights.flush()


def test_a_byte_that_changes_after_the_last_pass_fails_the_proof(export, monkeypatch, tmp_path):
    write, spoilt = Bundle.write, []

    def write_spoilt(bundle, scratch):
        if bundle.generation and bundle.graphs[0].precision.quantized:
            spoilt.append(spoil_one_byte(bundle.graphs[0].ports))
        return write(bundle, scratch)  # so the digests are those of the spoilt bytes

    with monkeypatch.context() as patched:
        patched.setattr(Bundle, "write", write_spoilt)
        with pytest.raises(patcher.ExportError, match="int8 loses too much"):
            export()
    assert len(spoilt) == 1
    assert not (tmp_path / "out").exists()
    assert export().report.ok


@pytest.mark.slow
def test_a_byte_that_changes_after_the_proof_is_not_published(export, monkeypatch, tmp_path):
    publish = convert.publish
    monkeypatch.setattr(
        convert,
        "publish",
        lambda files, *rest: spoil_one_byte(files.manifest) or publish(files, *rest),
    )
    with pytest.raises(patcher.ExportError, match="changed after they were proved"):
        export()
    assert not (tmp_path / "out").exists()
