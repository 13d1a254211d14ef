"""`isotrope browse`: static pages that show what each latent means."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrope.activations.from_model import text_identity
from isotrope.browser.observations import Observations
from isotrope.browser.site import write_site
from isotrope.commands.given import Given, by_name, opened
from isotrope.config import BrowseConfig, EvalConfig, ModelOptions, Runtime
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.evaluation.bench import Bench
from isotrope.evaluation.subject import subject_of
from isotrope.jobs import JobFolder
from isotrope.paths import short_names
from isotrope.progress import Progress, note
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents

CONTEXTS_AT_ONCE = 32


def browse(
    saes: Given | Sequence[Given] | Mapping[str, Given], config: BrowseConfig | None = None, /, **options: Any
) -> Path:
    """Write pages for one SAE, or for two side by side, and return the index's path. See `BrowseConfig`."""
    config = BrowseConfig.continued(config, options)
    device, named = use_device(config.device), by_name(saes)
    if not 1 <= len(named) <= 2:
        raise InputError(f"browse takes one SAE or two, not {len(named)}")
    loaded = {name: opened(given, device, config.kernels) for name, given in named.items()}
    place = EvalConfig(
        **config.model_dump(
            include={*ModelOptions.model_fields, "transfer"}, exclude_unset=True, exclude_none=True
        )
    )
    name, sae = next(iter(loaded.items()))
    subject = subject_of(sae, name, place)
    settings = config.as_json(exclude={"out", *Runtime.model_fields}) | text_identity(
        config.model_copy(update={"model": subject.model})
    )
    folder = JobFolder(
        config.out,
        "browse.json",
        settings | {"sae": {"content": [sae.checksum() for sae in loaded.values()]}},
    )
    folder.require("index.html", "data/index.js")
    if not folder.finished:
        documents = Documents(config.data, config.text_column, config.split)
        bench = Bench(tap := subject.tap(device), subject, place)
        for name, sae in loaded.items():
            bench.check(sae, name)
        rows = Contexts(documents, tap.vocabulary, place.context, None, config.seed).training(epoch=0)
        first = next(rows, None)
        if first is None:
            raise InputError(f"{documents.name} holds no text")
        rows = itertools.islice(itertools.chain([first], rows), -(-config.tokens // place.context))
        with folder.claimed():
            observed = [Observations(sae, config.seed) for sae in loaded.values()]
            with Progress("read", config.tokens, config.quiet) as progress:
                done = 0
                while group := list(itertools.islice(rows, CONTEXTS_AT_ONCE)):
                    x = tap.read(tokens := torch.from_numpy(np.stack(group)).to(device))
                    for each in observed:
                        each.add(tokens, x, bench.exclusion.apply(x, tokens)[0])
                    progress.show(done := done + tokens.numel())
            note("Writing the pages.", config.quiet)
            folder.update()
            write_site(config.out, short_names(list(loaded)), observed, tap)
            folder.update(finished=True)
    return config.out / "index.html"
