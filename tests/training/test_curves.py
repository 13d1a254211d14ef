"""Loss curves that no change may move by accident. To move them on purpose, run this file."""

import json
import sys
from pathlib import Path

import pytest

sys.path.insert(0, str(Path(__file__).parents[1]))
from helpers import activations, make_trainer

CURVES = Path(__file__).with_name("curves.json")
RUNS = {
    "topk": {"k": 3},
    "topk plain": {"k": 3, "whitening": "none"},
    "topk paper": {"k": 3, "recipe": "paper", "lr": 2e-3},
    "relu": {"arch": "relu", "l0": 6},
    "relu paper": {"arch": "relu", "l1": 0.05, "recipe": "paper", "whitening": "none", "lr": 2e-3},
}


def curve(options):
    x = activations()
    trainer, losses = make_trainer(x, "portable", **options), []
    for batch in x.split(64)[:40]:
        trainer.step(trainer.whiten(batch))
        losses.append(round(trainer.report()["reconstruction_loss"], 5))
    return losses[3::4]


@pytest.mark.parametrize("name", RUNS)
def test_loss_curve_has_not_moved(name):
    assert curve(RUNS[name]) == pytest.approx(json.loads(CURVES.read_text())[name], rel=0.002)


if __name__ == "__main__":
    lines = (f'  "{name}": {curve(options)}' for name, options in RUNS.items())
    CURVES.write_text("{\n" + ",\n".join(lines) + "\n}\n")
