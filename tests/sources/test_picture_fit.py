"""The manifest's picture, in Python and in C++, is what the model's own preprocessing makes."""

from dataclasses import asdict

import numpy as np
import pytest
import timm
import transformers as T
from cpp_runs import raw_picture
from PIL import Image

from patcher.sources.picture_fit import fitted_picture


def square(side):
    return {"height": side, "width": side}


def by_transformers(kind, **settings):
    processor = getattr(T, f"{kind}ImageProcessor")(**settings)
    return lambda x: processor(Image.fromarray(x), return_tensors="pt").pixel_values[0].numpy()


def by_timm(**settings):
    usual = {"input_size": (3, 32, 32), "crop_pct": 0.8, "interpolation": "bicubic"}
    transform = timm.data.create_transform(**usual | settings)
    return lambda x: transform(Image.fromarray(x)).numpy()


KINDS = {
    "stretch": lambda: by_transformers("ViT", size={"height": 24, "width": 32}),
    "crop": lambda: by_transformers("CLIP", size={"shortest_edge": 64}, crop_size=square(56)),
    "stretch from 384 on": lambda: by_transformers("ConvNext", size={"shortest_edge": 384}),
    "stretch and crop": lambda: by_transformers("DeiT", size=square(64), crop_size=square(56)),
    "own margin": lambda: by_transformers(
        "Levit", size={"shortest_edge": 56}, crop_size=square(56)
    ),
    "pad all round": lambda: by_transformers("Donut", size={"height": 64, "width": 48}),
    "pad below": lambda: by_transformers("Sam", size={"longest_edge": 64}, pad_size=square(64)),
    "nearest": lambda: by_transformers("EfficientNet", size=square(24), resample=0),
    "blue first": lambda: by_transformers("MobileViT"),
    "pad on the right": lambda: by_transformers("PPOCRV5ServerRec"),
    "odd margin": lambda: by_timm(crop_pct=0.9),
    "squash": lambda: by_timm(crop_mode="squash"),
    "border": lambda: by_timm(crop_mode="border", crop_pct=1.0),
    "crop above 1": lambda: by_timm(crop_pct=1.15),
    "oblong": lambda: by_timm(input_size=(3, 32, 48), interpolation="lanczos"),
}


def photograph(width, height):
    coarse = np.random.default_rng(1).integers(0, 256, (12, 16, 3), np.uint8)
    return np.array(Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC))


def fitted(prepare):
    return fitted_picture("x", list(prepare(photograph(640, 480)).shape[1:]), prepare)


@pytest.mark.parametrize("kind", KINDS)
def test_the_picture_is_the_librarys(kind):
    picture = fitted(prepare := KINDS[kind]())
    for pixels in photograph(640, 480), photograph(301, 517):
        gaps = np.abs(picture.prepared(pixels) - prepare(pixels)).mean((1, 2))
        assert (gaps * picture.std).mean() * 255 < 2, picture


@pytest.mark.cpp
@pytest.mark.parametrize("kind", KINDS)
def test_cpp_prepares_it_as_python_does(kind, cpp, tmp_path):
    picture = fitted(KINDS[kind]())
    for pixels in photograph(640, 480), photograph(21, 37):
        job = {"wanted": asdict(picture), "picture": raw_picture(tmp_path / "pixels", pixels)}
        wanted = picture.prepared(pixels).ravel()
        np.testing.assert_allclose(cpp.jobs([job])[0], wanted, atol=1e-3 / min(picture.std))


def test_preprocessing_that_no_description_fits_gives_none():
    plain = by_timm()
    assert fitted(lambda pixels: plain(pixels)[:, :, ::-1]) is None
