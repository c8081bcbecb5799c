"""Library architectures and published weights. The scoreboard runs many more."""

import subprocess
import sys
from pathlib import Path

import models
import numpy as np
import pytest
import timm
import torch
import torchvision
import transformers
from torch import nn

import patcher

pytestmark = pytest.mark.sweep

CASES = {case.name: case for case in models.CASES}
NAMES = "vit swin t5 rt_detr whisper sd_unet f5_tts_dit_dynamic qwen_omni_dit qwen_omni_bigvgan"


@pytest.mark.parametrize("name", NAMES.split())
def test_architectures(name, converts):
    case = CASES[name]
    converted = converts(case.model(), *case.inputs(), inputs2=case.inputs2 and case.inputs2())
    converted.assert_matches(*(case.inputs3 or case.inputs)())


def test_deformable_convolution(converts):
    model = torchvision.ops.DeformConv2d(4, 6, (3, 2), stride=(1, 2), padding=1, groups=2)
    inputs = torch.randn(2, 4, 7, 8), torch.randn(2, 24, 7, 5), torch.rand(2, 12, 7, 5)
    assert "deformable_convolution" in converts(model, *inputs).patches


def test_transformer_encoder_with_padding(converts):
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    encoder = nn.TransformerEncoder(layer, 2, nn.LayerNorm(8)).eval()
    nn.init.normal_(encoder.norm.bias)
    padding = torch.arange(6) >= torch.tensor([[6], [4]])
    converts(lambda x, mask: encoder(x, None, mask), torch.randn(2, 6, 8), padding)


def test_timm_by_name(cli):
    cli("convert", "timm:resnet18.a1_in1k")
    x = torch.randn(1, 3, 224, 224)
    expected = timm.create_model("resnet18.a1_in1k", pretrained=True).eval()(x).detach()
    np.testing.assert_allclose(patcher.load("resnet18_a1_in1k")(x)["output"], expected, atol=0.05)


def test_the_sentence_embedding_example(tmp_path):
    script = Path(__file__).parents[2] / "examples" / "sentence_embedding.py"
    lines = subprocess.check_output([sys.executable, script, tmp_path], text=True).splitlines()
    alike, unlike = (float(line.split()[0]) for line in lines[-2:])
    assert alike > 0.5 > 0.2 > unlike


def test_distilgpt2_generates_the_same_tokens_from_weights_stored_once(cli):
    name = "distilbert/distilgpt2"
    cli("convert", f"hf:{name}", "fp16=0")
    model = transformers.AutoModelForCausalLM.from_pretrained(name)
    weights = sum(parameter.nbytes for parameter in model.parameters())
    assert Path("distilgpt2.ncnn.bin").stat().st_size <= 1.5 * weights

    prompt = transformers.AutoTokenizer.from_pretrained(name)("The ship left", return_tensors="pt")
    expected = model.generate(**prompt, max_new_tokens=20, do_sample=False)[0].tolist()
    converted, ids = patcher.load("distilgpt2"), prompt.input_ids[0].tolist()
    for _ in range(20):
        ids.append(int(converted([ids], [[1] * len(ids)])["logits"][0, -1].argmax()))
    assert ids == expected
