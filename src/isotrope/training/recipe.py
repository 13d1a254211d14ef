"""Everything about a run that its options leave open."""

import math
from dataclasses import dataclass

from isotrope.config import SaeOptions, SourceOptions, TrainConfig
from isotrope.errors import InputError
from isotrope.sae.penalty import PenaltyPlan

PAPER_CONTEXT = 1024
# The peak rate of the closing phase, as a share of the run's.
CLOSING_RATE = 0.1
_RATES = {"topk": 4e-3, "relu": 5e-3, "gated": 5e-3}


@dataclass(frozen=True)
class WhiteningPlan:
    """A member of the whitening family. The fields are the options of the same names."""

    strength: float
    denoise: float
    symmetric: bool  # ZCA
    loss_whitening: float


@dataclass(frozen=True)
class Recipe:
    arch: str
    paper: bool
    whiten: bool
    whitening: WhiteningPlan
    d_in: int
    d_out: int
    transcode: bool
    skip: bool
    prefixes: tuple[int, ...]  # Matryoshka's, the whole width last
    unit_decoder: bool  # whether decoder rows are held at norm 1
    width: int
    l0: float | None  # k, or the target of a steered penalty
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
    closing_steps: int  # after `steps`

    @property
    def all_steps(self) -> int:
        return self.steps + self.closing_steps

    def learning_rate(self, step: int) -> float:
        if self.steps <= step < self.all_steps:
            return CLOSING_RATE * self.lr * (self.all_steps - step) / self.closing_steps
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


def make_recipe(options: SaeOptions, columns: int, stored: int | None = None, inputs: int = 0) -> Recipe:
    """`stored` is the number of distinct rows, if known. A transcoder reads their first `inputs` columns."""
    if options.skip and not inputs:
        raise InputError("--skip is for a transcoder; add --transcode")
    d, d_out = inputs or columns, columns - inputs
    paper, batch = options.recipe == "paper", options.batch_size
    width = options.width or 16 * d
    l0 = None if options.l1 else options.k or options.l0 or max(min(64, d // 4, width // 4), 1)
    if l0 and l0 > width:
        raise InputError(f"{options.changed('k', 'l0')[0]} {l0:g} is above the width, {width}")
    steps = run_tokens(options, stored) // batch
    if steps < 2:
        raise InputError(f"--tokens {options.tokens:,} is under two batches of {batch:,}")
    widest = max(d, d_out)
    fit_on = max(20_480 if widest <= 1024 else 32_768, 8 * widest) if paper else max(65_536, 32 * widest)
    fit_on = options.whitener_tokens or min(fit_on, steps * batch)
    if fit_on > steps * batch:
        raise InputError(f"--whitener-tokens {fit_on:,} is more than the run's {steps * batch:,} tokens")
    check_whitener_sample(min(fit_on, stored or fit_on), widest)

    lr = _default_lr(options.arch, d, width, batch, steps) / (4 if options.init else 1)
    return Recipe(
        arch=options.arch,
        paper=paper,
        whiten=options.whitening != "none",
        whitening=WhiteningPlan(
            0.0 if options.whitening == "none" else options.strength,
            options.denoise,
            options.whitening == "zca",
            options.loss_whitening,
        ),
        d_in=d,
        d_out=d_out,
        transcode=bool(inputs),
        skip=options.skip,
        prefixes=_prefixes(options, width) if options.arch == "matryoshka" else (),
        # Normalising an existing TopK SAE's rows in a new space would change which latents win.
        unit_decoder=not {"relu": paper, "topk": options.init}.get(options.arch),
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
        penalty=_penalty(options, d, l0, steps),
        closing_steps=-(-(options.closing_tokens or 0) // batch),
    )


def _prefixes(options: SaeOptions, width: int) -> tuple[int, ...]:
    if max(options.prefixes, default=0) > width:
        raise InputError(f"--prefixes {max(options.prefixes)} is above the width, {width}")
    return tuple(sorted({*(options.prefixes or (width // 16, width // 4)), width} - {0}))


def _penalty(options: SaeOptions, d: int, l0: float | None, steps: int) -> PenaltyPlan | None:
    paper, rate = options.recipe == "paper", min(0.05, 1 / math.sqrt(steps))
    if options.arch == "jumprelu" and l0:
        # About the share of the variance that a token's last latent explains.
        return PenaltyPlan(0.1 / l0, 0, l0, rate)
    if options.arch not in ("relu", "gated"):
        return None
    ramp = min(5000, steps // 4) if paper else min(5000, steps // 20) if options.l1 else 0
    # The default recipe's inputs have norm √d. Its λ is stated for norm 1, as the loss is.
    return PenaltyPlan(options.l1 or 0.1, ramp, l0, rate, unit=1.0 if paper else d**-0.5)


def _default_lr(arch: str, d: int, width: int, batch: int, steps: int) -> float:
    """Tuned on short runs at d = 768. The fall with run length meets the usual rates for 500M tokens."""
    rate = (
        _RATES.get(arch, 2.7e-3)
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
