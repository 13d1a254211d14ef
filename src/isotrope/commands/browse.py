"""`isotrope browse`: static pages that show what each latent means."""

import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch

from isotrope.activations.from_model import contexts_of, text_identity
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
from isotrope.text.padding import by_length, counted, token_ids

TOKENS_AT_ONCE = 4096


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
        hooked = target.hooked(device)
        contexts = contexts_of(hooked.files, config)
        target.calibrate(hooked, config.precision)
        for name, sae in loaded.items():
            check_compatible(sae, name, hooked, config.transfer)
        rows = contexts.training(epoch=0)
        if (first := next(rows, None)) is None:
            raise InputError(f"{contexts.documents.name} holds no text")
        rows = itertools.chain([first], rows)
        with folder.claimed():
            observed = [Observations(sae, config.seed) for sae in loaded.values()]
            with Progress("read", config.tokens, config.quiet) as progress:
                done, padding = 0, hooked.files.vocabulary.padding
                while group := contexts.first_rows(rows, min(TOKENS_AT_ONCE, config.tokens - done)):
                    batch = torch.from_numpy(np.stack(group))
                    for part in by_length(batch, padding, TOKENS_AT_ONCE):
                        x = hooked.read(tokens := batch[part].to(device))
                        shown = torch.where(hooked.unpadded(tokens).to(device), token_ids(tokens), -1)
                        for each in observed:
                            each.add(shown, x, hooked.kept(x, tokens)[0])
                    progress.show(done := done + int(counted(batch, padding).sum()))
            note("Writing the pages.", config.quiet)
            folder.update()
            write_site(config.out, short_names(list(loaded)), observed, hooked)
            folder.update(finished=True)
    return config.out / "index.html"
