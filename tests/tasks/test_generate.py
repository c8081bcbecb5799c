"""Models that generate, judged by transformers' own `generate`."""

import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers as T
from arm_runs import EMULATOR_CACHE, needs_arm
from generators import (
    PROMPT,
    SMALL,
    assert_same_tokens,
    exported,
    lively,
    llama,
    save_with_tokenizer,
)

import patcher
from patcher.net.layers import read_layers
from patcher.runtime.noise import Random
from patcher.runtime.sampling import Settings, pick

EXAMPLES = Path(__file__).parents[2] / "examples"
BART = dict(
    vocab_size=96, d_model=16, encoder_layers=1, decoder_layers=1, encoder_ffn_dim=32,
    decoder_ffn_dim=32, encoder_attention_heads=2, decoder_attention_heads=2,
)  # fmt: skip


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    model, tokenizer = save_with_tokenizer(llama(), folder / "source")
    loaded, report = exported(model, folder)
    return model, tokenizer, loaded, report, folder


def test_a_decoder(chat):
    model, _, loaded, report, folder = chat
    for ids in (PROMPT, PROMPT[:, :1], torch.randint(3, 96, (1, 170))):
        assert_same_tokens(model, loaded, ids)
    assert_same_tokens(model, loaded, repetition_penalty=1.6, no_repeat_ngram_size=2)
    first, second = loaded.generate(PROMPT, max_new_tokens=2)[0, -2:].tolist()
    assert_same_tokens(model, loaded, eos_token_id=second)
    assert_same_tokens(model, loaded, eos_token_id=second, min_new_tokens=4, forced_eos_token_id=7)
    assert_same_tokens(model, loaded, begin_suppress_tokens=[first], suppress_tokens=[second])
    assert list(loaded.stream(PROMPT, max_new_tokens=2)) == [first, second]
    padded = loaded.generate([[0, *PROMPT[0]], [8] * 6], attention_mask=[[0] + [1] * 5, [1] * 6])
    assert padded[0, 6:8].tolist() == [first, second]

    assert report.findings == []
    assert all(blob.is_opaque for blob in loaded.manifest.inputs if blob.role == "cache")
    assert (folder / "m.ncnn.param").read_text().count(" 7=1") == 2
    assert (folder / "m.ncnn.bin").stat().st_size < 1.02 * 4 * model.num_parameters()


@pytest.mark.parametrize("early_stopping", [False, True, "never"])
@pytest.mark.parametrize("length_penalty", [1.0, 0.0, 2.0])
def test_beams(early_stopping, length_penalty, chat):
    model, _, loaded, *_ = chat
    search = {"early_stopping": early_stopping, "length_penalty": length_penalty}
    ends = loaded.generate(PROMPT, num_beams=4, max_new_tokens=9)[0, -6::2].tolist()
    assert_same_tokens(model, loaded, num_beams=4, eos_token_id=ends, **search)
    assert_same_tokens(model, loaded, num_beams=2, eos_token_id=ends[0], min_length=9, **search)


def test_beams_with_further_settings(chat):
    model, _, loaded, *_ = chat
    first, second, third = loaded.generate(PROMPT, num_beams=3, max_new_tokens=3)[0, -3:].tolist()
    for settings in (
        {"bad_words_ids": [[first, second], [third]], "renormalize_logits": True},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "forced_eos_token_id": 7},
        {"encoder_no_repeat_ngram_size": 1},
    ):
        assert_same_tokens(model, loaded, num_beams=3, **settings)
    drawn = [
        loaded.generate(PROMPT, num_beams=2, do_sample=True, temperature=9, seed=n).tolist()
        for n in (1, 1, 2)
    ]
    assert drawn[0] == drawn[1] != drawn[2]


def test_sampling_is_seeded_and_the_context_ends_a_text(chat):
    loaded = chat[2]
    a, b, c = (
        loaded.generate(PROMPT, do_sample=True, temperature=3, seed=n).tolist() for n in (1, 1, 2)
    )
    assert a == b != c
    assert loaded.generate([[5] * 198], max_new_tokens=50).shape == (1, 201)


@pytest.mark.parametrize(
    ("ids", "settings", "complaint"),
    [
        ([[5] * 201], {}, "201 tokens, and the model's context is 200"),
        ([[]], {}, "empty"),
        ([[5, 96]], {}, "from 0 to 95"),
        ([[0.5]], {}, "integers"),
        (PROMPT, {"top_q": 1}, "did you mean top_"),
        (PROMPT, {"num_beams": 0}, "num_beams must be a whole number"),
        (PROMPT, {"do_sample": True, "temperature": 0}, "above 0"),
    ],
)
def test_a_bad_call(ids, settings, complaint, chat):
    with pytest.raises(patcher.UsageError, match=complaint):
        chat[2].generate(ids, **settings)


