"""Tiny random models of many families, and what their stock code computes."""

import re

import torch
import transformers

VOCABULARY, D = 128, 32
_SIZES = {
    r"vocab_size(_per_layer_input)?": VOCABULARY,
    r"hidden_size|n_embd|d_model|word_embed_proj_dim": D,
    r"(\w+_)?intermediate_size(_mlp)?|ffn_dim|n_inner|dff|ffn_hidden_size": 48,
    r"num_hidden_layers|n_layers?|num_layers": 4,
    r"num_attention_heads|n_heads?|num_heads|attention_heads|linear_num_value_heads": 4,
    r"num_key_value_heads|linear_num_key_heads": 2,
    r"(global_|linear_key_|linear_value_|v_)?head_dim|(kv|q)_lora_rank|hidden_size_per_layer_input": 8,
    r"qk_(nope|rope)_head_dim|rotary_dim|state_size|mamba_d_state|sliding_window": 4,
    r"num_(local_)?experts|n_routed_experts|moe_num_experts": 4,
    r"num_experts_per_tok|moe_k": 2,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"(bos|eos|pad)_token_id": 0,
    r"initializer_range|init_std": 0.2,
}
_VISION = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
_QWEN_VISION = {"depth": 4, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": D}
_MLA = {"num_key_value_heads": 4, "head_dim": 4}
_ALL_ATTENTION = {"layer_types": ["sliding_attention", "full_attention"] * 2}
OPTIONS = {
    "deepseek_v2": _MLA,
    "deepseek_v3": _MLA,
    "falcon": {"head_dim": None},
    "gemma2": {"attn_logit_softcapping": 0.5},
    "gemma3n_text": _ALL_ATTENTION | {"num_kv_shared_layers": 0, "activation_sparsity_pattern": [0.0] * 4},
    "gemma4_text": _ALL_ATTENTION | {"num_kv_shared_layers": 2},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "granite": {"residual_multiplier": 0.22},
    "granitemoe": {"residual_multiplier": 0.22},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
}
# A wrapper's text model and its tower.
MULTIMODAL = {
    "gemma3": ("gemma3_text", _VISION | {"image_size": 28, "patch_size": 14}),
    "llama4": ("llama4_text", _VISION | {"vision_output_dim": 16, "projector_input_dim": 16}),
    "qwen3_5": ("qwen3_5_text", _QWEN_VISION | {"num_position_embeddings": 16}),
}


def _options(family):
    sizes = {
        name: size
        for name in transformers.AutoConfig.for_model(family).to_dict()
        for pattern, size in _SIZES.items()
        if re.fullmatch(pattern, name)
    }
    return {name: value for name, value in (sizes | OPTIONS.get(family, {})).items() if value is not None}


def random_model(family):
    torch.manual_seed(0)
    if family in MULTIMODAL:
        text, vision = MULTIMODAL[family]
        config = transformers.AutoConfig.for_model(family, text_config=_options(text), vision_config=vision)
        model = transformers.AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    else:
        config = transformers.AutoConfig.for_model(family, **_options(family))
        model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    # Rounded, so that saving in bfloat16 loses nothing. Norms and biases get weights that matter.
    for weight in model.eval().requires_grad_(False).parameters():
        weight.copy_((weight + 0.1 * torch.randn_like(weight) * (weight.ndim == 1)).bfloat16())
    return model


def save(model, folder):
    weights = {name: each.bfloat16() if each.ndim > 1 else each for name, each in model.state_dict().items()}
    untied = weights.keys() - model.all_tied_weights_keys.keys()
    model.save_pretrained(folder, state_dict={name: weights[name] for name in untied})
    return str(folder)
