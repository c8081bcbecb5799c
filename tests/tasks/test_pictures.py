"""Pictures and sounds in a prompt, judged by transformers' own processor and `generate`."""

import subprocess
import sys

import numpy as np
import pytest
import torch
import transformers as T
from cpp_runs import raw_picture
from generators import exported
from PIL import Image
from tokenizers import Tokenizer, models, pre_tokenizers
from vision_language import prompts, small_model

import patcher
from patcher.sources.picture_fit import photograph

GREEDY = {"max_new_tokens": 8, "do_sample": False}
TEMPLATE = (
    "{% for m in messages %}{% for part in m.content %}"
    "{{ MARK if part.type == 'image' else part.text }} {% endfor %}w4 {% endfor %}"
)


def first_prompt(model):
    for inputs in prompts(model):
        inputs["attention_mask"] = torch.ones_like(inputs["input_ids"])
        try:
            return inputs, model.generate(**inputs, **GREEDY)
        except (RuntimeError, ValueError, TypeError, AttributeError):
            continue
    raise AssertionError("no prompt fits")


def tokenizer_for(model, spellings, **named):
    """`spellings` has the special tokens, by id."""
    words = {spellings.get(n, f"w{n}"): n for n in range(model.config.get_text_config().vocab_size)}
    own = Tokenizer(models.WordLevel(words, unk_token="w1"))
    own.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    own.add_special_tokens([*spellings.values()])
    return T.PreTrainedTokenizerFast(tokenizer_object=own, extra_special_tokens=named)


def with_patches():
    model = small_model("Qwen2VLForConditionalGeneration")
    tokenizer = tokenizer_for(model, {model.config.image_token_id: "<|image_pad|>"})
    pictures = T.Qwen2VLImageProcessor(min_pixels=56 * 56, max_pixels=140 * 140)
    template = TEMPLATE.replace("MARK", "'w7 <|image_pad|>'")
    return model, T.Qwen2VLProcessor(pictures, tokenizer, T.Qwen2VLVideoProcessor(), template)


def with_tiles():
    model = small_model("Idefics3ForConditionalGeneration")
    marks = ["<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{a}_col_{b}>" for a in (1, 2) for b in (1, 2)]
    spellings = {model.config.image_token_id: "<image>", **dict(enumerate(marks, 290))}
    side = model.config.vision_config.image_size
    pictures = T.Idefics3ImageProcessor(
        size={"longest_edge": 2 * side}, max_image_size={"longest_edge": side}
    )
    template, tokenizer = TEMPLATE.replace("MARK", "'<image>'"), tokenizer_for(model, spellings)
    return model, T.Idefics3Processor(pictures, tokenizer, image_seq_len=16, chat_template=template)


def with_one_size():
    model = small_model("Gemma3ForConditionalGeneration")
    config, names = model.config, {x: f"<{x}>" for x in ("image_token", "boi_token", "eoi_token")}
    tokenizer = tokenizer_for(model, {getattr(config, f"{x}_id"): names[x] for x in names}, **names)
    pictures = T.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), 128))
    return model, T.Gemma3Processor(
        pictures, tokenizer, TEMPLATE.replace("MARK", "'<boi_token>'"), 16
    )


