"""Checkpoints are loaded as their own library loads them, or are refused with the cause."""

import json
from pathlib import Path

import numpy as np
import pytest
import timm
import torch
import transformers as T
from generators import SMALL, lively

import patcher
from patcher.sources.hubs import from_hugging_face, from_timm
from patcher.sources.media import labels_of

BERT = T.BertConfig(
    vocab_size=40, hidden_size=16, num_hidden_layers=1, num_attention_heads=2, intermediate_size=32,
    max_position_embeddings=32, num_labels=1,
)  # fmt: skip
WORDS = "[PAD] [UNK] [CLS] [SEP] [MASK] who is there nobody here"


@pytest.fixture(autouse=True)
def _own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def saved(model, **changes):
    model.save_pretrained("m")
    tokenizer = T.BertTokenizer(vocab={word: n for n, word in enumerate(WORDS.split())})
    tokenizer.save_pretrained("m")
    path = Path("m/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))
    return tokenizer


def test_a_pair_of_sentences_keeps_its_token_types(cli):
    model = T.BertForSequenceClassification(BERT).eval()
    for weight in model.parameters():
        torch.nn.init.normal_(weight, std=0.5)
    pair = saved(model)("who is there", "nobody is here", return_tensors="pt")
    cli("convert", "hf:m", "fp16=0", "inputshape=[1,8],[1,8]", "inputshape2=[1,12],[1,12]")
    loaded, plain = patcher.load("m"), {key: pair[key] for key in ("input_ids", "attention_mask")}
    assert abs(model(**pair).logits - model(**plain).logits) > 0.01
    for inputs in pair, plain:
        np.testing.assert_allclose(
            loaded(**inputs)["logits"], model(**inputs).logits.detach(), atol=1e-3
        )


@pytest.mark.slow
@pytest.mark.parametrize(
    "pooling", ["mean", "cls", "max", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
)
def test_a_sentence_transformer_gives_its_librarys_embedding(pooling):
    from sentence_transformers import SentenceTransformer
    from sentence_transformers.sentence_transformer import modules

    tokenizer = saved(T.BertModel(BERT))
    steps = modules.Pooling(16, pooling), modules.Dense(16, 8), modules.Normalize()
    (own := SentenceTransformer(modules=[modules.Transformer("m"), *steps])).save("sentences")
    texts = ["who is there", "nobody is here nobody is there"]
    model = from_hugging_face("sentences", False).model
    found = model(**tokenizer(texts, padding=True, return_tensors="pt"))["sentence_embedding"]
    np.testing.assert_allclose(found.detach(), own.encode(texts), atol=1e-5)


@pytest.mark.slow
def test_the_published_reranker_and_embedder(cli):
    from sentence_transformers import SentenceTransformer

    name = "cross-encoder/ms-marco-MiniLM-L6-v2"
    cli("convert", f"hf:{name}")
    texts = ["Berlin has 3,520,031 registered inhabitants.", "Berlin is known for its museums."]
    tokenizer, loaded = T.AutoTokenizer.from_pretrained(name), patcher.load("ms_marco_MiniLM_L6_v2")
    model = T.AutoModelForSequenceClassification.from_pretrained(name)
    for text in texts:
        pair = tokenizer("How many people live in Berlin?", text, return_tensors="pt")
        assert loaded(**pair)["logits"].item() == pytest.approx(model(**pair)[0].item(), abs=0.02)

    name = "sentence-transformers/all-MiniLM-L6-v2"
    cli("convert", f"hf:{name}")
    tokens = T.AutoTokenizer.from_pretrained(name)(texts[0], return_tensors="np")
    found = patcher.load("all_MiniLM_L6_v2")(**tokens)["sentence_embedding"][0]
    np.testing.assert_allclose(found, SentenceTransformer(name).encode(texts[0]), atol=1e-3)


@pytest.mark.parametrize(
    ("model", "changes", "complaint"),
    [
        (T.BertModel, {"architectures": ["BertForSequenceClassification"]}, "lacks classifier"),
        (T.BertForMaskedLM, {"architectures": ["BertWithOurHead"]}, "would lose cls.predictions"),
        (
            T.BertModel,
            {"architectures": ["Own"], "auto_map": {"AutoModel": "own.Own"}},
            "--trust-remote-code",
        ),
    ],
)
def test_another_model_than_the_checkpoints_is_refused(model, changes, complaint):
    saved(model(BERT), **changes)
    with pytest.raises(patcher.UsageError, match=complaint):
        from_hugging_face("m", False)


def test_a_class_in_an_old_spelling_keeps_its_head():
    saved(lively(T.LlamaForCausalLM(T.LlamaConfig(**SMALL))), architectures=["LLaMAForCausalLM"])
    assert isinstance(from_hugging_face("m", False).model, T.LlamaForCausalLM)


def test_a_speech_model_that_is_not_whisper_loads():
    sizes = dict(d_model=16, encoder_layers=1, decoder_layers=1, conv_channels=16)
    T.Speech2TextForConditionalGeneration(T.Speech2TextConfig(**sizes)).save_pretrained("m")
    assert from_hugging_face("m", False).inputs is None


def test_labels_that_are_stored_by_index():
    names = {"label_names": {0: "cat", 1: "dog", 2: "eel"}}
    model = timm.create_model("test_resnet", num_classes=3)
    timm.models.save_for_hf(model, "m", model_config=names, safe_serialization=True)
    assert labels_of(from_timm("m").model) == ["cat", "dog", "eel"]


def test_a_checkpoint_gives_no_cache_with_the_users_own_inputs(cli):
    T.LlamaForCausalLM(T.LlamaConfig(**SMALL)).save_pretrained("m")
    np.savez("example.npz", input_ids=np.array([[5, 17, 40]]))
    assert "No errors found" in cli("check", "hf:m", "input=example.npz").stdout
