"""`isotrope.attribute`: how much each latent, at each token, adds to a logit or any other number."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import sparse
from torch import Tensor

from isotrope.activations.hooked_model import HookedModel
from isotrope.activations.mixed_precision import FLOAT32
from isotrope.analysis.display import Shown
from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.passages import checked_texts, context_rows
from isotrope.analysis.spelling import Speller
from isotrope.commands.given import Given
from isotrope.config import AttributeConfig
from isotrope.errors import InputError
from isotrope.kernels import kernels_for
from isotrope.kernels.autograd import at_entries
from isotrope.sae import SAE
from isotrope.text.padding import token_ids

# From a text's [positions, vocabulary] logits to one number.
Metric = Callable[[Tensor], Tensor]
# Until the attributions add up, but for this share of the tokens' absolute ones.
STEPS_TRIED, LARGEST_REMAINDER = (16, 64, 256), 0.01


class Effect(NamedTuple):
    position: int
    latent: int
    activation: float
    attribution: float
    ablation: float  # how far the number falls when this alone is set to 0


@dataclass(repr=False)
class Attribution(Shown):
    tokens: list[str]
    target: str
    value: float
    baseline: float  # the same without any latent and without the error
    latents: sparse.csr_array  # [tokens, width] attributions
    error: np.ndarray  # [tokens] those of what the SAE does not reconstruct
    top: list[Effect]  # the largest, each with the effect of really ablating it

    @property
    def by_latent(self) -> np.ndarray:
        """[width] summed over the tokens."""
        return self.latents.sum(0)

    def _parts(self) -> Iterable[Any]:
        yield (
            f"{self.target} is {self.value:.3g}, and {self.baseline:.3g} without the latents and the error. "
            f"Latents are given {self.latents.sum():+.3g}, and the error {self.error.sum():+.3g}. "
            f"That leaves {self.value - self.baseline - self.latents.sum() - self.error.sum():+.2g}."
        )
        rows = ([each.position, self.tokens[each.position], *each[1:]] for each in self.top)
        yield [["Position", "Token", "Latent", "Activation", "Attribution", "Real ablation"], *rows]


def _token(hooked: HookedModel, given: Any) -> int:
    vocabulary = hooked.files.vocabulary
    if not isinstance(given, str):
        if not isinstance(given, int | np.integer) or not 0 <= given < vocabulary.size:
            raise InputError(f"the target {given!r} is no token, pair of tokens or function of the logits")
        return int(given)
    if len(ids := vocabulary.encode([given])[0]) != 1:
        pieces = Speller(hooked.files.tokenizer).tokens(ids.tolist())
        raise InputError(f"the target {given!r} is not one token but {pieces}; give one of these")
    return int(ids[0])


def _metric(hooked: HookedModel, target: Any, logits: Tensor) -> tuple[Metric, str]:
    if callable(target):
        return target, "The target"
    spell = Speller(hooked.files.tokenizer).spell
    if isinstance(target, tuple | list) and len(target) == 2:
        one, other = (_token(hooked, each) for each in target)
        return (
            lambda logits: logits[-1, one] - logits[-1, other],
            f"The logit of {spell(one)!r} less that of {spell(other)!r}",
        )
    token = int(logits[-1].argmax()) if target is None else _token(hooked, target)
    # What all logits share changes no probability.
    return (
        lambda logits: logits[-1, token] - logits[-1].mean(),
        f"The logit of {spell(token)!r} over the mean",
    )


def attribute(
    sae: Given, text: Any, target: Any = None, config: AttributeConfig | None = None, /, **options: Any
) -> Attribution:
    """What each latent that fires on `text` adds to a number. `model` may be a loaded one.

    `target` is the next token, the likeliest by default; a pair of tokens, for the gap between their
    logits; or a function from the [positions, vocabulary] logits to one number.
    """
    loaded = Loaded.taken_from(options)
    config = AttributeConfig.of(config, options)
    if loaded.model is not None and torch.finfo(loaded.model.dtype).bits < 32:
        raise InputError(
            f"in {loaded.model.dtype} the rounding of the logits can exceed a latent's effect; "
            "call model.float(), or give the model's name, which takes no more memory than its checkpoint"
        )
    (sae,), hooked = open_with_model([(name_of(sae), sae)], config, loaded)
    hooked.files.check_causal("attribute")
    if sae.layout.is_joint:
        raise InputError(f"attribute takes an SAE or a transcoder, not {sae.layout.kind}")
    is_one_list = not isinstance(text, str) and not (
        isinstance(text, list) and text and isinstance(text[0], dict)
    )
    ((first, *more),) = context_rows(
        hooked, list(checked_texts([text] if is_one_list else text)), config.context or hooked.files.longest
    )
    if more:
        raise InputError(f"the text is longer than a context of {len(first):,} tokens")
    # A latent's effect may be smaller than the error of 16-bit products.
    shared = hooked.precision, hooked.later_precision
    hooked.use(FLOAT32, FLOAT32)
    try:
        with torch.inference_mode(False), torch.no_grad():
            return _attribute(sae, hooked, torch.from_numpy(first)[None].to(hooked.device), target, config)
    finally:
        hooked.use(*shared)


def _attribute(
    sae: SAE, hooked: HookedModel, tokens: Tensor, target: Any, config: AttributeConfig
) -> Attribution:
    ids = token_ids(tokens)
    (rows,) = hooked.read(ids)
    kept, read, x = hooked.kept(rows, tokens[0])[0], hooked.layout.inputs(rows), hooked.layout.targets(rows)
    code = sae.encode(read, sparse=True)
    code = code.where(kept[code.tokens()] & (code.values != 0))
    no_latents = sae.output(code.with_values(0 * code.values), read)
    error, start = (x - sae.output(code, read)) * kept[:, None], torch.where(kept[:, None], no_latents, x)
    scale = torch.ones(len(x), 1, device=x.device) * sae.output_scale(read)
    metric, name = _metric(hooked, target, hooked.logits(ids, x[None])[0].float())

    def measured(at: Tensor) -> Tensor:
        """The number, summed over [versions, positions, d] activations."""
        numbers = list(map(metric, hooked.logits(ids.expand(len(at), -1), at).float()))
        first = numbers[0]
        if not isinstance(first, Tensor) or first.numel() != 1 or first.requires_grad != at.requires_grad:
            raise InputError("the target must give a tensor of one number that depends on the logits")
        return torch.stack(numbers).sum()

    @torch.enable_grad()
    def gradients(shares: Tensor) -> Tensor:
        at = torch.lerp(start, x, shares[:, None, None]).requires_grad_()
        return torch.autograd.grad(measured(at), at)[0]

    def mean_gradient(steps: int) -> Tensor:
        # Gauss and Legendre's nodes need fewer steps than even ones.
        nodes, weights = map(x.new_tensor, np.polynomial.legendre.leggauss(steps))
        size = max(min(hooked.logit_tokens, 256) // len(x), 1)
        batches = zip(((nodes + 1) / 2).split(size), (weights / 2).split(size), strict=True)
        return sum((torch.tensordot(w, gradients(shares), 1) for shares, w in batches), torch.zeros_like(x))

    value, baseline = float(measured(x[None])), float(measured(start[None]))
    if config.method == "gradient":
        slope = gradients(x.new_ones(1))[0]
    else:
        for steps in [config.steps] if config.steps else STEPS_TRIED:
            slope = mean_gradient(steps)
            parts = (slope * (x - start)).sum(1)
            if abs(parts.sum() - (value - baseline)) <= LARGEST_REMAINDER * parts.abs().sum():
                break
    along = at_entries(
        kernels_for(x.device, torch.float32), code, slope * scale, sae.W_dec, torch.zeros_like(sae.b_enc)
    )
    shares, positions, top = along * code.values, code.tokens(), []
    for entry in shares.abs().topk(min(config.checked, len(shares))).indices.tolist():
        position, latent, activation = (
            int(positions[entry]),
            int(code.latents[entry]),
            float(code.values[entry]),
        )
        ablated = x.clone()
        ablated[position] -= activation * scale[position] * sae.W_dec[latent]
        top.append(
            Effect(position, latent, activation, float(shares[entry]), value - float(measured(ablated[None])))
        )
    matrix = sparse.csr_array(
        tuple(each.cpu().numpy() for each in (shares, code.latents, code.offsets)), code.shape
    )
    spelt = Speller(hooked.files.tokenizer).tokens(ids[0].tolist())
    return Attribution(spelt, name, value, baseline, matrix, (slope * error).sum(1).cpu().numpy(), top)
