"""Timing, and calls into the peers' environments (`make peers`). Both sides import this."""

import itertools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch

HERE = Path(__file__).parent
# Without these, page faults on large temporaries cost the peers up to half their speed.
ALLOCATOR = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "16000000000"}


def timed(action):
    start = time.perf_counter()
    result = action()
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter() - start, result


def median_seconds(step, batches, warm_up=2, average=statistics.median):
    return average([timed(lambda x=x: step(x))[0] for x in batches][warm_up:])


def seconds_in_a_row(step, batches, steps):
    """A GPU is waited for only at the end. The best of three rounds, since the first warms up."""

    def run():
        for x in itertools.islice(itertools.cycle(batches), steps):
            step(x)

    return min(timed(run)[0] for _ in range(3)) / steps


def peak_gigabytes(*arguments):
    """The peak resident memory of an isotrope command."""
    command = [sys.executable, "-m", "isotrope", *map(str, arguments), "--quiet"]
    silent = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    _, status, usage = os.wait4(os.posix_spawn(sys.executable, command, os.environ, file_actions=silent), 0)
    if status:
        sys.exit(f"failed: {' '.join(command)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e9


def ask_peer(environment, script, **question):
    """Run `answer(**question)` of a script in peers/, in that environment."""
    with tempfile.TemporaryDirectory() as folder:
        torch.save(question, path := Path(folder) / "message.pt")
        python = HERE.parent / ".peers" / environment / "bin/python"
        variables = (
            os.environ
            | ALLOCATOR
            | {
                "PYTHONPATH": os.pathsep.join(map(str, (HERE, HERE.parent / "tests/formats"))),
                "TQDM_DISABLE": "1",
                "PYTHONWARNINGS": "ignore",
            }
        )
        subprocess.run(
            [python, HERE / "peers" / script, path],
            env=variables,
            check=True,
            stdout=subprocess.DEVNULL,
            cwd=folder,
        )
        return torch.load(path)


def serve(answer):
    torch.save(answer(**torch.load(sys.argv[1])), sys.argv[1])


def print_table(*rows):
    for row in rows[0], ["---"] * len(rows[0]), *rows[1:]:
        print("| " + " | ".join(map(str, row)) + " |")
    print()
