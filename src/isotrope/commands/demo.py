"""`isotrope demo`: SAEs on Pythia-70m with no whitening, the paper's and gentle, side by side."""

from typing import Any

from isotrope.commands.collect import collect
from isotrope.commands.evaluate import evaluate
from isotrope.commands.train import train_many
from isotrope.config import DemoConfig
from isotrope.jobs import JobFolder
from isotrope.progress import note
from isotrope.reports.scores import Evaluation

MODEL, LAYER = "EleutherAI/pythia-70m-deduped", 3
STORED_TOKENS, CE_TOKENS = 200_000, 8192
TRAINING: dict[str, Any] = {"width": 4096, "k": 32, "tokens": 400_000}


def demo(config: DemoConfig | None = None, /, **options: Any) -> Evaluation:
    """Collect, train and evaluate on the bundled text."""
    config = DemoConfig.of(config, options)
    out, runtime = config.out, config.runtime
    folder = JobFolder(out, "demo.json", {"model": MODEL, **TRAINING})
    with folder.claimed():
        folder.update()
        store = collect(
            model=MODEL, layer=LAYER, data="sample", tokens=STORED_TOKENS, out=out / "activations", **runtime
        )
        conditions = {"plain": "none", "paper": "pca", "gentle": "gentle"}
        variants = [{"whitening": whitening, "out": out / name} for name, whitening in conditions.items()]
        runs = train_many(variants, activations=store, **TRAINING, **runtime)
        results = evaluate(
            dict(zip(conditions, runs, strict=True)),
            data="sample",
            # The rest of the text is trained on.
            tokens=store.held_out_contexts().numel(),
            ce_tokens=CE_TOKENS,
            tasks="sample",
            cache=out / "cache",
            json=out / "results.json",
            **runtime,
        )
    note(
        f"The SAEs are in {out}. A run this small shows the tool at work; it does not test the paper.\n",
        config.quiet,
    )
    return results
