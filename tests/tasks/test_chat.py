"""Conversations, judged by transformers' `generate` on the whole history."""

import subprocess
import sys

import pytest
import transformers as T
from generators import SMALL, TEMPLATE, exported, lively, llama, save_with_tokenizer

import patcher

# It keeps only the first word of each earlier reply, as some templates drop the reasoning.
REWRITING = (
    "{% for m in messages %}{{ m.content.split()[0] if m.role == 'assistant' else m.content }} w4 "
    "{% endfor %}"
)
LONG = " ".join(f"w{5 + n * 7 % 90}" for n in range(80))
MODELS = {
    "attention": llama,
    "window": lambda: lively(
        T.Gemma3ForCausalLM(
            T.Gemma3TextConfig(
                **SMALL | {"max_position_embeddings": 400},
                head_dim=8,
                sliding_window=6,
                layer_types=["sliding_attention", "full_attention"],
            )
        )
    ),
    "plain_blobs": lambda: lively(
        T.MistralForCausalLM(
            T.MistralConfig(**SMALL, sliding_window=6, attn_implementation="eager")
        )
    ),
    "recurrent": lambda: lively(
        T.Lfm2ForCausalLM(T.Lfm2Config(**SMALL, layer_types=["conv", "full_attention"]))
    ),
}


def reply_of(model, tokenizer, messages, **settings):
    inputs = tokenizer.apply_chat_template(messages, return_tensors="pt", return_dict=True)
    ids = model.generate(inputs.input_ids, attention_mask=inputs.attention_mask, **settings)
    return tokenizer.decode(ids[0, inputs.input_ids.shape[1] :], skip_special_tokens=True)


def assert_same_reply(model, tokenizer, chat, text, **settings):
    settings = {"max_new_tokens": 7, **settings}
    history = [*chat.messages, {"role": "user", "content": text}]
    reply = "".join(chat.send(text, **settings))
    assert reply == reply_of(model, tokenizer, history, **settings)
    assert chat.messages == [*history, {"role": "assistant", "content": reply}]


@pytest.fixture(scope="module")
def assistant(tmp_path_factory):
    folder = tmp_path_factory.mktemp("assistant")
    model, tokenizer = save_with_tokenizer(llama(), folder / "source", TEMPLATE)
    return model, tokenizer, exported(model, folder)[0], folder


def test_a_turn_reads_only_its_new_tokens(assistant):
    model, tokenizer, loaded, _ = assistant
    chat = loaded.chat("w9 w10")
    assert_same_reply(model, tokenizer, chat, LONG)
    assert chat.tokens_read == 85
    assert_same_reply(model, tokenizer, chat, "w7 w8")
    assert chat.tokens_read <= 5 + 2  # the reply's last token, and any that its text hides
    assert_same_reply(model, tokenizer, chat, "w11", num_beams=3)
    assert_same_reply(model, tokenizer, chat, "w12")
    assert chat.messages[0] == {"role": "system", "content": "w9 w10"}


def test_a_full_context_leaves_the_conversation_usable(assistant):
    model, tokenizer, loaded, _ = assistant
    chat = loaded.chat()
    assert_same_reply(model, tokenizer, chat, LONG)
    with pytest.raises(patcher.UsageError, match="does not fit in the model's context of 200"):
        chat.send(f"{LONG} {LONG}")
    with pytest.raises(patcher.UsageError, match="does not fit"):
        list(chat.send(LONG))
    assert len(chat.messages) == 2
    assert_same_reply(model, tokenizer, chat, "w7")


def test_an_interrupted_reply_is_dropped(assistant, monkeypatch):
    model, tokenizer, loaded, _ = assistant
    chat, engine = loaded.chat(), loaded.loaded.engines["decoder"]
    assert_same_reply(model, tokenizer, chat, "w7 w8")
    next(left := chat.send("w20 w21"))
    assert_same_reply(model, tokenizer, chat, "w20 w22")
    with pytest.raises(patcher.UsageError, match="dropped when the next message"):
        next(left)

    def run_and_stop(*given, run=engine.run):
        run(*given)
        raise KeyboardInterrupt

    with monkeypatch.context() as patched, pytest.raises(KeyboardInterrupt):
        patched.setattr(engine, "run", run_and_stop)
        list(chat.send("w30 w31"))
    assert_same_reply(model, tokenizer, chat, "w30 w32")


def test_the_command(assistant):
    model, tokenizer, _, folder = assistant
    program = "import sys; sys.modules['torch'] = None; from patcher.cli.main import main; main()"
    command = [sys.executable, "-c", program, "chat", folder / "m", "--max-new-tokens", "5"]
    typed = f"\ufeffw7\r\n\r\n{LONG} {LONG} {LONG}\r\nw8\r\n"
    done = subprocess.run(command, input=typed, capture_output=True, encoding="utf-8", check=True)
    first, second = done.stdout.splitlines()
    history = [{"role": "user", "content": x} for x in ("w7", first, "w8")]
    assert second == reply_of(model, tokenizer, history, max_new_tokens=5)
    assert "does not fit" in done.stderr


@pytest.mark.parametrize(
    "kind", ["attention", *(pytest.param(x, marks=pytest.mark.slow) for x in [*MODELS][1:])]
)
def test_a_template_that_rewrites_earlier_turns(kind, tmp_path):
    model, tokenizer = save_with_tokenizer(MODELS[kind](), tmp_path / "source", REWRITING)
    model.set_attn_implementation("eager" if kind == "plain_blobs" else "sdpa")
    loaded, _ = exported(model, tmp_path)
    chat = loaded.chat()
    for text in "w7", LONG[:240], "w8 w9", LONG[:240], "w10":
        assert_same_reply(model, tokenizer, chat, text)
    assert chat.tokens_read <= 4
    windows = {blob.window for blob in loaded.manifest.inputs} - {None}
    assert windows == ({6} if kind in ("window", "plain_blobs") else set())
    assert loaded.manifest.inputs[0].shape[1] != 1  # so a prompt is read in chunks


@pytest.mark.slow
def test_a_sliding_windows_cache_is_bounded(tmp_path, monkeypatch):
    model = lively(T.MistralForCausalLM(T.MistralConfig(**SMALL, sliding_window=6)))
    loaded, _ = exported(model, tmp_path)
    engine, heights = loaded.loaded.engines["decoder"], []

    def measured(inputs, sizes, run=engine.run):
        heights.extend(x.mat.h for x in inputs.values() if hasattr(x, "mat"))
        return run(inputs, sizes)

    monkeypatch.setattr(engine, "run", measured)
    ids = loaded.generate([[5, 9]], max_new_tokens=190)
    assert (
        ids.tolist()
        == model.generate(
            model.dummy_inputs["input_ids"].new([[5, 9]]), max_new_tokens=190
        ).tolist()
    )
    assert max(heights) == 6 + 63
