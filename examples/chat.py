"""A conversation with a language model, without torch.

pnnx-patcher convert hf:HuggingFaceTB/SmolLM2-135M-Instruct --task generate
python chat.py SmolLM2_135M_Instruct
"""

import sys

import patcher

model, messages = patcher.load(sys.argv[1], precision="default"), []
for line in sys.stdin:
    messages.append({"role": "user", "content": line.strip()})
    answer = ""
    for piece in model.answer(messages, max_new_tokens=60):
        print(piece, end="", flush=True)
        answer += piece
    print()
    messages.append({"role": "assistant", "content": answer})
