"""`isotrope browse`: static pages that show what each latent means."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrope.activations.from_model import DEFAULT_CONTEXT, text_identity
from isotrope.browser.observations import Observations
from isotrope.browser.site import write_site
from isotrope.commands.given import Given, by_name, opened
from isotrope.config import BrowseConfig, Runtime
from isotrope.devices import use_device
from isotrope.errors import InputError
from isotrope.evaluation.target import check_compatible, target_of
from isotrope.jobs import JobFolder
from isotrope.paths import short_names
from isotrope.progress import Progress, note
from isotrope.text.contexts import Contexts
from isotrope.text.documents import Documents

CONTEXTS_AT_ONCE = 32


def browse(
    saes: Given | Sequence[Given] | Mapping[str, Given], config: BrowseConfig | None = None, /, **options: Any
) -> Path:
    """Write pages for one SAE, or for two side by side, and return the index's path."""
    config = BrowseConfig.continued(config, options)
    device, named = use_device(config.device), by_name(saes)
    if not 1 <= len(named) <= 2:
        raise InputError(f"browse takes one SAE or two, not {len(named)}")
    loaded = {name: opened(given, device, config.kernels) for name, given in named.items()}
    name, sae = next(iter(loaded.items()))
    target = target_of(sae, name, config)
    settings = config.as_json(exclude={"out", *Runtime.model_fields}) | text_identity(
        config.model_copy(update={"model": target.model})
    )
    folder = JobFolder(
        config.out,
        "browse.json",
        settings | {"sae": {"content": [sae.checksum() for sae in loaded.values()]}},
    )
    folder.require("index.html", "data/index.js")
    if not folder.finished:
        documents = Documents(config.data, config.text_column, config.split)
        hooked, length = target.hooked(device), config.context or DEFAULT_CONTEXT
        hooked.files.check_context(length)
        target.calibrate(hooked, config.precision)
        for name, sae in loaded.items():
            check_compatible(sae, name, hooked, config.transfer)
        rows = Contexts(documents, hooked.files.vocabulary, length, None, config.seed).training(epoch=0)
        first = next(rows, None)
        if first is None:
            raise InputError(f"{documents.name} holds no text")
        rows = itertools.islice(itertools.chain([first], rows), -(-config.tokens // length))
        with folder.claimed():
            observed = [Observations(sae, config.seed) for sae in loaded.values()]
            with Progress("read", config.tokens, config.quiet) as progress:
                done = 0
                while group := list(itertools.islice(rows, CONTEXTS_AT_ONCE)):
                    x = hooked.read(tokens := torch.from_numpy(np.stack(group)).to(device))
                    for each in observed:
                        each.add(tokens, x, hooked.kept(x, tokens)[0])
                    progress.show(done := done + tokens.numel())
            note("Writing the pages.", config.quiet)
            folder.update()
            write_site(config.out, short_names(list(loaded)), observed, hooked)
            folder.update(finished=True)
    return config.out / "index.html"
