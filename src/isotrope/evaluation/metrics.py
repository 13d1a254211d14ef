"""Metrics by name: ours, and those that a user registers."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from isotrope.errors import InputError
from isotrope.evaluation.intervals import Draws
from isotrope.evaluation.pooling import PooledLatents
from isotrope.evaluation.prepared import PreparedTask
from isotrope.evaluation.scr import scr
from isotrope.evaluation.sparse_probing import sparse_probing
from isotrope.evaluation.tpp import tpp
from isotrope.kernels import SparseCode
from isotrope.sae import SAE


class Encoded(NamedTuple):
    """Some tokens, as a metric gets them. All is in raw space."""

    sae: SAE
    x: Tensor  # [tokens, d_in]
    target: Tensor  # [tokens, d_out]: x itself, but for a transcoder
    latents: SparseCode
    x_hat: Tensor


TokenMetric = Callable[[Encoded], Tensor]
TOKEN_METRICS: dict[str, TokenMetric] = {}
# Each gives figures for the task or for parts of it, by their names, or why a part has none.
TASK_METRICS: dict[
    str, Callable[[PreparedTask, PooledLatents], Iterator[tuple[str, dict[str, Draws] | str]]]
] = {
    "sparse_probing": sparse_probing,
    "tpp": tpp,
    "scr": scr,
}
_OURS = "core", "recovery", "absorption", *TASK_METRICS


def register_metric[Registered: TokenMetric](metric: Registered) -> Registered:
    """A decorator for a function from `Encoded` to one number for each token.

    Under the function's name, `eval` and `study` then report its mean, with an interval.
    """
    if metric.__name__ in _OURS or not metric.__name__.islower() or not metric.__name__.isidentifier():
        raise InputError(
            f"a metric cannot be called '{metric.__name__}'; give the function another name, in lower case"
        )
    TOKEN_METRICS[metric.__name__] = metric
    return metric


def check_metrics(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in (*_OURS, *TOKEN_METRICS)]:
        known = ", ".join((*_OURS, *TOKEN_METRICS))
        raise InputError(
            f"unknown metric '{unknown[0]}'; there are {known}. Import your own, or give it to --plugin"
        )


def of_tokens(names: Sequence[str]) -> list[str]:
    """Those that are computed on the core text."""
    return [name for name in names if name == "core" or name in TOKEN_METRICS]
