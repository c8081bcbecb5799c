"""The words in a sound file, without torch.

pnnx-patcher convert hf:openai/whisper-tiny --task generate
python transcribe.py whisper_tiny speech.wav
"""

import sys

import patcher

for piece in patcher.load(sys.argv[1], precision="default").transcribe(sys.argv[2]):
    print(piece, end="", flush=True)
print()
