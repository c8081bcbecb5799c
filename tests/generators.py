"""Small transformers models that generate."""

import torch
import transformers as T
from tokenizers import Tokenizer, models, pre_tokenizers

import patcher

PROMPT = torch.tensor([[5, 17, 40, 9, 33]])
TEMPLATE = "{{ bos_token }} {% for m in messages %}{{ m.content }} w4 {% endfor %}"
SMALL = dict(
    vocab_size=96, hidden_size=64, intermediate_size=128, num_hidden_layers=2,
    num_attention_heads=4, num_key_value_heads=2, max_position_embeddings=200,
    tie_word_embeddings=True, pad_token_id=0,
)  # fmt: skip


def lively(model):
    """As transformers initialises it, a model only repeats its last token."""
    torch.manual_seed(0)
    for name, weight in model.named_parameters():
        if weight.ndim == 2 and "A_log" not in name:
            torch.nn.init.normal_(weight, std=1.5 * weight.shape[1] ** -0.5)
    model.generation_config.eos_token_id = None
    return model.eval()


def llama():
    return lively(T.LlamaForCausalLM(T.LlamaConfig(**SMALL)))


def mixture():
    sizes = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    model = lively(T.Qwen3MoeForCausalLM(T.Qwen3MoeConfig(**SMALL, **sizes, head_dim=16)))
    for weight in (x for x in model.parameters() if x.ndim == 3):
        torch.nn.init.normal_(weight, std=0.2)
    return model


def save_with_tokenizer(model, folder, template=TEMPLATE):
    words = Tokenizer(
        models.WordLevel({"<s>" if n == 3 else f"w{n}": n for n in range(96)}, unk_token="w1")
    )
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = T.PreTrainedTokenizerFast(tokenizer_object=words, bos_token="<s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    model.save_pretrained(folder)
    return type(model).from_pretrained(folder), tokenizer


def exported(model, folder, *inputs, **options):
    options = {"task": "generate", "fp16": False, **options}
    report = patcher.export(model, folder / "m.pt", *inputs, **options).report
    return patcher.load(folder / "m"), report


def assert_same_tokens(model, loaded, ids=PROMPT, **settings):
    settings = {"max_new_tokens": 20, **settings}
    wanted = model.generate(input_ids=ids, attention_mask=torch.ones_like(ids), **settings)
    assert loaded.generate(input_ids=ids, **settings).tolist() == wanted.tolist()
