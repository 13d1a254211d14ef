"""The rates of format version 1, at which a job that was begun under it goes on."""

from typing import Any

_CONSTANTS = {"topk": 4e-3, "relu": 5e-3, "gated": 5e-3}


def rates(arch: str, d: int, width: int, batch_size: int, steps: int, fine_tunes: bool) -> dict[str, Any]:
    shape = (batch_size / 2048) ** 0.25 * (4096 / width) ** 0.25 * (768 / d) ** 0.5
    lr = min(_CONSTANTS.get(arch, 2.7e-3) * (1000 / max(steps, 250)) ** 0.5 * shape, 0.02)
    return {"lr": lr / (4 if fine_tunes else 1), "encoder_coupling": 0.0}
