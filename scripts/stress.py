"""Kill collect, train, eval and study at random moments, and check that each resumes to the same bits.

    python scripts/stress.py --kills 50

It builds a tiny model, so it needs no network.
"""

import argparse
import contextlib
import multiprocessing
import os
import random
import signal
import sys
import tempfile
import time
from pathlib import Path

import torch

from isotrope import cli, storage
from isotrope.activations import batches
from isotrope.commands import collect

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import tiny

# Loaded once, so that a kill lands in the work and not in the imports.
PRELOADED = [
    "isotrope.commands.study",
    "isotrope.kernels.cpu.backend",
    "transformers.models.gpt_neox.modeling_gpt_neox",
    "transformers.models.auto.tokenization_auto",
]


def job(arguments, fatal_write):
    """With `fatal_write`, the process dies in that write, and leaves half a file."""
    torch.set_num_threads(1)
    batches.WINDOW_ROWS, collect.SHARD_BYTES = 8192, 1
    writes, fsync = iter(range(1, 10**9)), os.fsync

    def dying(descriptor):
        if next(writes) == fatal_write:
            os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        fsync(descriptor)

    storage.os.fsync = dying
    with contextlib.redirect_stdout(None):
        sys.exit(cli.main([*map(str, arguments), "--quiet", "--device", "cpu"]))


def run(arguments, fatal_write=0, number=None, after=None):
    process = multiprocessing.get_context("forkserver").Process(target=job, args=(arguments, fatal_write))
    process.start()
    process.join(after)
    if process.is_alive():
        os.kill(process.pid, number)
        process.join()
    if process.exitcode > 0 and number in (None, signal.SIGKILL):
        sys.exit(f"{arguments[0]} failed")
    return process.exitcode


def results(out):
    """The bytes of all that a job is for. Records and logs also hold times."""
    patterns = "*sae_weights*", "shard-*", "held-out*", "scores.json", "runs.csv"
    return {
        path.relative_to(out): path.read_bytes()
        for each in patterns
        for path in out.rglob(each)
        if path.name[0] != "."
    }


def commands(root):
    model, corpus, task = (
        tiny.model(root / "model"),
        tiny.corpus(root / "text.jsonl"),
        tiny.task(root / "task.jsonl"),
    )
    source = ["--model", model, "--layer", 1, "--data", corpus, "--context", 32]
    train = ["train", *source, "--batch-size", 256, "--tokens", "100k", "--checkpoint-seconds", 0.05]
    run([*train, "--out", root / "sae"])
    (root / "study.toml").write_text(
        """source = { model = "model", layer = 1, data = "text.jsonl", context = 32 }
        store = { tokens = "30k" }
        train = { batch_size = 256, tokens = "30k", snapshots = ["10k"], checkpoint_seconds = 0.05 }
        grid = { arch = "relu" }
        eval = { tasks = "task.jsonl", metrics = ["core", "tpp"], context = 32, probe_seeds = 1 }"""
    )
    scoring = ["--data", corpus, "--tasks", task, "--context", 32, "--tokens", "40k"]
    return {
        "collect": lambda out: ["collect", *source, "--tokens", "55k", "--out", out],
        "train": lambda out: [*train, "--out", out],
        "eval": lambda out: ["eval", root / "sae", *scoring, "--cache", out, "--json", out / "scores.json"],
        "study": lambda out: ["study", root / "study.toml", "--out", out],
    }


def stress(name, command, root, kills, rng):
    start = time.perf_counter()
    run(command(whole := root / f"{name}-whole"))
    seconds, expected, done, rounds = time.perf_counter() - start, results(whole), 0, 0
    while done < kills:
        out = root / f"{name}-{(rounds := rounds + 1)}"
        for _ in range(min(4, kills - done)):
            if rng.random() < 0.4:
                status = run(command(out), fatal_write=rng.randint(1, 6))
            else:
                number = rng.choice([signal.SIGKILL, signal.SIGKILL, signal.SIGTERM, signal.SIGINT])
                status = run(command(out), number=number, after=rng.uniform(0.1, 0.7) * seconds)
            if status == 0:
                break
            done += 1
        run(command(out))
        if not expected or results(out) != expected:
            sys.exit(f"{name} gave other results after it was killed")
    print(f"{name}: {done} kills in {rounds} jobs, all with the same result")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50, help="In all, shared between the four commands.")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    multiprocessing.set_forkserver_preload(["__main__", *PRELOADED])
    with tempfile.TemporaryDirectory() as scratch:
        for name, command in commands(Path(scratch)).items():
            stress(name, command, Path(scratch), -(-args.kills // 4), random.Random(f"{args.seed} {name}"))
