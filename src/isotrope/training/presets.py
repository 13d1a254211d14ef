"""From options to a recipe: a preset, then the architecture's defaults, then what the user gave."""

import math
from typing import Any, NamedTuple

from isotrope.activations.encoders import CAUSAL
from isotrope.activations.models import kind_if_known
from isotrope.activations.repeats import ROUND_NUMBERS
from isotrope.architectures import Architecture, architecture_for
from isotrope.config import RecipeOptions, SaeOptions, SourceOptions, TrainConfig
from isotrope.errors import InputError
from isotrope.layout import Layout
from isotrope.recipe import PenaltyPlan, Recipe, WhiteningPlan
from isotrope.training import version_1

PAPER_CONTEXT, DEFAULT_PASSES = 1024, 4
# Options that an architecture's `defaults` may hold. The constant is the c of the default learning rate.
_DEFAULTABLE = {"lr_constant", *RecipeOptions.model_fields} - {
    "recipe",
    "batch_size",
    "tokens",
    "passes",
    "shuffle_tokens",
}


class RunSize(NamedTuple):
    d: int  # of what a latent reads
    widest: int  # of the spans
    width: int
    batch_size: int
    steps: int


def _default_preset(size: RunSize, options: SaeOptions) -> dict[str, Any]:
    tokens = size.steps * size.batch_size
    return {
        "whitener_tokens": min(max(65_536, 32 * size.widest), tokens),
        # Inputs of norm √d need biases about that much larger than the entries of a unit row.
        "bias_lr_factor": math.sqrt(size.d) / 2,
        "betas": (0.8, 0.99),
        "warmup_steps": max(min(1000, size.steps // 50), 1),
        "decay_steps": max(round(0.8 * size.steps), 1),
        "dead_after": min(10_000_000, max(tokens // 20, 25 * size.width)),
        "penalty_warmup_steps": min(5000, size.steps // 20) if options.l1 else 0,
        # Inputs have norm √d. λ is stated for norm 1, as the loss is.
        "l1_unit": size.d**-0.5,
        "centres": True,
        "loss_unit": "variance",
    }


def _paper_preset(size: RunSize, options: SaeOptions) -> dict[str, Any]:
    """Appendix A, filled in from SAEBench's baseline recipe."""
    sample = max(20_480 if size.widest <= 1024 else 32_768, 8 * size.widest)
    return {
        "whitener_tokens": min(sample, size.steps * size.batch_size),
        "lr": 5e-5,
        "bias_lr_factor": 1.0,
        "betas": (0.9, 0.999),
        "warmup_steps": max(min(1000, size.steps // 10), 1),
        "decay_steps": max(round(0.2 * size.steps), 1),
        "dead_after": 10_000_000,
        "penalty_warmup_steps": min(5000, size.steps // 4),
        "l1_unit": 1.0,
        "centres": options.whitening != "none",
        "loss_unit": "mean_square",
    }


PRESETS = {"default": _default_preset, "paper": _paper_preset}


def _in_both_presets(size: RunSize, d_out: int) -> dict[str, Any]:
    return {
        "lr_constant": 6e-3,
        "encoder_coupling": 0.0,
        "adam_epsilon": 1e-8,
        "max_grad_norm": 1.0,
        "initialisation": "data",
        "decoder_norm": "unit",
        "aux_weight": 1 / 32,
        "aux_k": max(d_out // 2, 1),
        "threshold_steps": min(max(size.steps // 50, 1), 1000),
        "steering_rate": min(0.05, 1 / math.sqrt(size.steps)),
    }


def make_recipe(
    options: SaeOptions, layout: Layout, stored: int | None = None, first_step: int = 0, seed: int = 0
) -> Recipe:
    """`stored` is the number of distinct rows, if known."""
    architecture, (tokens, batch_size) = architecture_for(options), run_length(options, stored)
    d = layout.d_in // layout.layers
    # A cross-layer transcoder has many decoders for each latent, and many layers' latents for each output.
    expansion, k = (4, 16) if layout.cross_layer else (16, 64)
    width = options.width or expansion * layout.d_in // len(layout.reads)
    l0 = None if options.l1 else options.k or options.l0 or max(min(k, d // 4, width // 4), 1)
    steps = tokens // batch_size
    size = RunSize(d, layout.widest_span, width, batch_size, steps - first_step)
    _check_size(options, layout, size, l0, tokens)
    check_layout_options(options, layout.is_joint, layout.cross_layer)

    values = _in_both_presets(size, layout.d_out // layout.layers) | PRESETS[options.recipe](size, options)
    values |= _defaults_of(architecture, options, layout)
    if _is_version_1(options) and options.recipe == "default":
        values |= version_1.rates(options.arch, size.d, width, batch_size, steps, bool(options.init))
    values |= options.model_dump(include={"whitener_tokens", *_DEFAULTABLE}, exclude_none=True)
    if first_step:
        # The whitener is already there.
        values["whitener_tokens"] = min(values["whitener_tokens"], size.steps * batch_size)
    _check_values(values, layout, size, stored)
    # An encoder that follows the decoder needs small steps of its own, and the decoder can take larger ones.
    values.setdefault("encoder_lr_factor", 0.3 if values["encoder_coupling"] else 1.0)
    constant = values["lr_constant"] * (1.5 if values["encoder_coupling"] else 1)
    lr = values.get("lr") or _default_lr(constant, size, steps) / (4 if options.init else 1)
    input_norm = math.sqrt(size.d) if values["centres"] else 1.0
    # Above an L0 of 32 the band narrows as thresholds fall, or it would hold far more entries than fire.
    bandwidth = values.get("bandwidth") or 0.02 * min(32 / (l0 or 1), 1)
    whitening = WhiteningPlan(
        strength=0.0 if options.whitening == "none" else options.strength,
        denoise=options.denoise,
        loss_whitening=options.loss_whitening,
        symmetric=options.whitening == "zca",
        centres=values["centres"],
        loss_unit=values["loss_unit"],
    )
    return Recipe(
        **{name: values[name] for name in _AS_THEY_ARE},
        arch=options.arch,
        arch_options=architecture.options | options.arch_options,
        paper=options.recipe == "paper",
        whiten=options.whitening != "none",
        whitening=whitening,
        d_in=layout.d_in,
        d_out=layout.d_out,
        transcode=layout.transcodes,
        skip=options.skip,
        width=width,
        l0=l0,
        prefixes=() if "prefixes" in architecture.unused_options else _prefixes(options, width),
        penalty=_penalty(architecture.sparsity, options.l1, l0, values, layout.layers),
        unit_decoder=values["decoder_norm"] == "unit",
        seed=seed,
        batch_size=batch_size,
        first_step=first_step,
        steps=steps,
        closing_steps=-(-(options.closing_tokens or 0) // batch_size),
        lr=lr,
        closing_lr=values.get("closing_lr") or 0.1 * lr,
        bandwidth=bandwidth * input_norm,
        layers=layout.layers,
        sources=layout.sources,
    )


_AS_THEY_ARE = (
    "adam_epsilon",
    "aux_k",
    "aux_weight",
    "betas",
    "bias_lr_factor",
    "dead_after",
    "encoder_coupling",
    "encoder_lr_factor",
    "decay_steps",
    "initialisation",
    "max_grad_norm",
    "threshold_steps",
    "warmup_steps",
    "whitener_tokens",
)


def _defaults_of(architecture: type[Architecture], options: SaeOptions, layout: Layout) -> dict[str, Any]:
    defaults = architecture.defaults | (architecture.paper_defaults if options.recipe == "paper" else {})
    if unknown := defaults.keys() - _DEFAULTABLE:
        raise InputError(
            f"the defaults of {architecture.name} hold '{min(unknown)}', which is no option of a recipe"
        )
    # Coupling lost where the loss favours some of the whitened directions, as with the paper's whitening.
    # An SAE that is fine-tuned may have any scale between its two matrices.
    is_isotropic = options.whitening == "none" or not options.strength * (1 - options.loss_whitening)
    if layout.transcodes or options.init or options.recipe == "paper" or not is_isotropic:
        defaults |= {"encoder_coupling": 0.0}
    if layout.cross_layer:
        defaults |= {"decoder_norm": "free"}
    # Only the data can start an encoder and a decoder that lie in different spaces.
    return defaults | ({"initialisation": "data"} if layout.transcodes else {})


def check_layout_options(options: SaeOptions, is_joint: bool, cross_layer: bool) -> None:
    """Refuses what a crosscoder or a cross-layer transcoder cannot have."""
    if is_joint and (unused := options.changed("init", "closing_tokens", "skip")):
        raise InputError(f"{unused[0]} is not for a crosscoder or a cross-layer transcoder")
    if not cross_layer:
        return
    if not architecture_for(options).cross_layer:
        raise InputError(
            f"a cross-layer transcoder takes --arch topk, batchtopk or jumprelu, not {options.arch}"
        )
    if options.whitening == "zca" or options.decoder_norm == "unit":
        given = "--whitening zca" if options.whitening == "zca" else "--decoder-norm unit"
        raise InputError(f"{given} is not for a cross-layer transcoder")


def _check_size(options: SaeOptions, layout: Layout, size: RunSize, l0: float | None, tokens: int) -> None:
    if options.skip and not layout.transcodes:
        raise InputError("--skip is for a transcoder; add --transcode")
    if l0 and l0 > size.width:
        raise InputError(f"{options.changed('k', 'l0')[0]} {l0:g} is above the width, {size.width}")
    if size.steps < 2:
        raise InputError(f"--tokens {tokens:,} leaves under two batches of {size.batch_size:,} to train on")


def _check_values(values: dict[str, Any], layout: Layout, size: RunSize, stored: int | None) -> None:
    sample, tokens = values["whitener_tokens"], size.steps * size.batch_size
    if sample > tokens:
        raise InputError(f"--whitener-tokens {sample:,} is more than the run's {tokens:,} tokens")
    check_whitener_sample(min(sample, stored or sample), size.widest)
    if layout.transcodes and values["initialisation"] != "data":
        raise InputError("a transcoder needs --initialisation data")
    if layout.transcodes and values["encoder_coupling"]:
        raise InputError("--encoder-coupling is not for a transcoder, whose matrices lie in different spaces")


def text_options(config: TrainConfig) -> SourceOptions:
    """How a run reads its model and text."""
    context = config.context
    if not context and config.recipe == "paper":
        # Only other data than the Pile is worth looking the model up for.
        is_encoder = config.changed("data") and kind_if_known(config.model, config.revision) != CAUSAL
        context = None if is_encoder else PAPER_CONTEXT
    options = config.model_dump(include=set(SourceOptions.model_fields))
    return SourceOptions.of(options, {"seed": config.order_seed, "context": context})


def _is_version_1(options: SaeOptions) -> bool:
    return getattr(options, "data_version", None) == 1


def run_length(options: SaeOptions, stored: int | None) -> tuple[int, int]:
    """Tokens and batch size. Neither depends on the SAE, so that runs of several widths can share a pass."""
    adapts = options.recipe == "default" and not _is_version_1(options)
    if stored and options.passes and options.tokens:
        raise InputError("--tokens and --passes both set the length of a run on stored activations; give one")
    if stored and options.passes:
        tokens = options.passes * stored
    elif options.tokens or options.recipe == "paper":
        tokens = options.tokens or 500_000_000
    else:
        tokens = max(stored, 500 * (options.batch_size or 2048)) if stored else 20_000_000
    return tokens, options.batch_size or (_default_batch_size(tokens, options) if adapts else 2048)


def _default_batch_size(tokens: int, options: SaeOptions) -> int:
    """The power of two nearest to √tokens. Half as many gain less per token than they lose in time."""
    # A batch of the closing phase is whole contexts.
    least = 2048 if options.closing_tokens else 256
    return min(max(2 ** round(math.log2(tokens**0.5)), least), 4096)


def passes_of(config: TrainConfig, numbers: int, from_model: bool) -> int:
    """For a source of unknown size, from which the run sees this many numbers.

    Only a model costs more than keeping what it gave, and repeats pay fully only within a single round.
    """
    pays = from_model and numbers <= DEFAULT_PASSES * ROUND_NUMBERS
    return config.passes or (
        DEFAULT_PASSES if pays and config.recipe == "default" and not _is_version_1(config) else 1
    )


def _prefixes(options: SaeOptions, width: int) -> tuple[int, ...]:
    if max(options.prefixes, default=0) > width:
        raise InputError(f"--prefixes {max(options.prefixes)} is above the width, {width}")
    return tuple(sorted({*(options.prefixes or (width // 16, width // 4)), width} - {0}))


def _penalty(
    sparsity: str, l1: float | None, l0: float | None, values: dict[str, Any], layers: int
) -> PenaltyPlan | None:
    if sparsity == "l1":
        return PenaltyPlan(
            l1 or 0.1, values["penalty_warmup_steps"], l0, values["steering_rate"], values["l1_unit"]
        )
    if sparsity == "l0" and l0:
        # It starts at about the share of the variance that a token's last latent explains.
        return PenaltyPlan(0.1 / l0, values["penalty_warmup_steps"], l0, values["steering_rate"], 1 / layers)
    return None


def _default_lr(constant: float, size: RunSize, steps: int) -> float:
    """The exponents are those that benchmarks/recipe.py fits, to the nearest quarter."""
    shape = size.batch_size / 2048 * 4096 / size.width * 768 / size.d
    return min(constant * (1000 / max(steps, 250)) ** 0.5 * shape**0.25, 0.02)


def check_whitener_sample(tokens: int, d: int) -> None:
    if tokens < 2 * d:
        raise InputError(
            f"too few tokens to fit a whitener: {tokens:,} distinct, and d = {d:,} needs at least {2 * d:,}"
        )
