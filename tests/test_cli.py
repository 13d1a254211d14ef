import subprocess
import sys

import pytest

import isotrope
from isotrope.cli import COMMANDS, main
from isotrope.config import parse_count


def flags(options):
    return [part for name, value in options.items() if name != "quiet" for part in (f"--{name}", str(value))]


def test_help_imports_nothing_heavy():
    code = "import sys, isotrope.cli as c; c._parser(); print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


@pytest.mark.parametrize("command", COMMANDS)
def test_help(command, capsys):
    with pytest.raises(SystemExit, match="0"):
        main([command, "--help"])
    assert f"isotrope {command}" in capsys.readouterr().out


def test_counts():
    texts = "500M", "16k", "2e6", "2^14", "16,384", "1.5B", "2.048M"
    assert list(map(parse_count, texts)) == [
        500_000_000,
        16_000,
        2_000_000,
        16_384,
        16_384,
        1_500_000_000,
        2_048_000,
    ]
    with pytest.raises(ValueError, match="not a count"):
        parse_count("1,5k")


def test_commands_in_a_row(tmp_path, source, task_file, capsys):
    store, sae = str(tmp_path / "store"), str(tmp_path / "sae")
    assert main(["collect", *flags(source), "--tokens", "10k", "--out", store]) == 0
    assert (
        main(["train", "--activations", store, "--tokens", "20k", "--batch-size", "256", "--out", sae]) == 0
    )
    assert main(["export", sae, "--format", "sparsify", "--out", str(tmp_path / "peer")]) == 0
    assert (
        main(
            [
                "eval",
                str(tmp_path / "peer"),
                "--data",
                str(source["data"]),
                "--tasks",
                str(task_file),
                "--tokens",
                "5k",
            ]
        )
        == 0
    )
    out = capsys.readouterr().out
    assert all(label in out for label in ("dead share", "CE loss score", "Sparse probing", "TPP"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model": "./no/such/model"}, "cannot load the model"),
        ({"layer": 9}, "no layer 9"),
        ({"data": "missing.jsonl"}, "no such file"),
        ({"data": "empty.txt"}, "holds no text"),
        ({"data": "little.txt", "context": 2, "model": "gpt2"}, "too little text"),
        ({"text-column": "body"}, "no 'body' column"),
        ({"context": "1M"}, "above the model's limit"),
        ({"tokens": "lots"}, "not a count"),
    ],
)
def test_bad_input_is_one_line(tmp_path, source, capsys, monkeypatch, change, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty.txt").write_text("\n\n")
    (tmp_path / "little.txt").write_text("w1 w2")
    (tmp_path / "gpt2").symlink_to(source["model"])
    assert main(["train", *flags(source | change), "--out", "out"]) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert not (tmp_path / "out").exists()


def test_version_and_groups_of_options(capsys):
    for arguments in ["--version"], ["train", "--help"]:
        with pytest.raises(SystemExit, match="0"):
            main(arguments)
    version, shown = capsys.readouterr().out.split("\n", 1)
    assert version == f"isotrope {isotrope.__version__}"
    order = (
        "Common options:",
        "\n  --model",
        "\n  --k ",
        "The recipe",
        "\n  --betas",
        "With --synthetic",
        "\n  --device",
    )
    assert sorted(order, key=shown.index) == list(order)
