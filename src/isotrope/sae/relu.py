"""ReLU, with an L1 penalty weighted by the decoder's row norms."""

from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor

from isotrope.sae.objective import Batch, Fit, Rule, Weights
from isotrope.sae.penalty import Penalty


@dataclass(frozen=True)
class Relu:
    name: ClassVar[str] = "relu"

    def activate(self, pre: Tensor) -> Tensor:
        return pre.relu()

    def select(self, kernels: Any, x: Tensor, encoder: Tensor, bias: Tensor) -> Any:
        return kernels.positive(x, encoder, bias)


class ReluObjective:
    def __init__(self, penalty: Penalty, unit_decoder: bool) -> None:
        self.rule: Rule = Relu()
        self.penalty, self.unit_decoder, self.state = penalty, unit_decoder, penalty.state

    def prepare(self, idle: Tensor, tokens_ahead: int) -> None:
        self._density = float(self.state["l0"]) / len(idle)

    def gradients(self, batch: Batch, weights: Weights, out: Weights, idle: Tensor) -> Fit:
        kernels, tokens = batch.kernels(self._density), len(batch.x)
        l1, norms = self.penalty.at(batch.step), weights.decoder.norm(dim=1)
        code = self.rule.select(kernels, batch.x, weights.encoder, weights.b_enc)
        fit = batch.fit(kernels, code, weights.decoder, out, batch.x, cost=l1 * norms)
        if not self.unit_decoder:
            out.decoder.addcmul_(
                weights.decoder, (l1 / tokens * fit.usage.mass / norms.clamp_min(1e-12))[:, None]
            )
        self.penalty.observe(fit.usage.count.sum() / tokens, batch.step)
        return fit

    def report(self) -> dict[str, float]:
        return {"l1_weight": float(self.penalty.weight)}
