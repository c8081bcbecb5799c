"""A small voice: phonemes to sound, through durations, a flow-matching solver and a vocoder.

    pnnx-patcher convert examples/voice.py:voice --task pipeline -o build/voice

Its weights are random, so it only hisses. `speak` is written as it would be for PyTorch alone.
"""

import torch
from torch import nn

encoder = nn.Sequential(nn.Embedding(64, 32), nn.Linear(32, 32))
durations = nn.Linear(32, 1)
denoiser = nn.Sequential(nn.Conv1d(64, 96, 5, padding=2), nn.GELU(), nn.Conv1d(96, 32, 1))
vocoder = nn.Sequential(
    nn.ConvTranspose1d(32, 16, 16, 16), nn.Tanh(), nn.Conv1d(16, 1, 7, padding=3)
)


def speak(phonemes, speed, steps):
    text = encoder(phonemes)
    frames = (durations(text).exp()[0, :, 0] * 3 / speed).ceil().long()
    text = text.repeat_interleave(frames, dim=1).mT
    mel = torch.randn_like(text)
    for t in torch.linspace(0, 1, steps + 1)[:-1]:
        mel = mel + denoiser(torch.cat([mel, text + t], 1)) / steps
    return vocoder(mel)


def voice():
    return speak, (torch.randint(64, (1, 12)), 1.0, 8), (torch.randint(64, (1, 20)), 1.3, 16)
