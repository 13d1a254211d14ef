"""Everything about a run that its options leave open."""

import math
from dataclasses import dataclass

from isotrope.config import SaeOptions, SourceOptions, TrainConfig
from isotrope.errors import InputError
from isotrope.sae.penalty import PenaltyPlan

PAPER_CONTEXT = 1024


@dataclass(frozen=True)
class Recipe:
    arch: str
    paper: bool
    whiten: bool
    unit_decoder: bool  # whether decoder rows are held at norm 1
    width: int
    l0: float | None  # TopK's k, or the target of a steered penalty
    batch_size: int
    steps: int
    lr: float
    bias_lr_factor: float
    betas: tuple[float, float]
    warmup_steps: int
    decay_steps: int
    dead_after: int  # tokens without firing
    whitener_tokens: int
    penalty: PenaltyPlan | None

    def learning_rate(self, step: int) -> float:
        return self.lr * min(step / self.warmup_steps, 1, (self.steps - step) / self.decay_steps)


def text_options(config: TrainConfig) -> SourceOptions:
    """How a run reads its model and text."""
    context = config.context or (PAPER_CONTEXT if config.recipe == "paper" else None)
    options = config.model_dump(include=set(SourceOptions.model_fields))
    return SourceOptions.of(options, {"seed": config.order_seed, "context": context})


def run_tokens(options: SaeOptions, stored: int | None) -> int:
    if options.tokens:
        return options.tokens
    if options.recipe == "paper":
        return 500_000_000
    return max(stored, 500 * options.batch_size) if stored else 20_000_000


def make_recipe(options: SaeOptions, d: int, stored: int | None = None) -> Recipe:
    """`stored` is the number of distinct rows, if it is known."""
    paper, batch = options.recipe == "paper", options.batch_size
    width = options.width or 16 * d
    l0 = None if options.l1 else options.k or options.l0 or max(min(64, d // 4, width // 4), 1)
    if l0 and l0 > width:
        raise InputError(f"{options.changed('k', 'l0')[0]} {l0:g} is above the width, {width}")
    steps = run_tokens(options, stored) // batch
    if steps < 2:
        raise InputError(f"--tokens {options.tokens:,} is under two batches of {batch:,}")
    fit_on = max(20_480 if d <= 1024 else 32_768, 8 * d) if paper else max(65_536, 32 * d)
    fit_on = options.whitener_tokens or min(fit_on, steps * batch)
    if fit_on > steps * batch:
        raise InputError(f"--whitener-tokens {fit_on:,} is more than the run's {steps * batch:,} tokens")
    check_whitener_sample(min(fit_on, stored or fit_on), d)

    penalty = None
    if options.arch == "relu":
        ramp = min(5000, steps // 4) if paper else min(5000, steps // 20) if options.l1 else 0
        rate = min(0.05, 1 / math.sqrt(steps))
        # The default recipe's inputs have norm √d. Its λ is stated for norm 1, as the loss is.
        penalty = PenaltyPlan(options.l1 or 0.1, ramp, l0, rate, unit=1.0 if paper else d**-0.5)
    lr = _default_lr(options.arch, d, width, batch, steps) / (4 if options.init else 1)
    return Recipe(
        arch=options.arch,
        paper=paper,
        whiten=options.whitening == "pca",
        # Normalising an existing TopK SAE's rows in a new space would change which latents win.
        unit_decoder=not (paper if options.arch == "relu" else options.init),
        width=width,
        l0=l0,
        batch_size=batch,
        steps=steps,
        lr=options.lr or (5e-5 if paper else lr),
        # Inputs of norm √d need biases about that much larger than the entries of a unit row.
        bias_lr_factor=1.0 if paper else math.sqrt(d) / 2,
        betas=(0.9, 0.999) if paper else (0.8, 0.99),
        warmup_steps=max(min(1000, steps // (10 if paper else 50)), 1),
        decay_steps=max(round(steps * (0.2 if paper else 0.8)), 1),
        dead_after=10_000_000 if paper else min(10_000_000, max(steps * batch // 20, 25 * width)),
        whitener_tokens=fit_on,
        penalty=penalty,
    )


def _default_lr(arch: str, d: int, width: int, batch: int, steps: int) -> float:
    """Tuned on short runs at d = 768. The fall with run length meets the usual rates for 500M tokens."""
    rate = (
        (5e-3 if arch == "relu" else 2.7e-3)
        * (1000 / max(steps, 250)) ** 0.5
        * (batch / 2048) ** 0.25
        * (4096 / width) ** 0.25
    )
    return min(rate * (768 / d) ** 0.5, 0.02)


def check_whitener_sample(tokens: int, d: int) -> None:
    if tokens < 2 * d:
        raise InputError(
            f"too few tokens to fit a whitener: {tokens:,} distinct, and d = {d:,} needs at least {2 * d:,}"
        )
