from functools import cache

import pytest
import tiny_encoders
from helpers import SMALL

import isotrope


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return cache(lambda family: tiny_encoders.model(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def data_for(tmp_path_factory, corpus):
    images, sounds = (
        make(tmp_path_factory.mktemp(make.__name__)) for make in (tiny_encoders.images, tiny_encoders.sounds)
    )
    proteins = tiny_encoders.fasta(tmp_path_factory.mktemp("proteins") / "proteins.FASTA")
    others = {"whisper": sounds, "wav2vec2": sounds, "bert": corpus, "esm": proteins}
    return lambda family: others.get(family, images)


@pytest.fixture(scope="session")
def options_for(encoder, data_for):
    return lambda family: {"model": encoder(family), "layer": 1, "data": data_for(family), "quiet": True}


@pytest.fixture(scope="session")
def run_on(tmp_path_factory, options_for):
    return cache(
        lambda family: isotrope.train(**options_for(family) | SMALL, k=6, out=tmp_path_factory.mktemp("run"))
    )
