"""Pictures and sounds as examples, and what the manifest and the page say of the files."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
import transformers as T
from PIL import Image
from torch import nn

import patcher
from patcher.runtime.views import open_picture


def save_photo(name, width=40, height=30):
    pixels = np.random.default_rng(0).integers(0, 256, (height, width, 3), np.uint8)
    Image.fromarray(pixels).save(name)


def test_a_photograph_a_profile_and_the_page(cli):
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.Tanh())
    torch.jit.script(model).save("net.pt")
    save_photo("My Photo.JPG")
    words = "--mean", "0.5", "--std", "0.2,0.3,0.4", "--profile", "--report", "page.html"
    shown = cli("convert", "net.pt", "input=My Photo.JPG", *words).stdout
    assert "[1, 3, 30, 40]" in shown
    assert "Convolution" in shown.partition("by kind:")[2].partition("by module:")[0]
    page = Path("page.html").read_text()
    assert all(text in page for text in ("[1, 4, 28, 38]", "Convolution", " ms", "fp16"))
    picture = json.loads(Path("net.patcher.json").read_text())["picture"]
    assert (picture["size"], picture["mean"], picture["std"][2]) == ([30, 40], [0.5] * 3, 0.4)

    Path("cut.png").write_bytes(b"\x89PNG")
    assert "cannot read the picture" in cli("check", "net.pt", "input=cut.png", status=2).stderr


def test_a_picture_of_16_bits_is_the_same_picture(tmp_path):
    pixels = np.random.default_rng(0).integers(0, 256, (5, 7))
    Image.fromarray((pixels * 257).astype(np.uint16)).save(tmp_path / "deep.png")
    assert np.array_equal(np.asarray(open_picture(tmp_path / "deep.png"))[..., 1], pixels)


def test_a_sound_at_another_rate(cli):
    torch.jit.script(nn.Tanh()).save("net.pt")
    soundfile.write("speech.wav", np.sin(np.arange(4800) / 9)[:, None].repeat(2, 1), 48_000)
    cli("convert", "net.pt", "input=speech.wav")
    assert patcher.load("net").manifest.inputs[0].shape == [1, 1600]


@pytest.mark.slow
def test_the_size_and_the_labels_are_the_processors(cli):
    sizes = dict(hidden_sizes=[8], depths=[1], embedding_size=4, id2label={0: "cat", 1: "dog"})
    T.ResNetForImageClassification(T.ResNetConfig(**sizes)).save_pretrained("pets")
    T.ViTImageProcessor(size={"height": 24, "width": 32}, image_std=0.25).save_pretrained("pets")
    save_photo("photo.png")
    assert "[1, 3, 24, 32]" in cli("convert", "hf:pets", "input=photo.png").stdout
    manifest = patcher.load("pets").manifest
    assert (manifest.labels, manifest.picture.colors) == (["cat", "dog"], "RGB")
    assert manifest.picture.std == pytest.approx([0.25] * 3)
