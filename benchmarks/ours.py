"""Our side of the step benchmarks, and the machine's limits."""

import itertools

import torch
from harness import median_seconds

from isotrope.config import SaeOptions, SyntheticOptions
from isotrope.devices import model_dtype
from isotrope.kernels import kernels_for
from isotrope.kernels.matmul import linear, packed
from isotrope.layout import Layout
from isotrope.simulation.features import TRAINING, TrueFeatures
from isotrope.training.initialisation import initialise
from isotrope.training.presets import make_recipe
from isotrope.training.space import Whiten, WhitenedSpace, span_moments
from isotrope.training.trainer import Trainer


def start(batches, dtype, moments=None, kernels="auto", exact=False, layout=None, **options):
    """A trainer, and its whole step on raw activations."""
    size, d = batches[0].shape
    layout = layout or Layout.of(d)
    recipe = make_recipe(SaeOptions(**{"batch_size": size, "tokens": 1000 * size} | options), layout)
    moments = {layout.spans[0]: moments} if moments else span_moments(layout, batches)
    space = WhitenedSpace.fit(recipe.whitening, layout, moments, batches[0])
    trainer = Trainer(recipe, space, kernels_for(batches[0].device, dtype, kernels, exact))
    initialise(trainer, itertools.cycle(batches))
    whiten = Whiten(space, trainer.device, dtype if exact else model_dtype(trainer.device))
    return trainer, lambda x: trainer.step(whiten(x))


def product_rate(device, dtype):
    """Operations a second."""
    floats = dtype if dtype.is_floating_point else torch.float32
    x, weight = (torch.randn(rows, 768, device=device, dtype=floats) for rows in (1024, 3072))
    ready = packed(weight, dtype)
    forms = (lambda x: linear(x, ready), lambda x: x @ weight.T)
    return 2 * 1024 * 768 * 3072 / min(median_seconds(form, [x] * 12) for form in forms)


def bandwidth(device):
    """Bytes read a second."""
    numbers = torch.ones(2**27, device=device)
    return numbers.nbytes / median_seconds(torch.sum, [numbers] * 7)


def activations(d, size, device):
    """Batches of features whose rates follow Zipf's law, as a model's do."""
    truth = TrueFeatures(SyntheticOptions(dimensions=d, features=4096), seed=0)
    rows = torch.cat([x for x, _ in truth.first(TRAINING, max(8 * size, 8192))])
    return [each.clone() for each in rows.to(device).split(size)]


def padded_activations(context, task):
    """[texts, 128, d], with zeros for the tokens that do not count, as sae-bench holds them."""
    padded = torch.zeros(len(task.texts), 128, context.hooked.layout.columns)
    for shard in context.shards(task):
        kept = shard.x * context.hooked.kept(shard.x, shard.tokens)[0][:, None]
        for text, x in zip(shard.texts, kept.split(shard.lengths.tolist()), strict=True):
            padded[text, : len(x)] = x
    return padded
