"""`isotrope demo`: a plain and a whitened SAE on Pythia-70m, side by side."""

from typing import Any

from isotrope.activations.from_model import DEFAULT_CONTEXT
from isotrope.commands.collect import collect
from isotrope.commands.evaluate import evaluate
from isotrope.commands.train import train_many
from isotrope.config import DemoConfig
from isotrope.progress import note
from isotrope.report.scores import Evaluation
from isotrope.storage import JobFolder

MODEL, LAYER = "EleutherAI/pythia-70m-deduped", 3
STORED_TOKENS, CE_TOKENS = 500_000, 16_384
TRAINING = {"width": 4096, "k": 32, "batch_size": 1024, "tokens": 1_000_000}


def demo(config: DemoConfig | None = None, /, **options: Any) -> Evaluation:
    """Collect, train and evaluate on the bundled text. The options are those of `DemoConfig`."""
    config = DemoConfig.of(config, options)
    out, runtime = config.out, config.runtime
    folder = JobFolder(out, "demo.json", {"model": MODEL, **TRAINING})
    with folder.claimed():
        folder.update()
        store = collect(
            model=MODEL, layer=LAYER, data="sample", tokens=STORED_TOKENS, out=out / "activations", **runtime
        )
        conditions = {"plain": "none", "whitened": "pca"}
        variants = [{"whitening": whitening, "out": out / name} for name, whitening in conditions.items()]
        runs = train_many(variants, activations=store, **TRAINING, **runtime)
        results = evaluate(
            dict(zip(conditions, runs, strict=True)),
            data="sample",
            # The text that `collect` held out comes first.
            tokens=(len(store.held_out_contexts()) - 1) * DEFAULT_CONTEXT,
            ce_tokens=CE_TOKENS,
            tasks="sample",
            cache=out / "cache",
            json=out / "results.json",
            **runtime,
        )
    note(
        f"Both SAEs are in {out}. A run this small shows the tool at work; it does not test the paper.\n",
        config.quiet,
    )
    return results
