"""`isotrope label`: a chat model says what latents respond to, and is tested on its own answers."""

from contextlib import nullcontext
from typing import Any

import numpy as np

from isotrope.analysis import labels
from isotrope.analysis.judges import REQUESTS_AT_ONCE, local_judge, remote_judge
from isotrope.analysis.labels import Labels, RandomWindows
from isotrope.analysis.opening import Loaded, name_of, open_with_model
from isotrope.analysis.profiles import observe, passages_for, source_identity
from isotrope.commands.given import Given
from isotrope.config import LabelConfig, Runtime
from isotrope.errors import InputError
from isotrope.formats.common import without_paths
from isotrope.jobs import JobFolder
from isotrope.progress import Progress, note


def label(sae: Given, config: LabelConfig | None = None, /, **options: Any) -> Labels:
    """Model-written labels, each with its detection score. Nothing leaves this machine without `endpoint`."""
    loaded = Loaded.taken_from(options)
    config = LabelConfig.continued(config, options)
    (sae,), hooked = open_with_model([(name_of(sae), sae)], config, loaded)
    if hooked.files.tokenizer is None and not hooked.files.vocabulary.is_causal:
        raise InputError(f"label shows its judge text, and this model reads {hooked.files.vocabulary.reads}")
    judge_name, checksum, folder, done = without_paths(config.judge), sae.checksum(), None, {}
    if config.out:
        # The endpoint is never recorded, so no text is sent unless it is named again.
        settings = config.as_json(exclude={"out", "endpoint", *Runtime.model_fields})
        identity = source_identity(config, hooked) | {
            "sae": {"content": checksum},
            "by_endpoint": bool(config.endpoint),
        }
        folder = JobFolder(config.out, labels.RECORD, settings | identity)
        if folder.finished and hooked.is_users:
            raise InputError(f"{config.out} has labels already, and a model object may have changed since")
        if folder.finished:
            return Labels.read(config.out)
        done = dict(Labels.read(config.out)) if folder.record else {}
    judge = (
        remote_judge(config.endpoint, config.judge)
        if config.endpoint
        else local_judge(config.judge, hooked.device)
    )
    # So that a wrong address or name shows before the text is read.
    judge(["Say OK."], 2)

    windows = RandomWindows(config.seed)
    (profiles,) = observe(
        [sae], hooked, windows.passing(passages_for([sae], hooked, config)), config, labels.WANTED
    )
    if not (latents := labels.labellable(profiles)):
        raise InputError(
            f"no latent fired in {labels.WANTED.sampled} contexts, which a label needs; raise --tokens"
        )
    if missed := sorted(set(config.latents) - set(latents)):
        note(f"{len(missed)} latents, such as {missed[0]}, fired in too few contexts for a label.")
    if not config.latents:
        latents = sorted(np.random.default_rng(config.seed).permutation(latents)[: config.count].tolist())
    left = [latent for latent in latents if latent not in done]
    with (
        folder.claimed() if folder else nullcontext(),
        Progress("label", len(latents), config.quiet, len(done)) as progress,
    ):
        for start in range(0, len(left) + 1, REQUESTS_AT_ONCE):
            group = left[start : start + REQUESTS_AT_ONCE]
            done |= labels.write_labels(group, profiles, windows, judge, config.seed) if group else {}
            progress.show(len(done))
            if folder:
                folder.update(
                    **config.for_record(folder.path, {"endpoint"}),
                    written_by_model=judge_name,
                    baseline=labels.BASELINE,
                    labels={str(latent): each._asdict() for latent, each in done.items()},
                    finished=len(group) < REQUESTS_AT_ONCE,
                )
    return Labels(done, judge_name, checksum)
