"""`isotrope browse`: static pages that show what each latent means."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from isotrope.analysis.labels import Labels
from isotrope.analysis.opening import Loaded, open_with_model
from isotrope.analysis.profiles import observe, passages_for, source_identity
from isotrope.browser.site import write_site
from isotrope.commands.given import Given, by_name
from isotrope.config import BrowseConfig, Runtime
from isotrope.errors import InputError
from isotrope.jobs import JobFolder
from isotrope.paths import expanded, short_names
from isotrope.progress import note
from isotrope.storage import digest


def browse(
    saes: Given | Sequence[Given] | Mapping[str, Given], config: BrowseConfig | None = None, /, **options: Any
) -> Path:
    """Write pages for one SAE, or for two side by side, and return the index's path."""
    loaded = Loaded.taken_from(options)
    config, named = BrowseConfig.continued(config, options), by_name(saes)
    if not 1 <= len(named) <= 2:
        raise InputError(f"browse takes one SAE or two, not {len(named)}")
    opened, hooked = open_with_model(list(named.items()), config, loaded)
    checksums = [sae.checksum() for sae in opened]
    labels = {each.sae_checksum: each for each in (Labels.read(expanded(name)) for name in config.labels)}
    if labels.keys() - checksums:
        raise InputError("--labels were written for another SAE")
    # Labels may be added to pages that exist.
    settings = config.as_json(exclude={"out", "labels", *Runtime.model_fields}) | source_identity(
        config, hooked
    )
    folder = JobFolder(
        config.out, "browse.json", settings | {"sae": {"content": checksums}}, config.defaults()
    )
    folder.require("index.html", "data/index.js")
    shown = digest([list(each.items()) for each in labels.values()]) if labels else None
    if not folder.finished or hooked.is_users or (labels and folder.record.get("labels") != shown):
        profiles = observe(opened, hooked, passages_for(opened, hooked, config), config)
        note("Writing the pages.", config.quiet)
        with folder.claimed():
            folder.update(finished=False)
            place = f"{Path(hooked.files.name).name}, {hooked.name}"
            write_site(
                config.out, short_names(list(named)), profiles, list(map(labels.get, checksums)), place
            )
            folder.update(finished=True, labels=shown)
    return config.out / "index.html"
