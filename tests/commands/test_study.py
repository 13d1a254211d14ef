import csv
import shutil
from pathlib import Path

import pytest

import isotrope
from isotrope import InputError
from isotrope.activations.from_model import ModelSource
from isotrope.cli import main
from isotrope.study.plan import read_plan

RECIPES = Path(__file__).parents[2] / "recipes"


@pytest.fixture
def study(tmp_path, source, task_file):
    def write(rest):
        (tmp_path / "study.toml").write_text(
            f"""\ufefftitle = "<script>alert(1)</script>"
            [[source]]
            model = "{source["model"]}"
            layer = 1
            [eval]
            tasks = "{task_file}"
            context = 32
            probe_seeds = 1
            [train]
            data = "{source["data"]}"
            context = 32
            batch_size = 256
            tokens = "10k"
            {rest}"""
        )
        return tmp_path / "study.toml"

    return write


def dates(folder):
    return {
        path: path.stat().st_mtime_ns for part in ("runs", "scores") for path in (folder / part).rglob("*.*")
    }


def test_runs_reports_and_grows(tmp_path, study, monkeypatch):
    passes, real, out = [], ModelSource.chunks, tmp_path / "out"
    monkeypatch.setattr(ModelSource, "chunks", lambda *a, **k: passes.append(1) or real(*a, **k))
    grid = "seed = [0, 1, 2]\n[[grid]]\nk = 4\ntable = '=1+1 $x^$ | <b>'\nsnapshots = ['5k']\n"
    report = isotrope.run_study(study(grid), out=out, quiet=True)
    assert (len(report.results), len(report.comparisons[0].pairs), len(passes)) == (9, 3, 1)
    assert list(report.results[0].by_tokens) == [5000, 9984]

    page = report.page.read_text()
    assert "<script>" not in page and "<b>" not in page
    assert page.count("data:image/png") == len(list((out / "figures").iterdir())) == 5
    assert all(
        each in page
        for each in ("Spurious correlation removal", "corpus.jsonl", "crossed.jsonl", "unadjusted")
    )
    assert str(tmp_path.parent) not in page
    assert "\\<b\\>" in (out / "report.md").read_text()
    with (out / "comparisons.csv").open(encoding="utf-8-sig") as file:
        assert {row["table"][:5] for row in csv.DictReader(file)} == {"'=1+1"}

    before = dates(out)
    grown = isotrope.run_study(study(grid + "[[grid]]\narch = 'relu'\nl0 = 6\nseed = 0"), out=out, quiet=True)
    assert before.items() < dates(out).items()
    assert "ReLU at equal L0. There are too few seeds" in str(grown)


def test_a_failed_run_does_not_sink_the_rest(tmp_path, study, capsys):
    file = study("[store]\ntokens = '10k'\n[[grid]]\nk = [4, 9999]\n[compare]\nlr = [0.001, 0.01]")
    assert main(["study", str(file), "--out", str(tmp_path / "out"), "--quiet"]) == 1
    assert capsys.readouterr().out.count("Failed:") == 2
    assert len(list((tmp_path / "out" / "scores").iterdir())) == 2


