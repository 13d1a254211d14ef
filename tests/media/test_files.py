"""Images, recordings, proteins and arrays as people have them."""

import io
import itertools
import shutil

import datasets
import numpy as np
import pyarrow
import pytest
import soundfile
import tiny
import tiny_encoders
import torch
from helpers import SMALL
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from pyarrow import parquet
from safetensors.torch import save_file

import isotrope
from isotrope.activations.arrays import in_memory, on_disk
from isotrope.activations.from_arrays import ArraySource
from isotrope.activations.from_iterables import IterableSource
from isotrope.commands.evaluate import load_tasks
from isotrope.config import EvalConfig, TrainConfig
from isotrope.errors import InputError
from isotrope.media import images, sounds
from isotrope.media.item import from_file
from isotrope.text.tables import read_rows


def pixels(image, path, **options):
    image.save(path, **options)
    return np.asarray(images.decoded(from_file(path, path.parent)))


def test_images_come_upright_and_in_colour(tmp_path):
    image = tiny_encoders.image(0)
    grey, exif = np.asarray(image.convert("L")), Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(pixels(image.rotate(90, expand=True), tmp_path / "a.PNG", exif=exif), image)
    for each in Image.fromarray(grey), Image.fromarray(grey.astype(np.uint16) * 257):
        assert np.array_equal(pixels(each, tmp_path / "grey.png"), np.stack([grey] * 3, 2))
    assert np.array_equal(pixels(image.convert("CMYK"), tmp_path / "print.tif"), image)
    image.putalpha(Image.fromarray((grey > 100).astype(np.uint8) * 255))
    expected = np.where(grey[..., None] > 100, np.asarray(image)[..., :3], 255)
    assert np.array_equal(pixels(image, tmp_path / "alpha.png"), expected)


@pytest.mark.parametrize(
    ("name", "rate"), [("a.WAV", 44_100), ("a.flac", 8000), ("a.ogg", 48_000), ("a.mp3", 22_050)]
)
def test_stereo_at_any_rate_is_the_same_sound(name, rate, tmp_path):
    wave = tiny_encoders.sound(0, 2.5, rate=rate)
    soundfile.write(tmp_path / name, np.stack([1.5 * wave, 0.5 * wave], 1), rate)
    found = sounds.decoded(from_file(tmp_path / name, tmp_path), 16_000, 8000, 16_000)
    assert np.abs(found - tiny_encoders.sound(0, 2.5)[16_000:24_000])[200:-200].mean() < 0.03


@pytest.mark.parametrize("family", ["whisper", "wav2vec2"])
def test_one_long_recording_loses_no_frame(family, options_for, tmp_path):
    soundfile.write(path := tmp_path / "long.wav", tiny_encoders.sound(0, 30.5), tiny_encoders.RATE)
    options = options_for(family) | {"data": path, "context": 50, "max_norm_ratio": float("inf")}
    store = isotrope.collect(**options, tokens="1M", out=tmp_path / "store")
    ((_, origins),), starts = store.shards(), store.items()
    rows = zip(
        origins.tokens[origins.places].tolist(), origins.positions[origins.places].tolist(), strict=True
    )
    assert sorted(starts[key][1] + position for key, position in rows) == list(range(store.counts.kept))
    assert store.counts.kept + len(store.held_out()) == 1525


@pytest.mark.parametrize("family", ["dinov2", "whisper"])
def test_damaged_files_are_named_counted_and_left_out(family, options_for, tmp_path, capfd):
    options = options_for(family) | {"tokens": "1M", "max_norm_ratio": float("inf")}
    data = shutil.copytree(options["data"], tmp_path / "data")
    sample = next(data.rglob("*.*"))
    for name, content in {
        "empty": b"",
        "empty too": b"",
        "page": b"<html>",
        "cut": sample.read_bytes()[:42],
    }.items():
        (data / f"{name}{sample.suffix.upper()}").write_bytes(content)
    (data / f"link{sample.suffix}").symlink_to(tmp_path / "gone")
    (data / "notes.txt").write_text("not data")
    store = isotrope.collect(**options | {"data": data}, out=tmp_path / "store")
    assert "5 items could not be read" in str(store)
    assert all("/" in name for name, _ in store.items().values())
    notes = capfd.readouterr().err
    assert all(f"read: {name}." in notes for name in ("empty", "empty too", "page", "cut", "link"))


def test_data_that_is_all_damaged_is_an_error(options_for, tmp_path):
    for number in range(30):
        (tmp_path / f"{number}.jpg").write_text(f"version https://git-lfs {number}")
    with pytest.raises(InputError, match=r"cannot read the images, such as .*\.jpg"):
        isotrope.collect(**options_for("vit") | {"data": tmp_path}, tokens=100, out=tmp_path / "store")


