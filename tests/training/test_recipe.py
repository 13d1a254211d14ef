import pytest

from isotrope.config import SaeOptions, TrainConfig
from isotrope.layout import Layout
from isotrope.training.presets import make_recipe, text_options


def test_paper_recipe_is_appendix_a():
    recipe = make_recipe(SaeOptions(recipe="paper", arch="relu", l1=0.02), Layout.of(768))
    assert (recipe.steps, recipe.batch_size, recipe.whitener_tokens) == (244_140, 2048, 20_480)
    assert (recipe.penalty.warmup_steps, recipe.dead_after, recipe.betas) == (5000, 10_000_000, (0.9, 0.999))
    rates = [recipe.learning_rate(step) for step in (0, 500, 1000, 195_312, 219_726, 244_140)]
    assert rates == pytest.approx([0, 2.5e-5, 5e-5, 5e-5, 2.5e-5, 0])
    assert make_recipe(SaeOptions(recipe="paper"), Layout.of(2304)).whitener_tokens == 32_768
    assert text_options(TrainConfig(recipe="paper", out="x")).context == 1024


def test_default_rate_follows_width_batch_and_length():
    def rate(**options):
        return make_recipe(SaeOptions(**{"width": 4096, "tokens": "20M"} | options), Layout.of(768)).lr

    assert rate(width=65_536) < rate() < rate(tokens="2M")
    assert rate(batch_size=512) < rate()
    assert 2e-4 < rate(width=16_384, tokens="500M", encoder_coupling=0) < 6e-4


def test_the_default_batch_grows_with_the_run():
    recipes = (make_recipe(SaeOptions(tokens=each), Layout.of(768)) for each in ("50k", "1M", "4M", "5B"))
    assert [each.batch_size for each in recipes] == [256, 1024, 2048, 4096]


@pytest.mark.parametrize(
    ("options", "coupled"),
    [
        *((each, True) for each in ({}, {"whitening": "none"}, {"arch": "matryoshka"})),
        *((each, False) for each in ({"whitening": "pca"}, {"arch": "relu"}, {"encoder_coupling": 0})),
        *((each, False) for each in ({"recipe": "paper", "whitening": "none"}, {"init": "other"})),
    ],
)
def test_the_encoder_is_coupled_only_where_that_won(options, coupled):
    recipe = make_recipe(SaeOptions(**options), Layout.of(768))
    assert (recipe.encoder_coupling, recipe.encoder_lr_factor) == ((0.6, 0.3) if coupled else (0, 1))