@pytest.mark.slow
@pytest.mark.parametrize("make", [with_patches, with_tiles, with_one_size])
@pytest.mark.cpp
def test_a_conversation_about_pictures(make, cpp, tmp_path):
    torch.manual_seed(0)
    model, processor = make()
    for part in model, processor:
        part.save_pretrained(tmp_path / "source")
    model = type(model).from_pretrained(tmp_path / "source")
    loaded, report = exported(model, tmp_path)
    assert not [finding for finding in report.findings if finding.code.startswith("no-")]
    inputs, wanted = first_prompt(model)
    assert loaded.generate(**inputs, **GREEDY).tolist() == wanted.tolist()

    wide, tall = (Image.fromarray(photograph(shape)) for shape in ((70, 190), (250, 160)))
    wide.save(tmp_path / "wide.png")
    chat, history, replies, turns = loaded.chat(**GREEDY), [], [], []
    for text, pictures in ("w8 w9", [wide]), ("w10", []), ("w11", [tall, wide]):
        parts = [*({"type": "image", "image": x} for x in pictures), {"type": "text", "text": text}]
        history.append({"role": "user", "content": parts})
        inputs = processor.apply_chat_template(
            history, tokenize=True, return_dict=True, return_tensors="pt"
        )
        ids = model.generate(**inputs, **GREEDY)[0, inputs["input_ids"].shape[1] :]
        replies.append("".join(chat.send(text, pictures)))
        assert replies[-1] == processor.decode(ids, skip_special_tokens=True)
        assert pictures or chat.tokens_read < 12
        history.append({"role": "assistant", "content": [{"type": "text", "text": replies[-1]}]})
        shown = [raw_picture(tmp_path / f"{x.width}.raw", x) for x in pictures]
        turns.append({"text": text, "pictures": shown, **GREEDY})
    assert [said["text"] for said in cpp.talk(tmp_path / "m", *turns)] == replies

    program = "import sys; sys.modules['torch'] = None; from patcher.cli.main import main; main()"
    words = "generate", tmp_path / "m", "w8 w9", "--image", tmp_path / "wide.png"
    command = [sys.executable, "-c", program, *words, "--max-new-tokens", "8"]
    assert subprocess.check_output(command, text=True).splitlines()[0] == replies[0]
    with pytest.raises(patcher.UsageError, match="cannot read the picture"):
        chat.send("w8", [__file__])


def test_pictures_with_no_processor(tmp_path):
    torch.manual_seed(0)
    model = small_model("LlavaForConditionalGeneration")
    (loaded, _), (inputs, wanted) = exported(model, tmp_path), first_prompt(model)
    assert loaded.generate(**inputs, **GREEDY).tolist() == wanted.tolist()
    words = {"input_ids": torch.tensor([[5, 6, 7]]), **GREEDY}
    assert loaded.generate(**words).tolist() == model.generate(**words).tolist()
    with pytest.raises(
        patcher.UsageError, match="64 times, and its pictures or sounds need it 128"
    ):
        loaded.generate(inputs["input_ids"][:, :70], pixel_values=inputs["pixel_values"])
    with pytest.raises(patcher.UsageError, match=r"pixel_values must be \[1, 3, 112, 112\]"):
        loaded.generate(inputs["input_ids"], pixel_values=np.zeros((2, 3, 50, 50)))


@pytest.mark.slow
def test_features_that_enter_several_layers(tmp_path):
    torch.manual_seed(0)
    model = small_model("Qwen3VLForConditionalGeneration")
    (loaded, _), (inputs, wanted) = exported(model, tmp_path), first_prompt(model)
    assert loaded.generate(**inputs, **GREEDY).tolist() == wanted.tolist()
    inputs["image_grid_thw"] = torch.tensor([[2, 8, 6], [1, 16, 4]])
    with pytest.raises(patcher.UsageError, match="1 and then two multiples of 2"):
        loaded.generate(**inputs)


@pytest.mark.slow
def test_a_picture_and_a_sound(tmp_path):
    torch.manual_seed(0)
    model = small_model("Qwen2_5OmniThinkerForConditionalGeneration")
    (loaded, _), (inputs, _), config = exported(model, tmp_path), first_prompt(model), model.config
    sound = [config.audio_start_token_id, *[config.audio_token_id] * 130, config.audio_end_token_id]
    inputs["input_ids"] = ids = torch.cat([inputs["input_ids"], torch.tensor([[*sound, 9]])], 1)
    inputs |= {"attention_mask": torch.ones_like(ids), "input_features": torch.randn(1, 128, 700)}
    inputs["feature_attention_mask"] = (torch.arange(700) < 521).long()[None]
    inputs.pop("mm_token_type_ids", None)
    assert (
        loaded.generate(**inputs, **GREEDY).tolist() == model.generate(**inputs, **GREEDY).tolist()
    )


def test_a_model_that_takes_pictures_in_its_own_way_says_so(tmp_path):
    model = small_model("GitForCausalLM")
    inputs, _ = first_prompt(model)
    with pytest.raises(patcher.ExportError, match="does not put features in the place of an image"):
        exported(model, tmp_path, inputs)
