"""Any architecture of transformers at a small size, with random weights."""

import torch
import transformers

VOCAB = 320
MOST_WEIGHTS = 30_000_000

# A configuration's field is set to the number whose names include it, if that is smaller.
SMALL = {
    64: "hidden_size d_model n_embd dim embed_dim embedding_size emb_dim word_embed_proj_dim"
    " intermediate_size ffn_dim d_ff n_inner d_inner hidden_dim encoder_ffn_dim decoder_ffn_dim"
    " ffn_hidden_size dff attention_hidden_size lru_width pooler_hidden_size intermediate_size_mlp",
    32: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"
    " expert_ffn_hidden_size kv_lora_rank q_lora_rank",
    16: "head_dim d_kv d_head v_head_dim linear_key_head_dim linear_value_head_dim mamba_d_head"
    " mamba_chunk_size chunk_size num_queries hidden_size_per_layer_input",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim mamba_d_state state_size mamba_n_heads",
    4: "num_attention_heads n_head n_heads num_heads num_key_value_heads encoder_attention_heads"
    " decoder_attention_heads num_experts num_local_experts n_routed_experts moe_num_experts"
    " linear_num_key_heads linear_num_value_heads",
    2: "num_hidden_layers n_layer n_layers num_layers num_decoder_layers encoder_layers"
    " decoder_layers num_encoder_layers num_experts_per_tok moe_k moe_topk",
    1: "n_group topk_group first_k_dense_replace",
    VOCAB: "vocab_size vocab_size_per_layer_input decoder_vocab_size",
}
LIMITS = {name: size for size, names in SMALL.items() for name in names.split()}


def shrunk_fields(fields: dict, settings: dict, limits: dict = LIMITS) -> dict:
    small = {name: settings[name] for name in settings if name in fields}
    for name, value in fields.items():
        if isinstance(value, dict) and name.endswith("_config"):
            small[name] = {**value, **shrunk_fields(value, settings, limits)}
        elif type(value) is int and name in limits:
            small[name] = min(value, limits[name])
        elif type(value) is int and name.endswith("_token_id") and value >= VOCAB:
            small[name] = 1 if name == "pad_token_id" else 2
    layers = fields.get("num_hidden_layers")
    for name, kinds in fields.items():
        if name.endswith("layer_types") and isinstance(kinds, list) and len(kinds) == layers:
            small[name] = [kinds[0], next((k for k in kinds if k != kinds[0]), kinds[0])]
    return small


def shrunk_model(class_name: str, **settings: object) -> torch.nn.Module:
    kind = getattr(transformers, class_name)
    config = kind.config_class(**shrunk_fields(kind.config_class().to_dict(), settings))
    with torch.device("meta"):
        if kind(config).num_parameters() > MOST_WEIGHTS:
            raise ValueError("it is not small")
    return kind(config).float()