def test_the_command_uses_the_chat_template_and_no_torch(chat):
    model, tokenizer, _, _, folder = chat
    messages = [{"role": "user", "content": "w7 w8 {{ 1 }}"}]
    inputs = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_tensors="pt", return_dict=True
    )
    answer = model.generate(inputs.input_ids, max_new_tokens=6)[0, inputs.input_ids.shape[1] :]
    program = "import sys; sys.modules['torch'] = None; from patcher.cli.main import main; main()"
    words = "generate", folder / "m", messages[0]["content"], "--max-new-tokens", "6"
    text, speed = subprocess.check_output(
        [sys.executable, "-c", program, *words], text=True
    ).splitlines()
    assert text == tokenizer.decode(answer, skip_special_tokens=True)
    assert speed.endswith("tokens a second")


def test_the_chat_example(chat):
    command = [sys.executable, EXAMPLES / "chat.py", chat[4] / "m"]
    first, second = subprocess.check_output(command, input="w7\nw7\n", text=True).splitlines()
    assert first == "".join(chat[2].answer("w7", max_new_tokens=60)) != second


def test_what_cannot_generate_is_refused(cli):
    with pytest.raises(patcher.UsageError, match="with `generate`, not Linear"):
        patcher.export(torch.nn.Linear(2, 2), "m.pt", torch.ones(1, 2), task="generate")
    plain = Path(__file__).parents[1] / "data" / "format1" / "net"
    assert "--task generate" in cli("generate", plain, "text", status=2).stderr


def test_the_chances_of_a_sample_are_transformers():
    logits, random = np.log([0.05, 0.4, 0.1, 0.25, 0.2], dtype=np.float32), Random(0)
    scores = torch.from_numpy(logits)[None]
    for warper in (T.TemperatureLogitsWarper(2.0), T.TopKLogitsWarper(4), T.TopPLogitsWarper(0.7)):
        scores = warper(None, scores)
    settings = Settings(do_sample=True, temperature=2, top_k=4, top_p=0.7)
    drawn = [pick(logits, settings, random) for _ in range(3000)]
    np.testing.assert_allclose(
        np.bincount(drawn, minlength=5) / 3000, scores.softmax(-1)[0], atol=0.03
    )


KINDS = {
    "window": lambda: T.MistralForCausalLM(T.MistralConfig(**SMALL, sliding_window=6)),
    "plain_blobs": lambda: T.Gemma2ForCausalLM(
        T.Gemma2Config(**SMALL, head_dim=8, sliding_window=6, attn_implementation="eager")
    ),
    "alibi": lambda: T.BloomForCausalLM(T.BloomConfig(vocab_size=96, hidden_size=16, n_layer=1)),
    "positions": lambda: T.GPT2LMHeadModel(
        T.GPT2Config(vocab_size=96, n_embd=24, n_layer=1, n_positions=40)
    ),
    "recurrent": lambda: T.MambaForCausalLM(
        T.MambaConfig(vocab_size=96, hidden_size=16, num_hidden_layers=1)
    ),
    "recurrent_heads": lambda: T.Mamba2ForCausalLM(
        T.Mamba2Config(
            vocab_size=96, hidden_size=16, num_hidden_layers=1, num_heads=4, head_dim=8, n_groups=2
        )
    ),
    "hybrid": lambda: T.Lfm2ForCausalLM(
        T.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"])
    ),
    "no_cache": lambda: T.OpenAIGPTLMHeadModel(
        T.OpenAIGPTConfig(vocab_size=96, n_embd=24, n_layer=1)
    ),
    "buckets": lambda: T.T5ForConditionalGeneration(
        T.T5Config(
            vocab_size=96, d_model=16, d_kv=4, d_ff=32, num_layers=1, decoder_start_token_id=0
        )
    ),
    "encoder": lambda: T.BartForConditionalGeneration(T.BartConfig(**BART)),
}


@pytest.mark.slow
@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_cache(kind, tmp_path):
    model = lively(KINDS[kind]())
    loaded, report = exported(model, tmp_path)
    assert_same_tokens(model, loaded, use_cache=kind != "no_cache")
    assert_same_tokens(model, loaded, use_cache=kind != "no_cache", num_beams=3)
    assert loaded.manifest.inputs[0].shape[1] != 1  # so a prompt is read in chunks
    assert ("no-cache" in {f.code for f in report.findings}) == (kind == "no_cache")


