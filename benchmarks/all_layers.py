"""`train --layer all` against its parts: one pass over the model, and every layer's steps."""

import argparse
import tempfile
import time
from pathlib import Path
from unittest.mock import patch

from harness import print_table, timed

import isotrope
from isotrope.activations.model_and_data import open_model_and_text
from isotrope.commands import train
from isotrope.config import SourceOptions
from isotrope.training import loop

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--model", default="EleutherAI/pythia-70m-deduped")
parser.add_argument("--data", nargs="+", default=["sample"])
parser.add_argument("--tokens", type=int, default=600_000)
parser.add_argument("--passes", type=int, default=1)
parser.add_argument("--width", type=int, default=4096)
args = parser.parse_args()
spent = {"steps": 0.0, "scoring": 0.0}


def counted(name, function):
    def run(*arguments):
        seconds, result = timed(lambda: function(*arguments))
        spent[name] += seconds
        return result

    return run


def whole_run(layer, tokens):
    spent.update(steps=0, scoring=0)
    stepper = loop._stepper
    with (
        tempfile.TemporaryDirectory() as out,
        patch.object(loop, "_stepper", lambda *batch: counted("steps", stepper(*batch))),
        patch.object(train, "_score", counted("scoring", train._score)),
    ):
        options = {name: getattr(args, name) for name in ("model", "data", "passes", "width")}
        start = time.perf_counter()
        isotrope.train(**options, layer=layer, tokens=tokens, k=32, out=Path(out), quiet=True)
        return time.perf_counter() - start - spent["scoring"], spent["steps"], spent["scoring"]


last = open_model_and_text(SourceOptions(model=args.model, layer=0, data=args.data))[0].files.depth - 1
whole_run(0, 10_000)  # compiles
(lone, lone_steps, _), (every, steps, scoring) = (whole_run(layer, args.tokens) for layer in (last, "all"))
# A run on the last layer alone, less its steps, is one pass with its loading and tokenising.
one_pass = lone - lone_steps
print_table(
    ["All layers, s", "One pass, s", "The steps, s", "Ratio", "Then scoring, s"],
    [
        *(f"{each:.1f}" for each in (every, one_pass, steps)),
        f"{every / (one_pass + steps):.2f}",
        f"{scoring:.1f}",
    ],
)
