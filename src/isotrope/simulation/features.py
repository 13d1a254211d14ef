"""Activations made from known features, and the source that trains on them."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from isotrope.activations.exclusion import Exclusion, TokenCounts
from isotrope.activations.source import Chunk, Provenance, Source
from isotrope.config import SyntheticOptions
from isotrope.kernels import SparseCode
from isotrope.layout import Layout
from isotrope.resources import check_memory

FEATURES_PER_TOPIC = 64
# Of the logarithm of a feature's strength when it fires.
DEVIATION = 0.25
CHUNK_TOKENS = 8192
TRAINING, HELD_OUT, SCORING = range(3)


class TrueFeatures:
    """x = code @ directions + noise. Features are numbered from the most often drawn to the least."""

    def __init__(self, options: SyntheticOptions, seed: int) -> None:
        self.options, self.seed = options, seed
        # NumPy promises that this generator never changes, so a saved SAE can always be scored.
        random, count, d = np.random.RandomState(divmod(seed, 2**32)), options.features, options.dimensions
        axes, triangle = np.linalg.qr(random.randn(d, d))
        axes = (axes * np.sign(triangle.diagonal())).T
        stretch = np.arange(1, d + 1) ** (-options.anisotropy / 2)
        rows = (random.randn(count, d) * stretch) @ axes
        self.directions = torch.nn.functional.normalize(torch.from_numpy(rows)).float()  # [features, d]
        self.unmixing = torch.from_numpy(axes.T / stretch).float()  # to where the directions are isotropic

        is_child = (random.rand(count) < options.hierarchy) & (np.arange(count) > 0)
        (roots,) = np.nonzero(~is_child)
        # A parent is a more frequent feature that has none itself. A root stands as its own.
        drawn = roots[(random.rand(count) * np.cumsum(~is_child)).astype(int)]
        self.parents = torch.from_numpy(np.where(is_child, drawn, np.arange(count)))

        # Features lie on [0, 1] topic by topic, each with a length that is its share of the draws.
        self.topics = torch.from_numpy(random.randint(max(count // FEATURES_PER_TOPIC, 1), size=count))
        self._order = self.topics.argsort(stable=True)
        shares = torch.arange(1, count + 1, dtype=torch.float64) ** -options.zipf
        shares /= shares.sum()
        self._ends, self._topic_lengths = shares[self._order].cumsum(0), self.topics.bincount(shares)

        signal = self._code(CHUNK_TOKENS, torch.Generator().manual_seed(seed)).times(self.directions)
        self._noise = float(signal.var(0).mean() * options.noise / (1 - options.noise)) ** 0.5

    @classmethod
    def recorded(cls, record: dict[str, Any]) -> "TrueFeatures":
        return cls(SyntheticOptions(**record["options"]), record["seed"])

    def chunk(self, stream: int, number: int) -> tuple[Tensor, SparseCode]:
        """Activations and their true code. The same arguments give the same chunk."""
        seed = np.random.SeedSequence([self.seed, stream, number]).generate_state(1, np.uint64)[0]
        code = self._code(CHUNK_TOKENS, generator := torch.Generator().manual_seed(int(seed)))
        x = code.times(self.directions)
        return x.add_(torch.randn(x.shape, generator=generator), alpha=self._noise), code

    def first(self, stream: int, tokens: int) -> Iterator[tuple[Tensor, SparseCode]]:
        """Whole chunks."""
        return (self.chunk(stream, number) for number in range(-(-tokens // CHUNK_TOKENS)))

    def _code(self, tokens: int, generator: torch.Generator) -> SparseCode:
        def uniform(size: int) -> Tensor:
            return torch.rand(size, generator=generator, dtype=torch.float64)

        def feature_at(places: Tensor) -> Tensor:
            return self._order[torch.searchsorted(self._ends, places).clamp_max(count - 1)]

        count, draws = self.options.features, torch.full((tokens,), self.options.active)
        owners = torch.repeat_interleave(torch.poisson(draws, generator).long())
        # A topic is as likely as its features together, so correlation leaves their frequencies alone.
        topics, places = self.topics[feature_at(uniform(tokens))][owners], uniform(len(owners))
        on_topic = self._topic_lengths.cumsum(0)[topics] - places * self._topic_lengths[topics]
        drawn = feature_at(torch.where(uniform(len(owners)) < self.options.correlation, on_topic, places))
        keys = (owners * count + torch.stack([drawn, self.parents[drawn]])).unique()
        strengths = torch.randn(len(keys), generator=generator).mul_(DEVIATION).exp_()
        return SparseCode.from_counts(
            (keys // count).bincount(minlength=tokens), keys % count, strengths, count
        )


class SyntheticSource(Source):
    chunk_rows = CHUNK_TOKENS
    size: int | None = None
    exclusion = Exclusion()

    def __init__(self, options: SyntheticOptions, seed: int, held_out_tokens: int) -> None:
        # The held-out rows are made in parts, and then joined.
        check_memory(torch.device("cpu"), 8 * held_out_tokens * options.dimensions, "--held-out-tokens")
        own = options.model_dump(include=set(SyntheticOptions.model_fields))
        record = {"options": own, "seed": seed}
        self.provenance, self.truth = Provenance(synthetic=record), TrueFeatures.recorded(record)
        self.layout, self._held_out_tokens = Layout.of(options.dimensions), held_out_tokens

    def chunks(self, start: int, stride: int, device: torch.device) -> Iterator[Chunk]:
        for number in itertools.count(start, stride):
            yield Chunk(self.truth.chunk(TRAINING, number)[0], TokenCounts(kept=CHUNK_TOKENS), 0)

    def held_out(self) -> Tensor:
        return torch.cat([x for x, _ in self.truth.first(HELD_OUT, self._held_out_tokens)])[
            : self._held_out_tokens
        ]
