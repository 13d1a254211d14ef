import json

import pytest
from helpers import SMALL, activations, contents

import isotrope
from isotrope import InputError
from isotrope.cli import main


def test_a_running_and_a_finished_run_stand_side_by_side(tmp_path, trained):
    running, pages = tmp_path / "<b>$x^$", []

    def report(line):
        if line.figures["step"] == 50:
            pages.append(isotrope.report([trained, running], out=tmp_path / "page").read_text())
        return {"own figure": 1}

    result = isotrope.train(
        activations=activations(), arch="relu", l0=4, callbacks=[report], out=running, **SMALL
    )
    assert "unfinished, 6,272 of 12,800 tokens" in pages[0]
    assert f"{trained.scores['explained_variance']:.4g}" in pages[0]
    assert pages[0].count("data:image/png") == 2
    assert "<b>" not in pages[0] and str(trained.folder.parents[0]) not in pages[0]

    before = contents(running)
    assert main(["report", str(running), str(trained.folder), "--out", str(tmp_path / "page")]) == 0
    assert "| arch | relu | topk |" in (tmp_path / "page/report.md").read_text()
    assert "unfinished" not in (tmp_path / "page/report.html").read_text()
    assert contents(running) == before

    density = json.loads((running / "density.json").read_text())
    assert sum(density["counts"]) + density["never"] == 96
    l0 = sum(
        count * 10 ** (edge + 0.1) for count, edge in zip(density["counts"], density["edges"], strict=False)
    )
    assert l0 == pytest.approx(result.scores["l0"], rel=0.2)


def test_other_folders_are_refused(tmp_path, trained):
    with pytest.raises(InputError, match="not the folder of a run"):
        isotrope.report(tmp_path, out=tmp_path / "page")
    with pytest.raises(InputError, match="not empty"):
        isotrope.report(trained, out=trained.folder)
