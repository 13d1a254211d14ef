"""A weight matrix's update in plain PyTorch. Each compiled function is one kernel."""

from collections.abc import Callable
from functools import cache, wraps
from typing import Any, NamedTuple

import torch
from torch import Tensor

from isotrope.kernels.gradient import RowGradient
from isotrope.progress import note

# For a smaller matrix, compiling takes longer than it saves.
COMPILED_FROM = 2**22
_OPTIONS: dict[str, Any] = {
    # Otherwise the order of a row's sum may depend on which variant of a kernel was timed fastest.
    "deterministic": True,
    # Otherwise long expressions are written to memory halfway.
    "realize_opcount_threshold": 1000,
    "realize_reads_threshold": 1000,
    "realize_acc_reads_threshold": 1000,
}


class AdamScalars(NamedTuple):
    """The entries of the tensor that back ends take as `scalars`, in order."""

    step_size: Any  # the learning rate over the first moment's bias correction
    one_minus_beta1: Any
    one_minus_beta2: Any
    root_correction: Any  # of the second moment's bias
    epsilon: Any
    clip: Any  # the factor that clips the gradient


def dense_adam(
    weights: Tensor, gradient: Tensor, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor
) -> None:
    """In place."""
    adam = AdamScalars(*scalars.unbind())
    gradient = gradient * adam.clip
    exp_avg.lerp_(gradient, adam.one_minus_beta1)
    exp_avg_sq.lerp_(gradient.square_(), adam.one_minus_beta2)
    denominator = torch.sqrt(exp_avg_sq, out=gradient).div_(adam.root_correction).add_(adam.epsilon)
    weights.addcdiv_(exp_avg, denominator.div_(adam.step_size), value=-1)


class Terms(NamedTuple):
    """A `RowGradient` as tensors alone, before its projection."""

    rows: Tensor
    places: Tensor | None
    extra: Tensor | None
    extra_places: Tensor | None
    radial: Tensor | None

    @classmethod
    def of(cls, gradient: RowGradient, width: int) -> "Terms":
        places, rows = gradient.placed or (None, gradient.values)
        extra_places, extra = gradient.extra_by_row(width) or (None, None)
        return cls(rows, places, extra, extra_places, gradient.radial)


def summed(weights: Tensor, terms: Terms) -> Tensor:
    gradient = terms.rows if terms.places is None else terms.rows[terms.places].float()
    if terms.extra is not None and terms.extra_places is not None:
        gradient = gradient + torch.where(
            terms.extra_places[:, None] >= 0, terms.extra[terms.extra_places], 0
        )
    return gradient if terms.radial is None else torch.addcmul(gradient, weights, terms.radial[:, None])


def projected(weights: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
    """Without its part along each of the unit rows, and the size of that part."""
    along = (gradient * weights).sum(1)
    return torch.addcmul(gradient, weights, along[:, None], value=-1), along


_failures: list[str] = []


def _fused(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function whose first argument is the weights. Where compiling fails, it runs as it stands."""
    compiled = cache(lambda: torch.compile(function, dynamic=False, fullgraph=True, options=_OPTIONS))

    @wraps(function)
    def run(weights: Tensor, *others: Any) -> Any:
        if weights.numel() >= COMPILED_FROM and not weights.is_meta and not _failures:
            from torch import _dynamo

            for terms in (each for each in others if isinstance(each, Terms)):
                # Their numbers of rows change during a run.
                for rows in terms.extra, None if terms.places is None else terms.rows:
                    if rows is not None:
                        _dynamo.maybe_mark_dynamic(rows, 0)
            try:
                with _dynamo.config.patch(recompile_limit=256):
                    return compiled()(weights, *others)
            except _dynamo.exc.TorchDynamoException as error:
                _failures.append(str(error).strip().splitlines()[0])
                note(f"torch.compile does not work here, so steps are slower: {_failures[0]}")
        return function(weights, *others)

    return run


@_fused
def measure(weights: Tensor, terms: Terms, tangent: bool) -> tuple[Tensor, Tensor | None]:
    """Each row's squared norm, and the part along the weights that was projected out first."""
    gradient, along = (
        projected(weights, summed(weights, terms)) if tangent else (summed(weights, terms), None)
    )
    return gradient.square().sum(1), along


@_fused
def adam(
    weights: Tensor, terms: Terms, exp_avg: Tensor, exp_avg_sq: Tensor, scalars: Tensor, rounds: bool
) -> Tensor | None:
    """If it `rounds`, returns the new weights in bfloat16 for the next product."""
    dense_adam(weights, summed(weights, terms), exp_avg, exp_avg_sq, scalars)
    return weights.bfloat16() if rounds else None


@_fused
def normalise(weights: Tensor) -> None:
    """Apart from `adam`, whose one kernel a sum over each row would break into three."""
    weights /= weights.norm(dim=1, keepdim=True).clamp_min(1e-12)
