"""How well an SAE trained on synthetic data has found the true features."""

from collections.abc import Iterable

import numpy as np
import torch
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torch.nn.functional import normalize

from isotrope.config import EvalConfig
from isotrope.errors import InputError
from isotrope.evaluation.intervals import Draws, estimates, resample_weights
from isotrope.evaluation.metrics import TASK_METRICS, of_tokens
from isotrope.evaluation.reconstruction import independent, reconstruction
from isotrope.evaluation.scoring import Scores, describe
from isotrope.kernels import SparseCode
from isotrope.sae import SAE
from isotrope.simulation.features import SCORING, TrueFeatures


def is_synthetic(sae: SAE) -> bool:
    return bool(sae.metadata.get("isotrope", {}).get("synthetic"))


def score_synthetic(name: str, sae: SAE, config: EvalConfig) -> Scores:
    """On fresh tokens from the features that it was trained on."""
    if unused := config.changed("model", "layer"):
        raise InputError(f"{name} was trained on synthetic data, so {unused[0]} does not apply")
    record, rng = sae.metadata["isotrope"]["synthetic"], np.random.default_rng([config.seed, 0])
    truth, scores = TrueFeatures.recorded(record), Scores(name, {"synthetic": record} | describe(sae))
    if of_tokens(config.metrics):
        batches = (part for x, _ in truth.first(SCORING, config.tokens) for part in x.split(2048))
        scores.metrics |= estimates(reconstruction(sae, independent(batches), rng, config.metrics))
    if "recovery" in config.metrics:
        scores.metrics |= estimates(recovery(sae, truth, truth.first(SCORING, config.tokens), rng))
    if config.changed("metrics"):
        scores.skipped |= {
            each: "synthetic data has no texts" for each in config.metrics if each in TASK_METRICS
        }
    scores.skipped |= dict.fromkeys(config.changed("tasks", "data", "references"), "the data is synthetic")
    return scores


def recovery(
    sae: SAE, truth: TrueFeatures, chunks: Iterable[tuple[Tensor, SparseCode]], rng: np.random.Generator
) -> dict[str, Draws]:
    """Means over the true features, each matched with a latent of its own. One without scores 0."""
    decoder, count = sae.W_dec.detach().cpu(), len(truth.directions)
    cosines = truth.directions @ normalize(decoder).T
    features, latents = map(torch.from_numpy, linear_sum_assignment(cosines.numpy(), maximize=True))
    unmixed = (normalize(rows @ truth.unmixing) for rows in (truth.directions[features], decoder[latents]))
    matched = torch.zeros(2, count)
    matched[:, features] = torch.stack([cosines[features, latents], torch.linalg.vecdot(*unmixed)])

    feature_of = torch.full((sae.width,), -1).index_put_((latents,), features)
    both, either = torch.zeros(count), torch.zeros(count)
    for x, true in chunks:
        code = sae.encode(x, sparse=True)
        named = feature_of[code.latents.cpu()]
        guessed = (code.tokens().cpu().long() * count + named)[(code.values.cpu() != 0) & (named >= 0)]
        actual = true.tokens().long() * count + true.latents
        both += (guessed[torch.isin(guessed, actual, assume_unique=True)] % count).bincount(minlength=count)
        either += (torch.cat([guessed, actual]) % count).bincount(minlength=count)
    means = resample_weights(count, rng) / count
    return {
        "decoder_cosine": means @ matched[0].numpy(),
        "decoder_cosine_unmixed": means @ matched[1].numpy(),
        "firing_f1": means @ (2 * both / either.clamp_min(1)).numpy(),
    }
