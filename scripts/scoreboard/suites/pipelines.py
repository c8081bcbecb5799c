"""Whole pipelines from f5-tts, diffusers, transformers and torchvision, with random weights.

Each entry of `PIPELINES` builds an `Example`. Its function is deterministic.
"""

import importlib
import sys
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from unittest.mock import MagicMock, patch

import torch
import torch.nn.functional as F
from model_kit import f5_backbone, randomise
from torch import nn, randint, randn

TOY_DIT = dict(dim=64, depth=2, heads=2, dim_head=32, ff_mult=2, text_dim=32, conv_layers=1)
REAL_DIT = dict(dim=1024, depth=22, heads=16, ff_mult=2, text_dim=512, conv_layers=4)


@dataclass(frozen=True)
class Example:
    function: Callable[..., Any]
    networks: nn.Module
    inputs: Callable[[int], tuple]  # 0 and 1 give the export's examples, and 2 what it never sees


def _random(model: nn.Module, gain: float = 0.7) -> Any:
    return randomise(model, (), gain).eval()


def f5_sampler(**config: Any) -> Any:
    """F5-TTS's `CFM`, from a package that was installed without its audio libraries."""
    dit = f5_backbone("dit").DiT(mel_dim=100, text_num_embeds=256, **config)
    missing = ("torchaudio", "librosa", "librosa.filters", "rjieba", "pypinyin")
    with patch.dict(sys.modules, {name: MagicMock() for name in missing}):
        sampler = importlib.import_module("f5_tts.model.cfm").CFM
    mel = nn.Identity()
    mel.n_mel_channels = 100
    return _random(sampler(dit, mel_spec_module=mel))


def f5_tts() -> Example:
    """With a reference and a text of any length."""
    model = f5_sampler(**TOY_DIT)

    def speak(reference, text, duration, steps):
        options = {"cfg_strength": 2.0, "sway_sampling_coef": -1.0}
        return model.sample(reference, text, duration, steps=steps, **options)[0]

    def inputs(n):
        reference, text = randn(1, 12 + 5 * n, 100), randint(256, (1, 9 + 4 * n))
        return reference, text, torch.tensor([40 + 17 * n]), (8, 5, 8)[n]

    return Example(speak, model, inputs)


