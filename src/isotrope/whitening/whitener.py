"""The fixed map z = (x − μ)·Wᵀ under which an SAE trains."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from isotrope.errors import InputError
from isotrope.whitening.moments import Moments

# A share of the mean eigenvalue, so that the activations' units do not matter. It bounds every gain.
EPSILON = 1e-4
# A direction with under this share of its own columns' variance shows only that they depend on each other.
NOISE_FLOOR = 1e-6
# Variance that rounding to float32 alone produces, as a share of the mean squared entry, with a margin.
ROUNDING_FLOOR = 1e-13
_TENSORS = "mean", "basis", "gains", "variances"


@dataclass(frozen=True)
class Whitener:
    """W = diag(gains)·basis, or basisᵀ times that if `symmetric` (ZCA). Tensors are float64, on the CPU."""

    mean: Tensor  # [d]
    basis: Tensor  # [d, d] orthonormal rows
    gains: Tensor  # [d] 0 where a direction holds only noise
    variances: Tensor  # [d] of the raw activations along each row of the basis
    symmetric: bool = False

    @classmethod
    def pca(cls, moments: Moments, strength: float = 1.0, denoise: float = 0.0) -> Self:
        """Equations 8 and 9 of the paper. Strength 0 only centres and rotates.

        The weakest `denoise` of the directions get the gain of the next stronger one.
        """
        eigenvalues, eigenvectors = torch.linalg.eigh(moments.covariance.cpu())
        variances, basis = eigenvalues.flip(0).clamp_min(0), eigenvectors.T.flip(0).contiguous()
        # Each direction is held against the columns that it lies in, since one may dwarf the others.
        columns = moments.covariance.diagonal().cpu()
        noise = NOISE_FLOOR * columns + ROUNDING_FLOOR * (columns + moments.mean.cpu().square())
        floors = basis.square() @ noise + torch.finfo(torch.float64).eps * variances.sum()
        if not (variances > floors).any():
            raise InputError("the activations are constant, so there is nothing to learn")
        weakest = variances[-1 - int(denoise * len(variances))]
        gains = (variances.clamp_min(weakest) + EPSILON * variances.mean()) ** (-strength / 2)
        if strength:
            gains *= variances > floors
        return cls(moments.mean.cpu(), basis, gains, variances)

    @classmethod
    def identity(cls, moments: Moments) -> Self:
        variances = moments.covariance.diagonal().cpu().contiguous()
        basis = torch.eye(len(variances), dtype=torch.float64)
        return cls(torch.zeros_like(variances), basis, torch.ones_like(variances), variances)

    @classmethod
    def from_tensors(cls, tensors: dict[str, Tensor], prefix: str = "") -> Self:
        mean, basis, gains, variances = (tensors[prefix + name].clone() for name in _TENSORS)
        return cls(mean, basis, gains, variances, f"{prefix}symmetric" in tensors)

    def tensors(self, prefix: str = "") -> dict[str, Tensor]:
        mark = {f"{prefix}symmetric": torch.tensor(True)} if self.symmetric else {}
        return {prefix + name: getattr(self, name) for name in _TENSORS} | mark

    @property
    def parts(self) -> tuple["Whitener", ...]:
        """As in `SpanWhiteners`."""
        return (self,)

    @property
    def matrix(self) -> Tensor:
        """W."""
        matrix = self.gains[:, None] * self.basis
        return self.basis.T @ matrix if self.symmetric else matrix

    @property
    def inverse_gains(self) -> Tensor:
        return torch.where(self.gains > 0, 1 / self.gains, 0)

    @property
    def inverse(self) -> Tensor:
        """W⁻¹, equation 10."""
        inverse = self.basis.T * self.inverse_gains
        return inverse @ self.basis if self.symmetric else inverse

    @property
    def whitened_variance(self) -> float:
        """Mean ‖z − mean z‖²."""
        return float((self.variances * self.gains**2).sum())

    @property
    def column_variances(self) -> Tensor:
        """[d]: of z."""
        along_basis = self.variances * self.gains**2
        return along_basis @ self.basis.square() if self.symmetric else along_basis

    def scaled(self, factor: float) -> Self:
        return replace(self, gains=self.gains * factor)

    def invertible(self) -> Self:
        """Full whitening that drops no direction, since other rows may vary where the sample did not."""
        return replace(self, gains=(self.variances + EPSILON * self.variances.mean()).rsqrt())

    def whiten(self, x: Tensor) -> Tensor:
        return (x - self.mean.to(x)) @ self.matrix.T.to(x)

    def dewhiten(self, z: Tensor) -> Tensor:
        return z @ self.inverse.T.to(z) + self.mean.to(z)

    def loss_weights(self, whitening: float = 0.0) -> Tensor:
        """Along the basis, ‖x − x̂‖² = Σ weight·(z − ẑ)², so training never dewhitens.

        At `whitening` 1 the sum is ‖z − ẑ‖² instead.
        """
        return self.inverse_gains ** (2 - 2 * whitening) * (self.gains > 0)
