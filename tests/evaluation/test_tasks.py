import datasets
import numpy as np
import pytest
from tiny import write_rows

from isotrope import InputError
from isotrope.evaluation import saebench_tasks as hub
from isotrope.evaluation.task_files import read_task


def read(path, per_class=2500):
    return read_task(path, "task", per_class, 128, seed=0)


def texts(task):
    return {
        label: {split: [task.texts[i] for i in group[split]] for split in group}
        for label, group in task.classes.items()
    }


def test_a_spreadsheet_gives_the_same_task(tmp_path, task_file, task_rows):
    lines = [
        f"{row['text']};{row['label']},0;{row['confound'].upper()} "
        for row in task_rows[::-1] + task_rows[:9]
    ]
    (tmp_path / "a.csv").write_text(
        "\r\n".join(["\ufeffMy task;;", ";;", "Text;Label;Confound", *lines, ";;"])
    )
    assert texts(read(tmp_path / "a.csv")) == texts(read(task_file))


def test_sizes_adapt_and_splits_never_overlap(task_file):
    task = read(task_file, per_class=100)
    assert [len(part) for part in task.classes["0"].values()] == [80, 20]
    groups = [*task.classes.values(), task.pairs[0].pa, task.pairs[0].pb, task.pairs[0].qa, task.pairs[0].qb]
    train, test = ({task.texts[i] for group in groups for i in group[split]} for split in ("train", "test"))
    assert not train & test
    problem = task.one_versus_rest("0", "train", np.random.default_rng(0))
    assert np.isin(problem.negatives, task.classes["1"]["train"]).sum() == 40
    assert [len(each.texts) for each in task.pairs[0].problems("train").values()] == [160] * 3


def test_given_splits_are_kept(tmp_path):
    rows = [
        {"text": f"{split} {label} {i}", "label": label, "split": split}
        for split in ("train", "Test")
        for label in (1, 2)
        for i in range(30)
    ]
    assert all(
        text.startswith("Test") for text in texts(read(write_rows(tmp_path / "a.jsonl", rows)))["1"]["test"]
    )


def test_what_a_file_cannot_support_is_skipped_with_the_reason(tmp_path):
    rows = [
        {"text": f"{label} {i}", "label": label}
        for label, count in (("a", 50), ("b", 50), ("rare", 3))
        for i in range(count)
    ]
    task = read(write_rows(tmp_path / "a.jsonl", rows))
    assert task.metrics == {"sparse_probing"}
    assert "rare" in task.skipped["classes"]
    assert "confound" in task.skipped["scr"]
    assert "3 classes" in task.skipped["tpp"]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([], "no labelled texts"),
        ([{"text": "a", "class": 1}], "no label; its columns are: text, class"),
        ([{"text": "a", "label": 1, "split": "extra"}], "split 'extra'"),
        ([{"text": str(i), "label": i} for i in range(201)], "limits"),
    ],
)
def test_bad_task_files(tmp_path, rows, message):
    with pytest.raises(InputError, match=message):
        read(write_rows(tmp_path / "a.jsonl", rows))


def stand_in(name, subset=None, *, split, streaming=False, data_files=None):
    """The layout of each of SAEBench's data sets."""
    count = range(45)
    if name == hub.BIOS:
        rows = [
            {"hard_text": f"{split} {p} {g} {i}", "profession": p, "gender": g}
            for i in count
            for p in range(28)
            for g in (0, 1)
        ]
    elif name == hub.AMAZON:
        rows = [
            {"text": f"{split} {c} {r} {i}", "category": c, "rating": r}
            for i in count
            for c in range(33)
            for r in (1.0, 5.0)
        ]
    elif name == hub.NEWS:
        rows = [{"text": f"{split} {label} {i}", "label": label} for i in count for label in range(4)]
    elif name == hub.EUROPARL:
        rows = [{"translation": {each: f"{each} {i}" for each in subset.split("-")}} for i in range(99)]
    else:
        assert (name, data_files) == ("parquet", "hf://datasets/codeparrot/github-code/data/train-*.parquet")
        suffixes = ".c", ".py", ".html", ".java", ".php", ".js"
        rows = [
            {"path": f"a{end}", "content": "#" * 150 + f"{end} {i}" + " " * 400}
            for i in range(99)
            for end in suffixes
        ]
    table = datasets.Dataset.from_list(rows)
    return table.to_iterable_dataset() if streaming else table


def test_saebench_sets_on_stand_ins(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets, "load_dataset", stand_in)
    tasks = {task.name: task for task in hub.saebench_tasks({"sparse_probing", "scr", "tpp"}, 50, tmp_path)}
    counts = [
        sum(metric in task.metrics for task in tasks.values()) for metric in ("sparse_probing", "scr", "tpp")
    ]
    assert counts == [8, 8, 2]
    assert sum(len(task.classes) for task in tasks.values()) == 36
    assert {
        (len(each["train"]), len(each["test"])) for task in tasks.values() for each in task.classes.values()
    } == {(40, 10)}
    assert all(text.startswith(".py") for text in texts(tasks[hub.CODE])["Python"]["train"])
    assert all(text.startswith("nl") for text in texts(tasks[hub.EUROPARL])["nl"]["test"])
    pair = tasks[f"{hub.BIOS} professor / nurse"]
    biased = pair.pairs[0].problems("test")["biased"]
    assert [pair.texts[side[0]] for side in biased] == ["test 21 0 0", "test 13 1 0"]


def test_saebench_sets_are_fetched_once_and_fail_one_by_one(monkeypatch, tmp_path):
    def fetched(*missing):
        def load(name, *given, **options):
            asked.append(name)
            if name in missing:
                raise ConnectionError("no route")
            return stand_in(name, *given, **options)

        asked = []
        monkeypatch.setattr(datasets, "load_dataset", load)
        return hub.saebench_tasks({"sparse_probing", "scr"}, 50, tmp_path), asked

    tasks, asked = fetched(hub.BIOS)
    assert asked.count(hub.BIOS) == 1
    assert [bool(task.skipped) for task in tasks] == [task.name.startswith(hub.BIOS) for task in tasks]
    whole, asked = fetched()
    assert set(asked) == {hub.BIOS}
    again, asked = fetched()
    assert not asked
    assert [task.as_json() for task in again] == [task.as_json() for task in whole]
