"""Each peer's own training step. A maker returns the step and the SAE."""

from functools import partial

import sae_lens
import torch
import without_nnsight  # noqa: F401
from dictionary_learning.trainers.standard import StandardTrainerAprilUpdate
from dictionary_learning.trainers.top_k import TopKTrainer
from harness import median_seconds, seconds_in_a_row, serve
from sae_lens.config import SAETrainerConfig
from sae_lens.training.sae_trainer import SAETrainer
from sparsify import SparseCoder, SparseCoderConfig
from sparsify.sign_sgd import SignSGD
from traffic import Traffic


def sparsify(d, width, k, device, wrapped, optimiser, dead=0):
    """Its trainer is one loop around a language model, so this repeats the calls that it makes per step."""
    sae = SparseCoder(d, SparseCoderConfig(num_latents=width, k=k), device)
    optimiser, mask = optimiser(sae.parameters()), torch.arange(width, device=device) < dead
    if wrapped:
        encode = torch.autocast(device, torch.bfloat16)(sae.encode)
        sae.encode = lambda x: (out := encode(x))._replace(top_acts=out.top_acts.float())

    def step(x):
        sae.set_decoder_norm_to_unit_norm()
        out = sae(x, dead_mask=mask if dead else None)
        (out.fvu + out.auxk_loss / 32).backward()
        sae.remove_gradient_parallel_to_decoder_directions()
        optimiser.step()
        optimiser.zero_grad()

    return step, sae


def saelens(arch, d, width, k, device, reduced, lr=3e-4, dead=0, steps=10**5, schedule=None, **more):
    name, options = {
        "topk": ("TopK", {"k": k}),
        "relu": ("Standard", {}),
        "batchtopk": ("BatchTopK", {"k": k}),
        "matryoshka": (
            "MatryoshkaBatchTopK",
            {"k": k, "matryoshka_widths": [width // 16, width // 4, width]},
        ),
        "jumprelu": ("JumpReLU", {}),
        "gated": ("Gated", {}),
    }[arch]
    config = getattr(sae_lens, f"{name}TrainingSAEConfig")(
        d_in=d, d_sae=width, device=device, **options | more
    )
    sae = getattr(sae_lens, f"{name}TrainingSAE")(config)
    options = {"device": device, "autocast": reduced, **(schedule or {})}
    trainer = SAETrainer(SAETrainerConfig(steps * 2048, 2048, lr, lr / 10, **options), sae, iter([]))

    def step(x):
        trainer.n_forward_passes_since_fired[:dead] = 10**6
        trainer.step(x)
        trainer.n_training_steps += 1

    return step, sae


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
    return torch.autocast(device, torch.bfloat16, enabled=reduced)(lambda x: trainer.update(1, x)), trainer.ae


def answer(
    batches, width, k, device, reduced, archs=("topk",), only="", dead=0, count=False, steps_in_a_row=0
):
    """Seconds, or with `count` passes and launches, by (architecture, peer). `only` is part of a name."""
    shape, kind = (batches[0].shape[1], width, k, device), "bfloat16" if reduced else "float32"
    optimisers = {"Adam": torch.optim.Adam, "sign descent": lambda parameters: SignSGD(parameters, lr=2e-4)}
    steps = {
        ("wrapped" if wrapped else "topk", f"sparsify, {name}"): partial(
            sparsify, *shape, wrapped, each, dead
        )
        for name, each in optimisers.items()
        for wrapped in {False, reduced}
    }
    steps |= {
        (arch, f"SAELens, {kind}"): partial(saelens, arch, *shape, reduced, dead=dead) for arch in archs
    }
    steps["topk", f"SAELens, sparse, {kind}"] = partial(
        saelens, "topk", *shape, reduced, dead=dead, use_sparse_activations=True
    )
    for arch, own_k in () if dead else (("topk", k), ("relu", None)):
        steps[arch, f"dictionary_learning, {kind}"] = partial(
            dictionary_learning, *shape[:2], own_k, device, reduced
        )
    batches = [x.to(device) for x in batches]

    def measure(step):
        if count:
            step(batches[0])
            with Traffic(*shape[:2]) as traffic:
                step(batches[1])
            return traffic.passes, traffic.launches
        if steps_in_a_row:
            return seconds_in_a_row(step, batches, steps_in_a_row)
        return median_seconds(step, batches, warm_up=min(2, len(batches) // 3))

    return {
        (arch, peer): measure(make()[0])
        for (arch, peer), make in steps.items()
        if only in peer and arch.replace("wrapped", "topk") in archs
    }


if __name__ == "__main__":
    serve(answer)
