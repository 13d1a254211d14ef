"""sae-bench's own functions, on our inputs or on its own."""

from types import SimpleNamespace
from unittest.mock import patch

import torch
from harness import serve, timed
from sae_bench.custom_saes.topk_sae import TopKSAE
from sae_bench.evals.core import main as core
from sae_bench.evals.scr_and_tpp import main as ablation
from sae_bench.evals.sparse_probing import probe_training
from sae_bench.sae_bench_utils import activation_collection as collection
from sae_bench.sae_bench_utils import dataset_info, dataset_utils
from transformer_lens import HookedTransformer

SAE_BATCH = 32
# sae-bench's names for the attribute, class and biased problems, whatever the data.
SCR_NAMES = list(dataset_info.PAIRED_CLASS_KEYS.items())


def top_k_sae(weights, k, model_name="", layer=0):
    sae = TopKSAE(*weights["W_enc"].shape, k, model_name, layer, torch.device("cpu"), torch.float32)
    sae.load_state_dict({name: each.contiguous() for name, each in weights.items()}, strict=False)
    return sae


def probing(sae, acts):
    pooled = [collection.get_sae_meaned_activations(each, sae, SAE_BATCH) for each in acts]
    by_k = {k: probe_training.train_probe_on_activations(*pooled, select_top_k=k)[1] for k in (1, 2, 5)}
    return {
        f"sae_top_{k}_test_accuracy_training_scale": sum(each.values()) / len(each)
        for k, each in by_k.items()
    }


def train_probes(acts, scr):
    means = [collection.create_meaned_model_activations(each) for each in acts]
    options = {"batch_size": 16, "epochs": 20, "lr": 1e-3, "early_stopping_patience": 20, "l1_penalty": 1e-3}
    with torch.enable_grad():
        return probe_training.train_probe_on_activations(
            *means, use_sklearn=False, perform_scr=scr, **options
        )[0]


def given_probes(weights, names):
    probes = {}
    for name, (weight, bias) in zip(names, weights, strict=True):
        probes[name] = probe_training.Probe(len(weight), torch.float32)
        probes[name].load_state_dict({"net.weight": weight[None], "net.bias": torch.tensor([bias])})
    return probes


def ablate(sae, acts, probes, sizes, scr):
    names = [positive for positive, _ in SCR_NAMES] if scr else list(acts[0])
    clean = ablation.get_probe_test_accuracy(
        probes, names, collection.create_meaned_model_activations(acts[1]), 500, scr
    )
    effects = ablation.get_all_node_effects_for_one_sae(sae, probes, names, scr, acts[0], SAE_BATCH)
    after = ablation.perform_feature_ablations(
        probes, sae, SAE_BATCH, acts[1], effects, sizes, names, 500, scr
    )
    return (
        ablation.get_scr_plotting_dict(after, clean)
        if scr
        else ablation.create_tpp_plotting_dict(after, clean)[0]
    )


def core_figures(sae, model, contexts, ce_batches):
    """sae-bench has no cache for these, so it is given one: the model's hooked pass is not timed."""
    batches, position = contexts.split(16), [0]
    cached = [
        model.run_with_cache(each, names_filter=[sae.cfg.hook_name], stop_at_layer=sae.cfg.hook_layer + 1)
        for each in batches
    ]

    def next_batch(_size):
        position[0] += 1
        return batches[position[0] - 1]

    store = SimpleNamespace(
        get_batch_tokens=next_batch,
        reset_input_dataset=lambda: position.__setitem__(0, 0),
        context_size=contexts.shape[1],
        normalize_activations="none",
    )
    wanted = dict.fromkeys(
        (f"compute_{name}" for name in ("kl", "ce_loss", "l2_norms", "sparsity_metrics", "variance_metrics")),
        True,
    )
    config = core.CoreEvalConfig(
        batch_size_prompts=16,
        n_eval_reconstruction_batches=ce_batches,
        n_eval_sparsity_variance_batches=len(batches),
        exclude_special_tokens_from_reconstruction=True,
        **wanted,
    )
    special = {model.tokenizer.bos_token_id, model.tokenizer.eos_token_id, model.tokenizer.pad_token_id}
    with patch.object(model, "run_with_cache", lambda *_, **__: cached[position[0] - 1]):
        seconds, (groups, _) = timed(lambda: core.run_evals(sae, store, model, config, ignore_tokens=special))
    figures = {
        key: value for name, group in groups.items() if name != "token_stats" for key, value in group.items()
    }
    figures["explained_variance_uncentred"] = figures.pop("explained_variance")
    return seconds, figures


def by_scr_name(sides):
    return [dict(zip((name for pair in SCR_NAMES for name in pair), split, strict=True)) for split in sides]


@torch.no_grad()
def answer(weights, k, model_name, layer, contexts, ce_batches, classes, pair, probes, sizes, texts, seeds):
    sae = top_k_sae(weights, k, model_name, layer)
    model = HookedTransformer.from_pretrained_no_processing(model_name, device="cpu")
    pair = by_scr_name(pair)
    same = {"core": core_figures(sae, model, contexts, ce_batches)}
    # Both sides then draw the same negatives.
    with patch("torch.randperm", torch.arange):
        same["sparse_probing"] = timed(lambda: probing(sae, classes))
        same["tpp"] = timed(
            lambda: ablate(sae, classes, given_probes(probes["tpp"], classes[0]), sizes, False)
        )
        scr_probes = given_probes(probes["scr"], [name for name, _ in SCR_NAMES])
        same["scr"] = timed(lambda: ablate(sae, pair, scr_probes, sizes, True))

    def read(split):
        tokens = dataset_utils.tokenize_data_dictionary(split, model.tokenizer, 128, "cpu")
        return collection.get_all_llm_activations(
            tokens, model, 16, layer, sae.cfg.hook_name, mask_bos_pad_eos_tokens=True
        )

    own = []
    if seeds:
        classes, pair = list(map(read, texts["classes"])), list(map(read, by_scr_name(texts["pair"])))
    for seed in range(seeds):
        torch.manual_seed(seed)
        figures = probing(sae, classes) | ablate(sae, classes, train_probes(classes, False), [20], False)
        own.append(figures | ablate(sae, pair, train_probes(pair, True), [20], True))

    def plain(figures):
        return {key: float(value) for key, value in figures.items()}

    return {name: (seconds, plain(figures)) for name, (seconds, figures) in same.items()}, list(
        map(plain, own)
    )


if __name__ == "__main__":
    serve(answer)
