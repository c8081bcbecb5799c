"""`predict`, from a file or a text to what the results mean."""

import json

import numpy as np
import pytest
import torch
import transformers as T
from generators import save_with_tokenizer
from PIL import Image
from torch import nn

import patcher
from patcher.sources.picture_fit import photograph


def saved(folder, model, processor):
    for part in model.eval(), processor:
        part.save_pretrained(folder)
    return model, processor


def predicted(cli, *words):
    return json.loads(cli("predict", *words, "--json").stdout)


def test_a_classifier_and_photographs_as_cameras_save_them(cli):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    names = dict(enumerate(["ant", "bee", "cat", "dog", "eel", "fox"]))
    config = T.ViTConfig(**sizes, image_size=32, id2label=names, initializer_range=0.3)
    processor = T.ViTImageProcessor(size={"height": 32, "width": 32})
    model, _ = saved("vit", T.ViTForImageClassification(config), processor)
    cli("convert", "hf:vit", "fp16=0")
    colour = Image.fromarray(photograph((60, 90)))
    grey, turned = colour.convert("L"), Image.Exif()
    turned[0x0112] = 6
    colour.save("colour.png")
    colour.rotate(90, expand=True).save("colour, turned.png", exif=turned)
    colour.convert("RGBA").save("colour, alpha.png")
    colour.convert("CMYK").save("colour, cmyk.tiff")
    grey.save("grey.png")
    Image.fromarray(np.asarray(grey).astype(np.uint16) * 257).save("grey, deep.png")
    for clean, files in (
        (colour, ["colour.png", "colour, turned.png", "colour, alpha.png", "colour, cmyk.tiff"]),
        (grey.convert("RGB"), ["grey.png", "grey, deep.png"]),
    ):
        chances, classes = model(**processor(clean, return_tensors="pt")).logits.softmax(1).topk(5)
        for rows in (predicted(cli, "vit", file)["labels"] for file in files):
            assert [x["label"] for x in rows] == [names[n] for n in classes[0].tolist()]
            assert [x["score"] for x in rows] == pytest.approx(chances[0].tolist(), abs=0.01)
    assert "cannot read the picture" in cli("predict", "vit", __file__, status=2).stderr
    drawn = cli("predict", "vit", "grey.png", "--draw", "out.png", status=2)
    assert "only boxes or a mask" in drawn.stderr


class Boxes(nn.Module):
    def forward(self, x):
        boxes = torch.tensor([[4.0, 8, 16, 24], [0, 0, 2, 2]]) + 0 * x.mean()
        return {"boxes": boxes, "scores": boxes[:, 2] / 20, "labels": boxes[:, 0].long()}


def export_for_pictures(model):
    patcher.export(model.eval(), "m.pt", torch.rand(1, 3, 32, 32), fp16=False, mean=[0])


def test_boxes_are_given_and_drawn_in_the_photographs_own_pixels(cli):
    export_for_pictures(Boxes())
    Image.new("RGB", (320, 640)).save("photo.png")
    (row,) = predicted(cli, "m", "photo.png", "--draw", "out.png")["boxes"]
    assert (row["class"], row["box"]) == (4, pytest.approx([40, 160, 160, 480]))
    assert Image.open("out.png").getbbox() == (40, 160, 161, 481)
    assert "80.0%  class 4  [40, 160, 160, 480]" in cli("predict", "m", "photo.png").stdout
    assert "write over" in cli("predict", "m", "photo.png", "--draw", "photo.png", status=2).stderr


def test_a_mask(cli):
    class Bright(nn.Module):
        def forward(self, x):
            return x.mean(1, keepdim=True) - 0.5

    export_for_pictures(Bright())
    photo = Image.new("RGB", (64, 64))
    photo.paste("white", (0, 0, 16, 64))
    photo.save("photo.png")
    rows = predicted(cli, "m", "photo.png", "--draw", "out.png")["mask"]
    assert [(x["class"], x["share"]) for x in rows] == [(0, 0.75), (1, 0.25)]
    changed = np.any(np.asarray(Image.open("out.png")) != np.asarray(photo), (0, 2))
    assert changed.tolist() == [True] * 16 + [False] * 48


def test_a_text_gives_vectors(cli, tmp_path):
    sizes = dict(hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=16)
    model = T.BertModel(T.BertConfig(**sizes, vocab_size=96))
    model, tokenizer = save_with_tokenizer(model, tmp_path / "bert")
    cli("convert", "hf:bert", "fp16=0")
    rows = predicted(cli, "bert", "w7 w8 w20")["vectors"]
    wanted = model(**tokenizer("w7 w8 w20", return_tensors="pt")).last_hidden_state
    np.testing.assert_allclose(np.array(rows[0]["values"])[:, :3], wanted.detach(), atol=1e-4)


def test_files_that_do_not_say_what_they_take(cli):
    patcher.export(nn.Linear(3, 2), "m.pt", torch.rand(1, 3))
    assert "does not say how" in cli("predict", "m", "photo.png", status=2).stderr
