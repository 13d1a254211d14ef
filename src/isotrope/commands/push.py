"""`isotrope push`: upload an SAE to the Hugging Face Hub, with a model card."""

import tempfile
from pathlib import Path
from typing import Any

import huggingface_hub

from isotrope.commands.given import Given, opened
from isotrope.config import PushConfig
from isotrope.errors import InputError, explained
from isotrope.formats import saelens
from isotrope.formats.common import without_paths
from isotrope.reports.card import model_card, repository_card
from isotrope.sae import SAE
from isotrope.storage import read_json
from isotrope.training.run import RECORD


def push(sae: Given, config: PushConfig | None = None, /, **options: Any) -> str:
    """Upload the SAE and its card, and nothing else from its folder. Returns the id that `load` takes."""
    config = PushConfig.of(config, options)
    owner, name, *inside = config.repo.strip("/").split("/")
    repository, folder = f"{owner}/{name}", "/".join(inside)
    record = read_json(path) if not isinstance(sae, SAE) and (path := Path(sae, RECORD)).exists() else {}
    sae = opened(sae)
    sae.metadata = without_paths(sae.metadata)
    api = huggingface_hub.HfApi()
    with tempfile.TemporaryDirectory() as aside, explained(f"cannot push to {repository}", Exception):
        saelens.write(sae, Path(aside))
        Path(aside, "README.md").write_text(model_card(sae, config.repo, record), encoding="utf-8")
        api.create_repo(repository, private=not config.public, exist_ok=True)
        is_private, files = api.model_info(repository).private, set(api.list_repo_files(repository))
        if not config.public and not is_private:
            raise InputError(f"{repository} is public; add --public to push there")
        ours = {f"{folder}/{file.name}".lstrip("/") for file in Path(aside).iterdir()}
        # A whitener that was left there would be taken for this SAE's.
        if (taken := files & (ours | {f"{folder}/{saelens.WHITENER}".lstrip("/")})) and not config.overwrite:
            raise InputError(
                f"{repository} already has {min(taken)}; name a folder in it, or add --overwrite"
            )
        others = sorted(files - taken - {".gitattributes", "README.md"})
        if config.public and is_private and others:
            raise InputError(
                f"{repository} is private, and --public would publish {others[0]} too; "
                "make it public on the Hub if that is meant, or push to another repository"
            )
        api.upload_folder(
            repo_id=repository,
            folder_path=aside,
            path_in_repo=folder,
            delete_patterns=saelens.WHITENER,
            commit_message="Add an SAE",
        )
        if folder and "README.md" not in files:
            card = repository_card(sae, config.repo).encode()
            api.upload_file(path_or_fileobj=card, path_in_repo="README.md", repo_id=repository)
        if config.public and is_private:
            api.update_repo_settings(repository, private=False)
    return config.repo
