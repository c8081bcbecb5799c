"""From a photograph to labelled boxes, with no torch.

pnnx-patcher convert hf:facebook/detr-resnet-50 input=photo.jpg
python detect.py detr_resnet_50 photo.jpg
"""

import json
import sys
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import patcher

LEAST_SCORE = 0.9

stem, path = sys.argv[1:]
manifest = json.loads(Path(f"{stem}.patcher.json").read_bytes())
wanted, photo = manifest["picture"], ImageOps.exif_transpose(Image.open(path)).convert("RGB")
pixels = np.asarray(photo.resize(wanted["size"][::-1], Image.Resampling.BILINEAR)) / 255
pixels = ((pixels - wanted["mean"]) / wanted["std"]).transpose(2, 0, 1)
found = patcher.load(stem)(pixels[None])

for logits, box in zip(found["logits"][0], found["pred_boxes"][0], strict=True):
    scores = np.exp(logits - np.logaddexp.reduce(logits))[:-1]  # the last class is "nothing"
    centre, size = box.reshape(2, 2) * photo.size
    if scores.max() >= LEAST_SCORE:
        corners = np.concatenate([centre - size / 2, centre + size / 2]).round().astype(int)
        print(manifest["labels"][scores.argmax()], f"{scores.max():.2f}", *corners)
