"""transformers, in whichever release is installed."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import patcher

pytestmark = pytest.mark.slow

TINY = {
    "vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 1, "intermediate_size": 24, "use_cache": False, "initializer_range": 0.2,
}  # fmt: skip
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
FAMILIES = {
    "Bert": ({}, {"SDPA", "LayerNorm", "Embed"}),
    "JetMoe": ({"num_local_experts": 4, "kv_channels": 8}, {"SDPA", "RMSNorm"}),
    "Llama": ({}, {"SDPA", "RMSNorm", "Embed"}),
    "Mixtral": ({"num_local_experts": 4}, {"SDPA", "RMSNorm"}),
    "Qwen2Moe": ({**EXPERTS, "shared_expert_intermediate_size": 8}, {"SDPA", "RMSNorm"}),
}


def tiny(family):
    config = getattr(transformers, f"{family}Config")(**TINY, **FAMILIES[family][0])
    return getattr(transformers, f"{family}Model")(config).eval()


def tokens(length, padding):
    mask = (torch.arange(length) < length - padding).long()[None]
    return {"input_ids": torch.randint(3, 50, (1, length)), "attention_mask": mask}


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_mask_at_dynamic_length_with_fused_layers(family, tmp_path):
    model = tiny(family)
    result = patcher.export(model, tmp_path / "m.pt", tokens(7, 2), tokens(12, 0), fp16=False)
    assert not [f for f in result.report.findings if f.code == "patch-target"]
    inputs = tokens(19, 6)
    expected = model(**inputs)
    assert type(result(**inputs)) is type(expected)
    actual = patcher.load(tmp_path / "m")(**inputs)["last_hidden_state"]
    np.testing.assert_allclose(actual, expected.last_hidden_state.detach(), atol=1e-4)
    lines = (tmp_path / "m.ncnn.param").read_text().splitlines()
    assert FAMILIES[family][1] <= {line.split()[0] for line in lines}


def test_a_local_folder_needs_no_inputs(cli):
    tiny("Bert").save_pretrained("my-bert")
    cli("convert", "hf:my-bert")
    assert patcher.load("my_bert")(**tokens(31, 4))["pooler_output"].shape == (1, 16)


def test_remote_code_runs_only_behind_its_flag(cli, command):
    tiny("Bert").save_pretrained("own")
    Path("own/own.py").write_text(
        "import pathlib, transformers\n"
        "pathlib.Path('ran').touch()\n"
        "class Config(transformers.BertConfig):\n    model_type = 'own'\n"
        "class Model(transformers.BertModel):\n    config_class = Config\n"
    )
    config = json.loads(Path("own/config.json").read_text())
    config |= {
        "model_type": "own",
        "auto_map": {"AutoConfig": "own.Config", "AutoModel": "own.Model"},
    }
    Path("own/config.json").write_text(json.dumps(config))
    assert "--trust-remote-code" in cli("convert", "hf:own", status=2).stderr
    assert not Path("ran").exists()
    command("convert", "hf:own", "--trust-remote-code", env={"HF_MODULES_CACHE": "modules"})
    assert Path("ran").exists()


@pytest.mark.sweep
def test_longformer_at_any_length_with_conditions_that_can_be_read(tmp_path):
    config = transformers.LongformerConfig(**TINY | {"num_hidden_layers": 1}, attention_window=8)
    model = transformers.LongformerModel(config).eval()
    patcher.export(model, tmp_path / "m.pt", tokens(21, 2), tokens(40, 0), fp16=False)
    loaded = patcher.load(tmp_path / "m")
    assert len(loaded.manifest.conditions) <= 1
    for inputs in tokens(5, 0), tokens(16, 3), tokens(100, 9):
        expected = model(**inputs).last_hidden_state.detach()
        np.testing.assert_allclose(loaded(**inputs)["last_hidden_state"], expected, atol=1e-4)
