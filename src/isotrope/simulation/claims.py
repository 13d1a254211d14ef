"""Numbers for the claims of Appendix B.4."""

import numpy as np
from scipy import ndimage, stats

from isotrope.simulation.landscape import Landscape, Mixture

# The landscapes repeat every π.
ANGLES = 256
# The landscape has kinks, so derivatives are differences over this step, in radians.
STEP = np.pi / 90
STARTS, ITERATIONS = 32, 300
RATES = np.geomspace(0.01, 3, 11)
RECOVERED = 0.99

# Each measure, and whether the paper claims that whitening raises it.
CLAIMS = {
    "Isotropy: weakest over strongest direction": True,
    "Local optima, up to symmetry": False,
    "Alignment: rank correlation of sparsity and recovery": True,
    "Alignment: recovery at the sparsest dictionary": True,
    "Hessian condition number at the optimum": False,
    "Descent: share of starts that recover, at the best rate": True,
    "Descent: steps to recover, at the best rate": False,
    "Descent: share of rates that work": True,
}


def measure(mixture: Mixture, starts: np.ndarray) -> list[float]:
    """In the order of `CLAIMS`."""
    landscape = Landscape.of(mixture, ANGLES, period=np.pi)
    spread = mixture.spread(np.arange(ANGLES) * np.pi / ANGLES)
    best = np.unravel_index(landscape.sparsity.argmax(), landscape.sparsity.shape)
    coarse = (each[::2, ::2].ravel() for each in (landscape.sparsity, landscape.recovery))
    return [
        float(spread.min() / spread.max()),
        local_optima(landscape.sparsity),
        float(stats.spearmanr(*coarse).statistic),
        float(landscape.recovery[best]),
        hessian_condition(mixture, np.array(best) * np.pi / ANGLES),
        *descent(mixture, starts),
    ]


def local_optima(sparsity: np.ndarray) -> int:
    """Points that are the highest within about 3°. Swapping the features gives each a twin."""
    peaks = sparsity == ndimage.maximum_filter(sparsity, size=2 * round(len(sparsity) / 60) + 1, mode="wrap")
    return int(np.triu(peaks & (sparsity > 0), 1).sum())


def _loss(mixture: Mixture, angles: np.ndarray) -> np.ndarray:
    """The logarithm of the mean L1 norm, so that the data's scale does not set the step size."""
    return -np.log(mixture.sparsity(angles[..., 0], angles[..., 1]).clip(1e-12))


def hessian_condition(mixture: Mixture, at: np.ndarray) -> float:
    a, b = STEP / 2 * np.eye(2)[:, None], STEP / 2 * np.eye(2)[None]
    hessian = (
        _loss(mixture, at + a + b)
        - _loss(mixture, at + a - b)
        - _loss(mixture, at - a + b)
        + _loss(mixture, at - a - b)
    )
    return float(np.linalg.cond(hessian))


def descent(mixture: Mixture, starts: np.ndarray) -> tuple[float, float, float]:
    """Gradient descent on the two angles, from every start at every rate."""
    angles = np.tile(starts, (len(RATES), 1, 1))
    last_miss = np.zeros(angles.shape[:2])
    nudges = 1e-4 * np.array([np.eye(2), -np.eye(2)])
    for step in range(1, ITERATIONS + 1):
        losses = _loss(mixture, angles[..., None, None, :] + nudges)
        angles = angles - RATES[:, None, None] * (losses[..., 0, :] - losses[..., 1, :]) / 2e-4
        last_miss[mixture.recovery(angles[..., 0], angles[..., 1]) < RECOVERED] = step
    # A start has recovered the features once it stays with them for the last tenth of the run or longer.
    shares, steps = (last_miss < 0.9 * ITERATIONS).mean(1), np.median(last_miss, axis=1)
    best = np.lexsort((steps, -shares))[0]
    return float(shares[best]), float(steps[best]), float((shares >= 0.9).mean())