def test_dry_run_writes_nothing(tmp_path, study):
    forecast = isotrope.run_study(study("k = [4, 8]"), out=tmp_path / "out", dry_run=True)
    assert sum("topk" in job.name for job in forecast.jobs) == 6
    assert forecast.disk > 0 and "to do" in str(forecast)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("rest", "message"),
    [
        ("widht = 64", "did you mean 'width'"),
        ("[gird]\nk = 4", "did you mean 'grid'"),
        ("k = []", "empty list"),
        ("whitening = 'pca'", "only \\[compare\\]"),
        ("[compare]\nwhitening = ['pca']", "two or more"),
        ("[compare]\nheld_out_tokens = [1000, 2000]", "the data to score both sides on"),
        ("k = ", "cannot read"),
        (f"seed = {list(range(200))}\nk = {list(range(1, 60))}", "the limit is 10,000"),
    ],
)
def test_bad_files(tmp_path, study, rest, message):
    with pytest.raises(InputError, match=message):
        isotrope.run_study(study(rest), out=tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_recipes(tmp_path):
    plans = {path.stem: read_plan(path, tmp_path, {}) for path in RECIPES.glob("*.toml")}
    tables = [run.comparison for run in plans["paper"].runs]
    assert [tables.count(name) for name in ("ReLU at equal λ", "TopK", "ReLU at equal L0")] == [72, 48, 48]
    assert len(plans["laptop"].runs) == 54


def test_a_moved_study_keeps_its_runs_and_retrained_ones_are_scored_again(tmp_path, source):
    def run(folder):
        (result, *_) = isotrope.run_study(folder / "study.toml", out=folder / "out", quiet=True).results
        return result.value("explained_variance")

    (first := tmp_path / "first").mkdir()
    shutil.copy(source["data"], first / "text.jsonl")
    (first / "study.toml").write_text(
        f"""source = {{ model = "{source["model"]}", layer = 1, data = "text.jsonl" }}
        train = {{ batch_size = 256, tokens = "5k" }}
        eval = {{ metrics = "core" }}"""
    )
    before, moved = run(first), first.rename(tmp_path / "moved")
    untouched = dates(moved / "out")
    assert (run(moved), dates(moved / "out")) == (before, untouched)
    (moved / "text.jsonl").write_text(source["data"].read_text().replace("w1", "w2"))
    shutil.rmtree(moved / "out/runs")
    assert run(moved) != before


def test_named_conditions_and_tuned_rates_on_synthetic_data(tmp_path):
    (file := tmp_path / "study.toml").write_text(
        """source = { synthetic = true, dimensions = 16, features = 48, active = 2 }
        train = { arch = "batchtopk", width = 64, k = 3, batch_size = 256, tokens = "16k", seed = [4, 5, 6] }
        compare = { plain = { whitening = "none" }, half = { strength = 0.5, denoise = 0.1 } }
        tune = { lr = [1e-6, 0.01, 1000] }
        eval = { tokens = "8k" }"""
    )
    assert len(isotrope.run_study(file, out=tmp_path / "out", dry_run=True).jobs) == 10
    report = isotrope.run_study(file, out=tmp_path / "out", quiet=True)
    assert not report.failures
    assert [each.recipe["lr"] for each in report.results] == [0.01] * 6
    assert len(list((tmp_path / "out/runs").iterdir())) == 2 * 3 + 2 * 2
    (comparison,) = report.comparisons
    assert (comparison.baseline, comparison.condition, len(comparison.pairs)) == ("plain", "half", 3)
    assert [each.key for each in comparison.tested] == ["explained_variance", "decoder_cosine", "firing_f1"]
    assert "Learning rates" in report.page.read_text()


def test_transcoders_with_a_closing_phase(tmp_path, study):
    grid = "transcode = true\narch = 'gated'\nl0 = 4\nclosing_tokens = 512\n[store]\ntokens = '10k'"
    report = isotrope.run_study(study(grid), out=tmp_path / "out", quiet=True)
    assert not report.failures
    assert report.comparisons[0].table == "Gated transcoder at equal L0"
    assert all(each.value("kl_div_score") > 0 for each in report.results)


def test_a_moved_study_with_a_local_model_is_scored_again_and_keeps_its_report(tmp_path, source):
    def run(folder, tokens):
        (folder / "study.toml").write_text(
            f"""source = {{ model = "model", layer = 1, data = "{source["data"]}" }}
            train = {{ batch_size = 256, tokens = "2k" }}
            eval = {{ metrics = "core", tokens = {tokens} }}"""
        )
        return isotrope.run_study(folder / "study.toml", out=folder / "out", quiet=True)

    shutil.copytree(source["model"], tmp_path / "first/model")
    before = run(tmp_path / "first", 1000)
    moved = (tmp_path / "first").rename(tmp_path / "moved")
    after = run(moved, 2000)
    assert not after.failures
    assert after.results[0].value("explained_variance") != before.results[0].value("explained_variance")
    page = after.page.read_bytes()
    (moved / "model/model.safetensors").unlink()
    assert len(run(moved, 3000).failures) == 3
    assert after.page.read_bytes() == page


def test_a_list_of_lists_is_an_axis(tmp_path, study):
    plan = read_plan(
        study("betas = [[0.8, 0.9], [0.9, 0.99]]\n[compare]\naux_weight = [0, 0.1]"), tmp_path, {}
    )
    found = {(run.options.betas, run.options.aux_weight) for run in plan.runs}
    assert found == {(betas, weight) for betas in ((0.8, 0.9), (0.9, 0.99)) for weight in (0, 0.1)}


def test_a_grown_study_scores_all_runs_on_one_text(tmp_path, source):
    def run(conditions):
        (tmp_path / "a.toml").write_text(
            f"""source = {{ model = "{source["model"]}", layer = 1, data = "{source["data"]}" }}
            train = {{ batch_size = 256, tokens = "2k" }}
            compare = {{ held_out_tokens = {conditions} }}
            eval = {{ metrics = "core", data = "{source["data"]}" }}"""
        )
        results = isotrope.run_study(tmp_path / "a.toml", out=tmp_path / "out", quiet=True).results
        return {each.value("ce_loss_without_sae") for each in results}

    before, after = run([4000, 3000]), run([4000, 3000, 1000])
    assert len(before) == len(after) == 1 and before != after


def test_fine_tuning_in_a_study_keeps_the_whitening(tmp_path, study, source):
    plain = isotrope.train(**source, whitening="none", batch_size=256, tokens="2k", out=tmp_path / "plain")
    file = study(f"init = '{plain.folder}'\n[compare]\nlr = [0.001, 0.002]")
    report = isotrope.run_study(file, out=tmp_path / "out", quiet=True)
    assert [each.recipe["whiten"] for each in report.results] == [False, False]
