"""`isotrope diff`: what fine-tuning changed, as the latents of a crosscoder on both models."""

import gc
import os
from dataclasses import asdict
from pathlib import Path
from typing import Any

from isotrope.analysis.latent_scaling import LatentScaling
from isotrope.analysis.opening import Loaded, open_with_model
from isotrope.analysis.profiles import observe, passages_for
from isotrope.browser.site import write_site
from isotrope.commands.train import train
from isotrope.config import DiffConfig, ModelOptions, ProfileConfig, TrainConfig
from isotrope.formats.common import source_names
from isotrope.jobs import JobFolder
from isotrope.progress import note
from isotrope.reports.diff import LATENTS, DiffResult, groups_of
from isotrope.sae import Crosscoder
from isotrope.storage import stamped, write_json


def diff(
    base: str | os.PathLike[str],
    tuned: str | os.PathLike[str],
    config: DiffConfig | None = None,
    /,
    **options: Any,
) -> DiffResult:
    """Train a crosscoder on two models, and write pages of the latents that tell them apart."""
    config = DiffConfig.continued(config, options)
    given = config.model_dump(exclude_unset=True, exclude={"profile_tokens"})
    own = {
        "model": [base, tuned],
        "crosscode": True,
        "arch": config.arch,
        "out": config.out / config.run_folder,
    }
    training = TrainConfig.continued(given, own)
    # The crosscoder's run guards the settings.
    folder = JobFolder(config.out, "diff.json", {})
    with folder.claimed():
        folder.update(profile_tokens=config.profile_tokens)
        run = train(training)
        checked = {
            "tokens": config.profile_tokens,
            "crosscoder": folder.world.by_leader(lambda: run.sae.checksum()),
        }
        missing = any(not (config.out / name).exists() for name in (LATENTS, "index.html", "data/index.js"))
        if folder.record.get("checked") != checked or any(folder.world.gather(missing)):
            folder.update(checked=None)
            folder.world.by_leader(lambda: _compare(training, config))
            folder.update(checked=checked)
    return DiffResult.of(config.out, run)


def _compare(training: TrainConfig, config: DiffConfig) -> None:
    """One pass gives both the sums of latent scaling and the latents' contexts."""
    # The models that were trained on are in reference cycles, and still take their room.
    gc.collect()
    shared = training.model_dump(include=set(ModelOptions.model_fields), exclude={"layer", "max_norm_ratio"})
    reading = ProfileConfig.of(shared, {"tokens": config.profile_tokens})
    (sae,), hooked = open_with_model([(str(training.out), training.out)], reading, Loaded())
    assert isinstance(sae, Crosscoder)
    scaling = LatentScaling(sae)
    (profiles,) = observe([sae], hooked, map(scaling.add, passages_for([sae], hooked, reading)), reading)
    note("Writing the pages.", config.quiet)
    differences, names = scaling.differences(), source_names(sae)
    place = f"{' against '.join(names)}, {hooked.name}"
    write_site(config.out, ["Crosscoder"], [profiles], [None], place, groups_of(differences, names))
    latents = [asdict(each) | {"fires_on": profiles.fires_on(each.latent)} for each in differences]
    write_json(
        Path(config.out, LATENTS), stamped({"models": names, "tokens": scaling.tokens, "latents": latents})
    )
