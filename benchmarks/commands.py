"""Each command beside its Python function, on a small input and a larger one, with Pythia-70m, on a CPU."""

import subprocess
import sys
import tempfile
from pathlib import Path

from floors import product_seconds
from harness import print_table, timed

import isotrope
from isotrope.cli import COMMANDS
from isotrope.config import flag

TEXT = {"model": "EleutherAI/pythia-70m-deduped", "layer": 1, "data": "sample", "held_out_tokens": 4096}
STUDY = """source = {{ synthetic = true, dimensions = 96, features = 500 }}
train = {{ width = 777, tokens = {tokens}, held_out_tokens = 8192, seed = [0, 1, 2] }}
eval = {{ tokens = 8192 }}"""


def jobs(root, scale):
    """Each is a command, its operands and its options."""
    store, sae, tokens = root / "store", root / "sae", 12_000 * scale
    (study := root / "study.toml").write_text(STUDY.format(tokens=tokens))
    scoring = {"tasks": "sample", "texts_per_class": 25, "ce_tokens": 1024, "cache": root / "cache"}
    yield "collect", [], TEXT | {"tokens": tokens, "out": store}
    yield (
        "train",
        [],
        {"activations": store, "width": 1001 * scale, "k": 24, "tokens": 4 * tokens, "out": sae},
    )
    yield "eval", [sae], scoring | {"data": "sample", "tokens": tokens // 2}
    yield "export", [sae], {"format": "sparsify", "out": root / "exported"}
    yield "report", [sae], {"out": root / "report"}
    yield "browse", [sae], {"data": "sample", "tokens": tokens // 2, "out": root / "pages"}
    yield "spectrum", [], {"activations": store, "out": root / "spectrum"}
    yield "study", [study], {"out": root / "study"}
    yield "landscape", [], {"angles": 64 * scale, "dictionaries": 5 * scale, "out": root / "landscape"}


def by_command(name, operands, options):
    flags = [each for option, value in options.items() for each in (flag(option), value)]
    subprocess.run(
        [sys.executable, "-m", "isotrope", name, *map(str, operands + flags)], check=True, capture_output=True
    )


def by_function(name, operands, options):
    getattr(isotrope, COMMANDS[name].function)(
        *operands, **options | ({} if name in ("export", "report") else {"quiet": True})
    )


def floor(*job):
    return product_seconds(lambda: by_function(*job))


def seconds(run):
    return lambda *job: timed(lambda: run(*job))[0]


rows = {}
for scale in 1, 5:
    # The floor's run comes first, so that the function's pays for no import.
    for measure in floor, seconds(by_function), seconds(by_command):
        with tempfile.TemporaryDirectory() as root:
            for job in jobs(Path(root), scale):
                rows.setdefault(job[0], []).append(f"{measure(*job):.1f}")
header = ["Seconds", "Small: floor", "function", "command", "Large: floor", "function", "command"]
print_table(header, *([f"`{name}`", *times] for name, times in rows.items()))
