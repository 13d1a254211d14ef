import shutil
from types import SimpleNamespace
from unittest.mock import create_autospec

import huggingface_hub
import pytest
import torch
from helpers import random_sae

import isotrope
from isotrope import InputError


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """Held to the real client's signatures, and backed by a folder."""
    api, root = create_autospec(huggingface_hub.HfApi, instance=True), tmp_path / "hub"
    api.model_info.return_value = SimpleNamespace(private=True)
    api.list_repo_files.side_effect = lambda _: [
        path.relative_to(root).as_posix() for path in root.rglob("*")
    ]
    api.upload_folder.side_effect = lambda folder_path, path_in_repo, **_: shutil.copytree(
        folder_path, root / path_in_repo, dirs_exist_ok=True
    )
    monkeypatch.setattr(huggingface_hub, "HfApi", lambda: api)
    return api


def test_pushes_the_sae_and_a_card_without_local_paths(tmp_path, hub, trained, source):
    assert isotrope.push(trained, repo="me/saes/layer-1") == "me/saes/layer-1"
    hub.create_repo.assert_called_once_with("me/saes", private=True, exist_ok=True)
    folder = tmp_path / "hub/layer-1"
    assert torch.equal(isotrope.load(folder).W_dec, trained.sae.W_dec)
    assert f"{trained.scores['explained_variance']:.4g}" in (folder / "README.md").read_text()
    assert not any(str(source["model"].parent).encode() in path.read_bytes() for path in folder.iterdir())


def test_neither_overwrites_nor_publishes_unless_told(hub, trained):
    isotrope.push(trained, repo="me/saes")
    with pytest.raises(InputError, match="already has"):
        isotrope.push(trained, repo="me/saes")
    hub.model_info.return_value.private = False
    with pytest.raises(InputError, match="is public"):
        isotrope.push(trained, repo="me/saes", overwrite=True)
    isotrope.push(trained, repo="me/saes", overwrite=True, public=True)
    assert hub.upload_folder.call_count == 2


def test_public_publishes_no_more_than_this_sae(hub, trained):
    isotrope.push(trained, repo="me/saes/one", public=True)
    hub.update_repo_settings.assert_called_once_with("me/saes", private=False)
    assert hub.upload_file.call_args.kwargs["path_in_repo"] == "README.md"
    with pytest.raises(InputError, match="would publish one"):
        isotrope.push(trained, repo="me/saes/two", public=True)


def test_overwriting_removes_an_old_whitener(hub, trained):
    isotrope.push(trained, repo="me/saes")
    isotrope.push(random_sae(), repo="me/saes", overwrite=True)
    assert hub.upload_folder.call_args.kwargs["delete_patterns"] == "whitener.safetensors"
