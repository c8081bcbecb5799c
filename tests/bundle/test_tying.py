"""A table that two graphs share is stored once."""

import pytest
import torch
import transformers as T
from generators import lively

import patcher

PROMPT = torch.tensor([[5, 170, 1400, 9, 1]])


def translator():
    """As in flan-t5, the encoder and the decoder share a table, and the head has its own."""
    config = T.T5Config(
        vocab_size=4000, d_model=32, d_kv=8, d_ff=32, num_layers=1, num_heads=2,
        decoder_start_token_id=0,
    )  # fmt: skip
    model = T.T5ForConditionalGeneration(config)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    return lively(model)


@pytest.mark.parametrize(
    ("options", "bytes_a_weight"),
    [
        ({"fp16": False}, 4.4),
        pytest.param({"quantize": "int8", "max_loss": 4}, 1.6, marks=pytest.mark.slow),
    ],
)
def test_an_encoder_reads_the_decoders_table(options, bytes_a_weight, tmp_path):
    model = translator()
    patcher.export(model, tmp_path / "m.pt", task="generate", **options)
    stored = sum(path.stat().st_size for path in tmp_path.glob("*.bin"))
    assert stored < bytes_a_weight * model.num_parameters()
    assert (tmp_path / "m_encoder.ncnn.bin").stat().st_size < model.shared.weight.numel()
    text = model.generate(PROMPT, max_new_tokens=6)
    wanted = model(PROMPT, decoder_input_ids=text).logits[0].detach()
    found = patcher.load(tmp_path / "m").logits_along(
        text[:, :1].numpy(), text[:, 1:].numpy(), PROMPT
    )
    assert (
        abs(found - wanted.numpy()).max() < (0.1 if "quantize" in options else 1e-3) * wanted.max()
    )
