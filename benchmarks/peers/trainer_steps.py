"""Each peer's own training step."""

import torch
import without_nnsight  # noqa: F401
from dictionary_learning.trainers.standard import StandardTrainerAprilUpdate
from dictionary_learning.trainers.top_k import TopKTrainer
from harness import median_seconds, serve
from sae_lens import StandardTrainingSAE, StandardTrainingSAEConfig, TopKTrainingSAE, TopKTrainingSAEConfig
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD


def sparsify(d, width, k, device, wrapped, optimiser):
    """Its trainer is one loop around a language model, so this repeats the calls that it makes per step."""
    sae = SparseCoder(d, SparseCoderConfig(num_latents=width, k=k), device)
    optimiser = optimiser(sae.parameters(), lr=2e-4)
    if wrapped:
        encode = torch.autocast(device, torch.bfloat16)(sae.encode)
        sae.encode = lambda x: (out := encode(x))._replace(top_acts=out.top_acts.float())

    def step(x):
        sae.set_decoder_norm_to_unit_norm()
        sae(x).fvu.backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()

    return step


def saelens(d, width, k, device, reduced, sparse=False):
    shape = {"d_in": d, "d_sae": width, "device": device}
    if k:
        sae = TopKTrainingSAE(TopKTrainingSAEConfig(k=k, use_sparse_activations=sparse, **shape))
    else:
        sae = StandardTrainingSAE(StandardTrainingSAEConfig(**shape))
    trainer = SAETrainer(
        SAETrainerConfig(10**8, 2048, lr_end=3e-5, device=device, autocast=reduced), sae, iter([])
    )
    return lambda x: trainer._train_step(sae, x)


def dictionary_learning(d, width, k, device, reduced):
    options = {
        "steps": 10**5,
        "activation_dim": d,
        "dict_size": width,
        "layer": 0,
        "lm_name": "",
        "device": device,
    }
    trainer = TopKTrainer(k=k, **options) if k else StandardTrainerAprilUpdate(**options)
    return torch.autocast(device, torch.bfloat16, enabled=reduced)(lambda x: trainer.update(1, x))


def answer(batches, width, k, device, reduced, only=""):
    d, kind = batches[0].shape[1], "bfloat16" if reduced else "float32"
    steps = {
        ("topk", "sparsify, Adam"): lambda: sparsify(d, width, k, device, False, torch.optim.Adam),
        ("topk", "sparsify, sign descent"): lambda: sparsify(d, width, k, device, False, SignSGD),
        ("topk", f"SAELens, {kind}"): lambda: saelens(d, width, k, device, reduced),
        ("topk", f"SAELens, sparse, {kind}"): lambda: saelens(d, width, k, device, reduced, sparse=True),
        ("topk", f"dictionary_learning, {kind}"): lambda: dictionary_learning(d, width, k, device, reduced),
        ("relu", f"SAELens, {kind}"): lambda: saelens(d, width, None, device, reduced),
        ("relu", f"dictionary_learning, {kind}"): lambda: dictionary_learning(
            d, width, None, device, reduced
        ),
    }
    if reduced:
        steps["wrapped", "sparsify, Adam"] = lambda: sparsify(d, width, k, device, True, torch.optim.Adam)
        steps["wrapped", "sparsify, sign descent"] = lambda: sparsify(d, width, k, device, True, SignSGD)
    batches = [x.to(device) for x in batches]
    return {name: median_seconds(make(), batches) for name, make in steps.items() if only in name[1]}


if __name__ == "__main__":
    serve(answer)
