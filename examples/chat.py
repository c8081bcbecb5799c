"""A conversation with a language model, without torch.

pnnx-patcher convert hf:HuggingFaceTB/SmolLM2-135M-Instruct --task generate
python chat.py SmolLM2_135M_Instruct
"""

import sys

import patcher

chat = patcher.load(sys.argv[1], precision="default").chat(max_new_tokens=60)
for line in sys.stdin:
    for piece in chat.send(line.strip()):
        print(piece, end="", flush=True)
    print()
