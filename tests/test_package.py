import inspect
import re
import runpy
import zipfile
from pathlib import Path

from hatchling.build import build_wheel

import isotrope
from isotrope.evaluation import held_out

ROOT = Path(__file__).parents[1]


def test_tutorial(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(held_out, "CE_TOKENS", 256)
    names = {}
    for code in re.findall(r"```python\n(.*?)```", (ROOT / "docs/tutorial.md").read_text(), re.DOTALL):
        exec(code, names)
    assert names["results"][1]["explained_variance"] > 0.3
    assert names["found"][0].p < 0.05
    assert names["effects"].top[0].attribution * names["effects"].top[0].ablation > 0
    assert names["steered"] != names["unsteered"]
    assert (tmp_path / "runs/pages/index.html").exists()


def test_wheel_holds_every_file_of_the_package(tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    packed = set(zipfile.ZipFile(tmp_path / build_wheel(str(tmp_path))).namelist())
    files = {path.relative_to(ROOT / "src").as_posix() for path in (ROOT / "src/isotrope").rglob("*.*")}
    assert "isotrope/py.typed" in packed
    assert {name for name in files if "__pycache__" not in name} <= packed


def test_editors_and_notebooks_see_every_option():
    script = runpy.run_path(str(ROOT / "scripts/write_stubs.py"))
    assert script["STUB"].read_text(encoding="utf-8") == script["stub"](), "run scripts/write_stubs.py"
    assert {"betas", "callbacks", "model"} <= inspect.signature(isotrope.train).parameters.keys()
    assert "aux_weight: The weight of the AuxK loss" in isotrope.train_many.__doc__


def test_the_reference_follows_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/write_reference.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "run scripts/write_reference.py"
