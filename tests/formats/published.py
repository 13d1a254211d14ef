"""Small SAEs in the layouts of published ones, by the name of SAELens's loader for each."""

import json
import re

import numpy as np
import torch
from safetensors.torch import save_file

D, WIDTH = 32, 160


def write(repository, path, loader, sae_id="", model="", scale=None):
    """Returns the SAE's sizes, or None for a layout that isotrope refuses."""
    d = 768 if loader == "connor_rob_hook_z" else D
    W_enc, W_dec, threshold = (
        torch.randn(d, WIDTH) / d**0.5,
        torch.randn(WIDTH, d) / d**0.5,
        torch.rand(WIDTH) / 2,
    )
    b_enc, b_dec, place = torch.randn(WIDTH) / 4, torch.randn(d) / 4, repository / path
    plain = {"W_enc": W_enc, "b_enc": b_enc, "W_dec": W_dec, "b_dec": b_dec}
    linear = {
        "encoder.weight": W_enc.T,
        "encoder.bias": b_enc,
        "decoder.weight": W_dec.T,
        "decoder.bias": b_dec,
    }
    layer = int(next(iter(re.findall(r"(?:blocks\.|layer_?|l)(\d+)", sae_id)), 0))
    match loader:
        case None:
            hook = re.match(r"blocks\.\d+\.(mlp\.hook_in|hook_[a-z]+_[a-z]+)", sae_id)
            config = {"d_in": d, "d_sae": WIDTH, "dtype": "float32", "model_name": model, "context_size": 128}
            config |= {
                "hook_point": hook[0] if hook else "blocks.0.hook_resid_post",
                "normalize_activations": bool(scale),
            }
            if "OAI" in repository.name:
                config |= {
                    "normalize_activations": "layer_norm",
                    "activation_fn_str": "topk",
                    "activation_fn_kwargs": {"k": 32},
                }
            if "matryoshka" in f"{repository.name}{path}":
                config, plain = config | {"architecture": "jumprelu"}, plain | {"threshold": threshold}
            files = {place / "cfg.json": config, place / "sae_weights.safetensors": plain}
        case "gemma_2" | "gemma_2_transcoder":
            files = {place / "params.npz": plain | {"threshold": threshold}}
        case "gemma_3":
            tensors = {name.lower(): each for name, each in plain.items()} | {"threshold": threshold}
            tensors |= {"affine_skip_connection": torch.randn(d, d) / d} if "affine" in path else {}
            files = {place / "params.safetensors": tensors}
            # Only some folders have a config.
            if "_all/" not in path:
                name = repository.name.replace("scope-2", "v3")
                config = {
                    "architecture": "jump_relu",
                    "model_name": name,
                    "affine_connection": "affine" in path,
                }
                files[place / "config.json"] = config
        case "llama_scope" | "llama_scope_r1_distill":
            hook = {"a": "attn_out", "m": "mlp_out", "r": "resid_post"}[re.match(r"l\d+(\w)", sae_id)[1]]
            config = {"d_model": d, "hook_point_in": f"blocks.{layer}.hook_{hook}"}
            if loader == "llama_scope":
                config |= {"d_sae": WIDTH, "jump_relu_threshold": 0.3 / scale}
                config |= {"dataset_average_activation_norm": {"in": d**0.5 / scale}}
                tensors = {name: each.bfloat16() for name, each in linear.items()}
                files = {place / "hyperparams.json": config, place / "checkpoints/final.safetensors": tensors}
            else:
                tensors = linear | {"log_jumprelu_threshold": threshold.log()}
                files = {
                    place / "config.json": config | {"expansion_factor": 5},
                    place / "sae_weights.safetensors": tensors,
                }
        case "qwen_scope":
            files = {place: plain | {"W_enc": W_enc.T, "W_dec": W_dec.T}}
        case "goodfire":
            files = {place: {name.replace(".", "_linear."): each for name, each in linear.items()}}
        case "deepseek_r1":
            files = {place: linear}
        case "mwhanna_transcoder":
            sizes = {"d_model": {"value": d}, "d_feature": {"value": WIDTH}, "batch_size": {"value": 8192}}
            files = {place: plain | {"W_enc": W_enc.T}, repository / "wandb-config.yaml": sizes}
        case "connor_rob_hook_z":
            config = {"act_size": d, "dict_size": WIDTH, "act_name": f"blocks.{layer}.attn.hook_z"}
            files = {place: plain, place.with_name(f"{place.stem}_cfg.json"): config}
        case "dictionary_learning_1":
            kind, tensors = _dictionary(f"{repository.name}/{path}".lower(), plain, linear)
            trainer = {
                "dict_class": kind,
                "k": 8,
                "layer": layer,
                "lm_name": model,
                "activation_dim": d,
                "dict_size": WIDTH,
            }
            files = {
                place / "ae.pt": tensors,
                place / "config.json": {"trainer": trainer, "buffer": {"ctx_len": 128}},
            }
        case _:
            return None
    for file, content in files.items():
        _save(file, content)
    return d, WIDTH


def _dictionary(name, plain, linear):
    b_dec, selection = plain["b_dec"], {"k": torch.tensor(8), "threshold": torch.tensor(0.3)}
    matrices = {"encoder.weight": linear["encoder.weight"], "decoder.weight": linear["decoder.weight"]}
    with_bias = matrices | {"encoder.bias": plain["b_enc"]}
    if "matryoshka" in name:
        return "MatryoshkaBatchTopKSAE", plain | selection | {"group_sizes": torch.tensor([80, 80])}
    if "gated" in name:
        gate = {part: torch.randn(WIDTH) / 4 for part in ("gate_bias", "mag_bias", "r_mag")}
        return "GatedAutoEncoder", matrices | gate | {"decoder_bias": b_dec}
    if "topk" in name or "saes-" in name:
        return "AutoEncoderTopK" if "topk" in name else "BatchTopKSAE", with_bias | selection | {
            "b_dec": b_dec
        }
    # Its trainers keep unit rows.
    unit = torch.nn.functional.normalize(linear["decoder.weight"], dim=0)
    return "AutoEncoder", with_bias | {"decoder.weight": unit, "bias": b_dec}


def _save(file, content):
    file.parent.mkdir(parents=True, exist_ok=True)
    if file.suffix in (".json", ".yaml"):
        file.write_text(json.dumps(content))
    elif file.suffix == ".npz":
        np.savez(file, **{name: each.numpy() for name, each in content.items()})
    else:
        save = save_file if file.suffix == ".safetensors" else torch.save
        save({name: each.contiguous().clone() for name, each in content.items()}, file)