def test_tables_and_streams_hold_the_same_items_as_their_folder(options_for, tmp_path, monkeypatch):
    options = options_for("vit") | {"tokens": "1M", "held_out_tokens": 16}
    files = sorted(options["data"].rglob("*.png"))
    cells = [{"bytes": file.read_bytes(), "path": file.name} for file in files]
    parquet.write_table(pyarrow.table({"Image": cells, "label": range(240)}), tmp_path / "all.parquet")
    (tmp_path / "paths.csv").write_text("\n".join(["photo", *map(str, files)]))
    saved = datasets.Dataset.from_dict({"image": cells}).cast_column("image", datasets.Image())
    saved.save_to_disk(tmp_path / "saved")
    monkeypatch.setattr(datasets, "load_dataset", lambda *_, **__: saved.to_iterable_dataset())

    def documents(**data):
        store = isotrope.collect(**options | data, out=tmp_path / f"store-{len(list(tmp_path.iterdir()))}")
        return {*next(store.shards())[1].documents.tolist(), *store.held_out_documents()[0].tolist()}

    assert len(expected := documents()) == 240
    shutil.copy(files[0], tmp_path / "saved")
    for data in tmp_path / "all.parquet", tmp_path / "saved", "owner/photos":
        assert documents(data=data) == expected
    assert documents(data=tmp_path / "paths.csv", text_column="photo") == expected


def test_a_folders_test_split_is_not_trained_on(options_for, tmp_path):
    options = options_for("vit")
    for split, tint in ("Train", "r"), ("test", "g"):
        shutil.copytree(options["data"] / tint, tmp_path / "data" / split)
    store = isotrope.collect(**options | {"data": tmp_path / "data"}, tokens="1M", out=tmp_path / "store")
    assert {name.split("/")[0] for name, _ in store.items().values()} == {"Train"}


@pytest.mark.parametrize(("splits", "tested"), [([""], 16), (["train", "Test"], 80)])
def test_a_task_is_a_folder_for_each_class(splits, tested, tmp_path):
    for number, (split, label, _) in enumerate(itertools.product(splits, ("train", "tram"), range(80))):
        (folder := tmp_path / split / label).mkdir(parents=True, exist_ok=True)
        tiny_encoders.image(number).save(folder / f"{number}.png")
    (tmp_path / "counts.csv").write_text("class,count\ntrain,80")
    (task,) = load_tasks(EvalConfig(tasks=tmp_path), of_media=True)
    assert {name: len(group["test"]) for name, group in task.classes.items()} == {
        "train": tested,
        "tram": tested,
    }


def test_a_text_model_reads_the_text_beside_images(task_rows, tmp_path):
    tiny_encoders.image(0).save(tmp_path / "a.png")
    tiny.write_rows(tmp_path / "task.jsonl", [row | {"image": "a.png"} for row in task_rows])
    assert {type(text) for text in load_tasks(EvalConfig(tasks=tmp_path))[0].texts} == {str}


def test_every_form_of_an_image_encodes_alike_and_a_damaged_one_keeps_its_place(run_on, tmp_path):
    image, content = tiny_encoders.image(5), io.BytesIO()
    image.save(content, "png")
    (tmp_path / "a.png").write_bytes(content.getvalue())
    forms = [image, np.asarray(image), b"damaged", content.getvalue(), str(tmp_path / "a.png")]
    pooled = isotrope.encode(run_on("dinov2").sae, forms).pooled().toarray()
    assert pooled[0].any()
    assert not pooled[2].any()
    assert np.allclose(pooled[[1, 3, 4]], pooled[0], atol=0.02)


def test_fasta_as_it_is_saved(tmp_path):
    (path := tmp_path / "a.fa").write_bytes(b";old\r\n>one\r\nmk-T\r\n\r\nAY*\r\n>empty\r\n>two x\r\nGG")
    assert [row["text"] for row in read_rows(path, ["text"])] == ["MKTAY", "GG"]
    path.write_text("MKT\n>one\nGG")
    with pytest.raises(InputError, match="no FASTA"):
        list(read_rows(path, ["text"]))


def numbered(items, positions):
    x = torch.randn(items, positions, 4)
    x[..., 0] = torch.arange(items)[:, None] / items
    return x


@given(st.integers(10, 60), st.integers(2, 200), st.booleans())
def test_arrays_of_items_are_held_out_whole(items, positions, in_batches):
    x, config = (
        numbered(items, positions),
        TrainConfig(out="", held_out_tokens=300, max_norm_ratio=float("inf")),
    )
    source = IterableSource(list(x.split(3)), config) if in_batches else ArraySource([in_memory(x)], config)
    assert set(source.held_out()[:, 0].unique(return_counts=True)[1].tolist()) == {positions}


def test_files_of_items_train_as_the_tensor_does(tmp_path):
    np.save(tmp_path / "x.npy", x := numbered(50, 17))
    save_file({"x": x}, tmp_path / "x.safetensors")
    for name in "x.npy", "x.safetensors":
        assert torch.equal(on_disk(tmp_path / name).read(20, 55), x.flatten(0, 1)[20:55])
    runs = [
        isotrope.train(activations=each, **SMALL, k=2, out=tmp_path / str(i))
        for i, each in enumerate((x, tmp_path / "x.npy"))
    ]
    assert runs[0].scores == runs[1].scores