def test_an_encoder_with_a_head_is_refused_as_its_own_generate_forgets(tmp_path):
    model = lively(T.BertLMHeadModel(T.BertConfig(**SMALL)))
    with pytest.raises(patcher.ExportError, match=r"(?s)loses the earlier tokens.*is_decoder=True"):
        exported(model, tmp_path)


@pytest.mark.slow
@needs_arm
def test_on_arm_and_on_vulkan(tmp_path, monkeypatch):
    monkeypatch.setenv("PNNX_PATCHER_CACHE", EMULATOR_CACHE)
    _, report = exported(llama(), tmp_path, fp16=True, target=["ncnn-arm", "ncnn-vulkan"])
    arm, vulkan = report.targets
    assert (arm.name, arm.method[:6], arm.summary[:5]) == ("ncnn-arm", "run on", "error")
    on_vulkan = 0 if "not-run" in {f.code for f in report.findings} and not os.getenv("CI") else 3
    assert (vulkan.name, vulkan.summary.count(" on Vulkan with ")) == ("ncnn-vulkan", on_vulkan)
    assert report.repeats == 3


@pytest.mark.slow
def test_whisper_transcribes_any_rate_and_length(cli):
    import soundfile
    import soxr

    cli("convert", "hf:openai/whisper-tiny", "--task", "generate", "fp16=0")
    sentence = "The weather is very nice today, and we are going to the park."
    subprocess.run(["espeak-ng", "-s", "130", "-w", "said.wav", sentence], check=True)
    samples, rate = soundfile.read("said.wav")
    model = T.WhisperForConditionalGeneration.from_pretrained("openai/whisper-tiny")
    extractor = T.WhisperFeatureExtractor.from_pretrained("openai/whisper-tiny")
    features = extractor(
        soxr.resample(samples, rate, 16_000), sampling_rate=16_000, return_tensors="pt"
    )
    loaded = patcher.load("whisper_tiny")
    for options in ({}, {"language": "german", "task": "translate", "max_new_tokens": 9}):
        wanted = model.generate(**features, **options)
        assert loaded.generate(**features, **options).tolist() == wanted.tolist()
    tokenizer = T.AutoTokenizer.from_pretrained("openai/whisper-tiny")
    heard = tokenizer.decode(model.generate(**features)[0], skip_special_tokens=True)
    example = [sys.executable, EXAMPLES / "transcribe.py", "whisper_tiny", "said.wav"]
    assert subprocess.check_output(example, text=True).strip() == heard.strip()
    assert heard.endswith("we are going to the park.")

    speech = soxr.resample(np.tile(np.pad(samples, (0, 3 * rate)), 5), rate, 16_000)
    whole = {"truncation": False, "padding": "longest", "return_tensors": "pt"}
    features = extractor(speech, sampling_rate=16_000, **whole).input_features
    wanted = model.generate(features, return_timestamps=True, return_segments=True)
    got = loaded.generate(input_features=features, return_timestamps=True, return_segments=True)
    assert features.shape[-1] > 3000
    assert got["sequences"].tolist() == wanted["sequences"].tolist()
    times = [
        [(float(x["start"]), float(x["end"])) for x in y["segments"][0]] for y in (got, wanted)
    ]
    np.testing.assert_allclose(*times)

    soundfile.write("long.flac", np.stack([speech, speech], 1), 16_000)
    words = "generate", "whisper_tiny", "--audio", "long.flac", "--timestamps", "--json"
    said = json.loads(cli(*words).stdout)
    assert said["text"].count("going to the park") == 5
    assert said["segments"][-1]["end"] > 30
    assert "not a WAV" in cli("generate", "whisper_tiny", "--audio", __file__, status=2).stderr


def test_the_profile_is_of_the_joined_files(tmp_path):
    _, report = exported(llama(), tmp_path, profile=True)
    (param,) = tmp_path.glob("*.param")
    shipped = {x.name for x in read_layers(param) if x.kind != "Input"}
    assert {x.name for x in report.profile} == shipped
    assert any("self_attn" in x.module for x in report.profile)


def test_verify_takes_a_generators_files(chat, cli):
    *_, folder = chat
    words = "verify", f"hf:{folder / 'source'}", "--ncnn", folder / "m.ncnn.param"
    assert "a run of 24 calls" in cli(*words).stdout
    other = llama()
    torch.nn.init.normal_(other.model.layers[1].mlp.up_proj.weight)
    save_with_tokenizer(other, Path("other"))
    assert "error[mismatch]" in cli("verify", "hf:other", *words[2:], status=1).stdout