def tiny_stable_diffusion(tokenizer: Any = None, scheduler: str = "DDIMScheduler") -> Any:
    import diffusers
    from transformers import CLIPTextConfig, CLIPTextModel

    sizes = dict(hidden_size=16, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text = CLIPTextModel(
        CLIPTextConfig(
            vocab_size=len(tokenizer or range(99)), bos_token_id=0, eos_token_id=2, **sizes
        )
    )
    unet = diffusers.UNet2DConditionModel(
        sample_size=8,
        block_out_channels=(16, 32),
        layers_per_block=1,
        norm_num_groups=4,
        cross_attention_dim=16,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("CrossAttnUpBlock2D", "UpBlock2D"),
    )
    vae = diffusers.AutoencoderKL(block_out_channels=(16,), norm_num_groups=4)
    solver = getattr(diffusers, scheduler)(steps_offset=1)
    parts = _random(vae, 0.5), _random(text), tokenizer, _random(unet), solver
    pipe = diffusers.StableDiffusionPipeline(*parts, None, None, requires_safety_checker=False)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def _diffusion(scheduler: str) -> Example:
    pipe = tiny_stable_diffusion(None, scheduler)

    def draw(ids, other_ids, steps, guidance):
        wanted, unwanted = (pipe.text_encoder(x)[0] for x in (ids, other_ids))
        texts = {"prompt_embeds": wanted, "negative_prompt_embeds": unwanted}
        return pipe(**texts, num_inference_steps=steps, guidance_scale=guidance, output_type="np")

    networks = nn.ModuleList([pipe.text_encoder, pipe.unet, pipe.vae])
    return Example(draw, networks, lambda n: (*randint(99, (2, 1, 8)), (10, 6, 10)[n], 3.0 + 2 * n))


def multistep_diffusion() -> Example:
    return _diffusion("DPMSolverMultistepScheduler")


def ancestral_diffusion() -> Example:
    """It draws noise at every step."""
    return _diffusion("EulerAncestralDiscreteScheduler")


def token2wav() -> Example:
    """Qwen2.5-Omni's DiT with its Runge-Kutta solver, and then BigVGAN."""
    from transformers import Qwen2_5OmniToken2WavConfig, Qwen2_5OmniToken2WavModel

    dit = dict(hidden_size=64, num_hidden_layers=2, num_attention_heads=2, head_dim=32, emb_dim=32)
    dit |= dict(num_embeds=64, mel_dim=16, enc_emb_dim=16, enc_dim=16, enc_attention_channels=8)
    dit |= dict(enc_channels=[16, 16, 16, 16, 48], enc_se_channels=8, block_size=4)
    dit |= dict(look_ahead_layers=[1], look_backward_layers=[0])
    vocoder = dict(mel_dim=16, upsample_initial_channel=32, upsample_rates=[4, 2])
    vocoder |= dict(upsample_kernel_sizes=[8, 4], resblock_kernel_sizes=[3])
    vocoder |= dict(resblock_dilation_sizes=[[1, 3, 5]])
    config = Qwen2_5OmniToken2WavConfig(dit_config=dit, bigvgan_config=vocoder)
    model = _random(Qwen2_5OmniToken2WavModel(config), 0.4)

    def inputs(n):
        return randint(64, (1, 8 + 5 * n)), randn(1, 16), randn(1, 20, 16), (4, 6, 4)[n]

    return Example(model, model, inputs)


def raft() -> Example:
    from torchvision.models.optical_flow import raft_small

    model = _random(raft_small())

    def flow(first, second, updates):
        return model(first, second, num_flow_updates=updates)[-1]

    return Example(flow, model, lambda n: (*randn(2, 1, 3, 128, 128).tanh(), (8, 4, 8)[n]))


def _convolutions(*widths: int, stride: int = 1) -> nn.Module:
    layers = [x for a, b in pairwise(widths) for x in (nn.Conv2d(a, b, 3, stride, 1), nn.ReLU())]
    return nn.Sequential(*layers[:-1])


def tiles() -> Example:
    """Overlapping tiles, of which those at the edges are smaller, blended by their mean."""
    model = _random(_convolutions(3, 48, 48, 3), 1.4)

    def restore(picture):
        total, covered = torch.zeros_like(picture), torch.zeros_like(picture[:, :1])
        for top in range(0, picture.shape[2], 16):
            for left in range(0, picture.shape[3], 16):
                tile = ..., slice(top, top + 20), slice(left, left + 20)
                total[tile] += model(picture[tile])
                covered[tile] += 1
        return total / covered

    return Example(restore, model, lambda n: (torch.rand(1, 3, 32 + 16 * n, 48 + 21 * n),))


def reader() -> Example:
    """A crop for each line that a detector finds, and its letters by greedy CTC."""
    from torchvision.ops import nms

    detector, features = _random(_convolutions(1, 16, 3, stride=4), 1.4), _convolutions(1, 32, 32)
    letters = nn.Linear(32 * 8, 9)
    networks = nn.ModuleList([detector, _random(features, 1.4), _random(letters, 2)])

    def read(page):
        cells = detector(page)[0]
        places = (cells[0] > cells[0].mean() + cells[0].std()).nonzero()
        scores, wide, high = cells[:, places[:, 0], places[:, 1]]
        corners = places.flip(1) * 16.0
        boxes = torch.cat([corners, corners + 4 + 30 * torch.stack([wide, high], 1).sigmoid()], 1)
        text = [torch.zeros(0, dtype=torch.long)]
        for left, top, right, bottom in boxes[nms(boxes, scores, 0.2)].long().tolist():
            crop = F.interpolate(page[..., top:bottom, left:right], (8, 24), mode="bilinear")
            best = letters(features(crop)[0].flatten(0, 1).T).argmax(-1).unique_consecutive()
            text.append(best[best != 0])
        return torch.cat(text)

    return Example(read, networks, lambda n: (randn(1, 1, 64 + 32 * n, 96),))


PIPELINES = {
    build.__name__: build
    for build in (f5_tts, multistep_diffusion, ancestral_diffusion, token2wav, raft, tiles, reader)
}
