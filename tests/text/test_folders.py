import json

import datasets
import numpy as np
import openpyxl
import pandas
import pyarrow
import pytest
import transformers
from pyarrow import feather
from tiny import WORDS, write_rows

import isotrope
from isotrope import InputError
from isotrope.commands.evaluate import load_tasks
from isotrope.text.documents import Documents

TEXTS = ["one, two", "three", "1984"]


def read(*names, **options):
    documents = Documents([str(name) for name in names], **options)
    return sorted(documents.read(np.random.default_rng(0), lambda document: [document]))


def rows(*texts):
    return [{"text": text} for text in texts]


def test_a_saved_data_set_gives_the_saved_rows_of_the_split_asked_for(tmp_path):
    splits = {name: datasets.Dataset.from_list(rows(f"{name} a", f"{name} b")) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    datasets.load_from_disk(tmp_path / "train").map(lambda row: {"text": "mapped"}).shuffle(seed=0)
    assert list(tmp_path.glob("train/cache-*"))
    for name in tmp_path, tmp_path / "train", tmp_path / "train/*":
        assert read(name) == ["train a", "train b"]
    assert read(tmp_path, split="test") == ["test a", "test b"]
    with pytest.raises(InputError, match="no split 'validation'; it has: train, test"):
        read(tmp_path, split="validation")


def test_a_card_and_the_cache_of_datasets_name_their_splits(tmp_path):
    (folder := tmp_path / "set").mkdir()
    for name in "ab":
        write_rows(folder / f"{name}.jsonl", rows(name))
    listed = "".join(
        f"  - split: {split}\n    path: {name}.jsonl\n" for split, name in (("train", "a"), ("test", "b"))
    )
    (folder / "README.md").write_text(f"---\nconfigs:\n- config_name: default\n  data_files:\n{listed}---\n")
    datasets.load_dataset(str(folder), cache_dir=tmp_path / "cached")
    for name in folder, next((tmp_path / "cached").rglob("dataset_info.json")).parent:
        assert (read(name), read(name, split="test")) == (["a"], ["b"])


def test_every_file_is_read_or_named(tmp_path, capsys):
    data, other = tmp_path / "v [2]", tmp_path / "other"
    data.mkdir(), other.mkdir()
    write_rows(data / "a.jsonlines", rows("a")), write_rows(other / "b.jsonl", rows("b"))
    (data / "linked").symlink_to(other), (other / "loop").symlink_to(data)
    (data / "README.md").write_text("About")
    (data / "metadata.json").write_text(json.dumps({"rows": 2}, indent=1))
    assert read(data / "*") == read(*data.iterdir()) == ["a", "b"]
    (data / "c.docx").touch()
    assert read(data) == ["a", "b"]
    said = capsys.readouterr().err
    assert "c.docx" in said and "metadata.json" in said and "README" not in said


def write_sheet(path):
    book = openpyxl.Workbook()
    for row in ["My texts"], [], ["Id", "Text"], [1, TEXTS[0]], [], [2, TEXTS[1]], [3, 1984]:
        book.active.append(row)
    book.create_sheet("Notes").append(["nothing"])
    book.save(path)


WRITERS = {
    "a.arrow": lambda path: feather.write_feather(pyarrow.table({"text": TEXTS}), path),
    "a.json": pandas.DataFrame({"id": [1, 2, 3], "text": TEXTS}).to_json,
    "indented.json": lambda path: pandas.DataFrame({"text": TEXTS}).to_json(path, indent=2),
    "a.xlsx": write_sheet,
    "a.txt": lambda path: pandas.DataFrame({"mail": "a@example.org", "text": TEXTS}).to_csv(path, sep="\t"),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("column", [None, "text"])
def test_tables_as_tools_write_them(tmp_path, name, column):
    WRITERS[name](tmp_path / name)
    assert read(tmp_path / name, column=column) == sorted(TEXTS)


def test_a_text_file_without_the_column_asked_for_is_not_read_raw(tmp_path):
    WRITERS["a.txt"](tmp_path / "a.txt")
    with pytest.raises(InputError, match="no 'body' column"):
        read(tmp_path / "a.txt", column="body")


@pytest.mark.parametrize("line", ["{i},a sentence,{kind}", "{kind}"])
def test_a_cell_is_not_taken_for_a_missing_header(tmp_path, line):
    lines = (line.format(i=i, kind="text" if i == 30 else "image") for i in range(60))
    (tmp_path / "a.csv").write_text("\n".join(lines))
    with pytest.raises(InputError, match="no header: row 31"):
        read(tmp_path / "a.csv")


def test_ids_of_another_tokenizer_are_refused(tmp_path, source):
    def collect(tokenizer, out):
        (tmp_path / "ids/sae_lens.json").write_text(json.dumps({"tokenizer_name": str(tokenizer)}))
        return isotrope.collect(**source | {"data": tmp_path / "ids"}, tokens=100, out=tmp_path / out)

    ids = np.random.default_rng(0).integers(2, 120, (50, 20))
    datasets.Dataset.from_dict({"input_ids": ids}).save_to_disk(tmp_path / "ids")
    transformers.AutoTokenizer.from_pretrained(source["model"]).save_pretrained(tmp_path / "same")
    assert collect(tmp_path / "same", "a").counts.kept == 100
    file = tmp_path / "same/tokenizer.json"
    file.write_text(file.read_text().replace('"w1', '"other1'))
    with pytest.raises(InputError, match="the model has another"):
        collect(tmp_path / "same", "b")


def labelled(labels, count=30, **more):
    return [
        {"text": f"{label} {WORDS[i]} {more}", "label": label, **more}
        for label in labels
        for i in range(count)
    ]


def task(path):
    (found,) = load_tasks(isotrope.EvalConfig(tasks=path))
    return found


def test_a_saved_data_set_is_one_task_with_its_splits(tmp_path):
    splits = {name: datasets.Dataset.from_list(labelled("ab", part=name)) for name in ("train", "validation")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "topics")
    found = task(tmp_path)
    assert found.name == "topics"
    assert ["validation" in found.texts[i] for i in found.classes["a"]["test"]] == [True] * 30


@pytest.mark.parametrize("missing", [None, "", float("nan"), "NaN", "NA", "#N/A", -1])
def test_missing_labels_are_no_class(tmp_path, missing):
    found = task(write_rows(tmp_path / "a.jsonl", labelled([0, 1, 2, missing])))
    assert list(found.classes) == ["0", "1", "2"]
    assert found.skipped["rows"] == "30 have no label"


def test_minus_one_is_a_class_beside_one_and_a_question_beside_zero_and_one(tmp_path):
    assert list(task(write_rows(tmp_path / "a.jsonl", labelled([-1, 1]))).classes) == ["-1", "1"]
    with pytest.raises(InputError, match="may be a class or a missing label"):
        task(write_rows(tmp_path / "a.jsonl", labelled([-1, 0, 1])))


def test_a_file_with_rows_is_data_whatever_its_name(tmp_path):
    for name in "dataset_part2.json", "license.jsonl", "state.json":
        write_rows(tmp_path / name, rows(name, name))
    (tmp_path / "metadata.csv").write_text("file,size\na,1\n")
    assert len(read(tmp_path)) == len(read(tmp_path / "*")) == 6


def test_shards_named_by_split_are_not_mixed(tmp_path):
    (tmp_path / "hub/data").mkdir(parents=True)
    splits = {name: datasets.Dataset.from_list(rows(name)) for name in ("train", "test")}
    datasets.DatasetDict(splits).save_to_disk(tmp_path / "saved")
    for name in splits:
        write_rows(tmp_path / f"hub/data/{name}-00000-of-00001.jsonl", rows(name))
    for name in tmp_path / "hub", tmp_path / "saved/*":
        assert (read(name), read(name, split="test")) == (["train"], ["test"])


def test_a_title_with_a_comma_and_a_table_among_other_files(tmp_path):
    (tmp_path / "a.csv").write_text("Survey, March\nid,body,date\n1,a,today\n")
    (tmp_path / "b.txt").write_text("mail,body\nb@example.org,b\n")
    assert read(tmp_path, column="body") == ["a", "b"]


def test_an_unlabelled_test_split_leaves_the_other_to_be_split(tmp_path):
    features = datasets.Features(
        text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"])
    )
    splits = {"train": labelled([0, 1]), "test": labelled([-1])}
    datasets.DatasetDict(
        {name: datasets.Dataset.from_list(each, features) for name, each in splits.items()}
    ).save_to_disk(tmp_path)
    assert [len(part) for part in task(tmp_path).classes["1"].values()] == [24, 6]
