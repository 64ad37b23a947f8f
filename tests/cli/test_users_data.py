"""The commands on folders, tables and files as people have them."""

import csv
import io
import os
import re
import runpy
import shutil
import tracemalloc
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from pictures import stripes, write_folder, write_geotiff
from PIL import Image, ImageFile
from systems import SYMLINKS, slashed

from fastconv import datasets, learn
from fastconv.cli import extract, main, train
from fastconv.datasets import images, lazy

IMAGES, LABELS = stripes(20)


@pytest.fixture(autouse=True)
def small_models(paths, monkeypatch):
    untrained = train._untrained
    small = {"features__n_filters": 16, "features__n_patches": 3000}
    monkeypatch.setattr(train, "_untrained", lambda *args: untrained(*args).set_params(**small))


def figure(name, text):
    return float(re.search(rf"{name}: (-?[\d.]+)", text)[1])


def rows_of(text):
    return list(csv.DictReader(io.StringIO(text)))


def write_flat(folder, pictures, first=1):
    os.makedirs(folder, exist_ok=True)
    for number, picture in enumerate(pictures, first):
        Image.fromarray(picture).save(f"{folder}/{number}.png")


def write_table(path, labels, first=1):
    Path(path).write_text("id,label\n" + "".join(f"{i},{label}\n" for i, label in enumerate(labels, first)))


def test_train_says_what_it_understood_before_it_learns(run):
    write_folder(Path("d/train"), IMAGES, LABELS)
    write_folder(Path("d/valid"), IMAGES[:5], LABELS[:5])
    write_flat("d/test", IMAGES[:3])
    os.mkdir("d/train/rising")
    for name in ("rising/1", "rising/2", "rising/3.dat", "down/4", "loose.png"):
        shutil.copy("d/test/1.png", f"d/train/{name}")
    before, _, after = run("train", "d", "-o", "m.npz").out.partition("Training")
    assert before.splitlines() == [
        "Not used: d/test, which has no labels",
        "Passed over 4 files, not named as an image: 3 in d/train/rising, 1 in d/train/down; such as 4",
        "Passed over 1 file, in no class folder: d/train/loose.png",
        "Train: 20 images from d/train",
        "Test: 5 images from d/valid",
        "Images: 20x20, 3 channels, uint8",
        "  Class   Train  Test",
        "  across     10     3",
        "  down       10     2",
    ]
    assert "100.00 % on 5 images" in after


def test_flat_splits_with_a_table(run, fails):
    write_flat("d/train", IMAGES)
    write_flat("d/test", IMAGES[1:7])  # the same names, for other pictures
    write_table("d/train.csv", LABELS)
    write_table("d/test.csv", LABELS[1:7])
    fails("no labels in its training split.*--labels d/train.csv", "train", "d", "-o", "m.npz")
    command = ("train", "d", "--labels", "d/train.csv", "-o")
    assert "4 images held out at random" in run(*command, "m.npz").out
    assert "100.00 % on 6 images" in run(*command, "m.npz", "--test-labels", "d/test.csv").out
    fails("will not write over it", *command, "d/test.csv", "--test-labels", "d/test.csv")


def test_a_column_of_splits_is_followed(run):
    write_flat("flat", IMAGES)
    lines = [f"{i + 1}.png,{label},{'train' if i < 13 else 'Test'}\n" for i, label in enumerate(LABELS)]
    Path("l.csv").write_text("file,kind,part\n" + "".join(lines))
    assert "100.00 % on 7 images" in run("train", "flat", "--labels", "l.csv", "-o", "m.npz").out


def test_labels_without_names_are_refused_where_the_order_is_in_doubt(run, fails):
    write_flat("flat", IMAGES)
    np.save("l.npy", LABELS)
    fails("l.npy: .*10.png may come before or after 2.png", "train", "flat", "--labels", "l.npy", "-o", "m")
    write_table("l.csv", LABELS[:-1])
    output = run("train", "flat", "--labels", "l.csv", "-o", "m").out
    assert "1 file, with no label in l.csv: flat/20.png" in output
    assert figure("accuracy", output) == 100
    write_flat("padded", IMAGES, first=100)
    assert figure("accuracy", run("train", "padded", "--labels", "l.npy", "-o", "m").out) == 100


@pytest.mark.parametrize("first", [0, 1])
def test_a_table_for_an_array_is_joined_on_its_index(run, first):
    np.save("a.npy", IMAGES)
    lines = [f"{i + first},{LABELS[i]}\n" for i in np.random.default_rng(0).permutation(20)]
    Path("l.csv").write_text("id,label\n" + "".join(lines))
    run("train", "a.npy", "--labels", "l.csv", "-o", "m")
    assert [row["label"] for row in rows_of(run("predict", "m", "a.npy").out)] == list(LABELS)


def test_classes_that_differ_by_a_slip(fails):
    write_folder(Path("d/train"), IMAGES, np.where(LABELS == "down", "Cat", "dog"))
    write_folder(Path("d/test"), IMAGES, np.where(LABELS == "down", "cat", "dog"))
    fails("'Cat' and 'cat'", "train", "d", "-o", "m")
    write_flat("flat", IMAGES)
    write_table("l.csv", ["Down", *LABELS[1:]])
    fails("l.csv: .*'down' and 'Down'", "train", "flat", "--labels", "l.csv", "-o", "m")
    write_flat("aged", [*IMAGES] * 2)
    Path("ages.csv").write_text("id,age\n" + "".join(f"{i + 1},{20 + i % 15}\n" for i in range(40)))
    fails("ages.csv: .*--task regress", "train", "aged", "--labels", "ages.csv", "-o", "m")
    write_table("l.csv", np.arange(20) / 8)
    fails("l.csv: .*--task regress", "train", "flat", "--labels", "l.csv", "-o", "m")


def test_a_test_set_inside_the_data_is_not_trained_on(run):
    write_folder(Path("data/kept back"), IMAGES[:6], LABELS[:6])
    output = run("train", "data", "--test", "data/kept back", "-o", "m").out
    assert "on 20 images (20x20x3) in 2 classes" in output


def test_an_images_answer_does_not_depend_on_its_neighbours_types(run):
    for index, (image, label) in enumerate(zip(IMAGES, LABELS, strict=True)):
        os.makedirs(f"deep/{label}", exist_ok=True)
        write_geotiff(f"deep/{label}/{index}.tif", image.astype(np.uint16) * 16)
    run("train", "deep", "-o", "m")
    files = ("deep/down/1.tif", "data/down/001.png")
    alone = [rows_of(run("predict", "m", file).out)[0] for file in files]
    assert rows_of(run("predict", "m", *files).out) == alone


def test_a_version_1_model_sees_large_jpegs_as_it_did(run):
    learn.save(learn.load(Path(__file__).parents[1] / "learn/models/version-1.npz")["models"][0], "old")
    Image.fromarray(stripes(1, (96, 96))[0][0]).save("a.jpg")  # too small to be halved with a margin of four
    with Image.open("a.jpg") as whole:
        np.save("a.npy", np.asarray(whole.resize((16, 16), Image.Resampling.BICUBIC))[None])
    for name in ("jpg", "npy"):
        run("extract", "old", f"a.{name}", "-o", f"{name}.npy")
    assert_array_equal(np.load("jpg.npy"), np.load("npy.npy"))


def test_folders_that_all_hold_the_same_folders(run, fails):
    for site in ("north", "south"):
        write_folder(Path("d", site), IMAGES, LABELS)
    fails("either may be the classes.*--classes north,south", "train", "d", "-o", "m")
    assert "in 2 classes" in run("train", "d", "-o", "m", "--classes", "north,south").out


def test_a_regression_on_tiles_with_no_data_and_a_band_in_metres(run):
    rng = np.random.default_rng(0)
    cover, height = rng.uniform(0, 1, 120), rng.uniform(-40, -5, 120)
    waves = np.sin(np.indices((16, 16)))
    os.mkdir("tiles")
    for index in range(120):
        tile = rng.normal(0.3, 0.02, (16, 16, 5)).astype(np.float32)
        tile[..., 3] += 0.1 * (cover[index] * waves[0] + (1 - cover[index]) * waves[1])
        tile[..., 4] = rng.normal(1500 + 20 * height[index], 20, (16, 16))
        tile[: 2 * (index % 7 == 0), :3] = -32768
        write_geotiff(f"tiles/t{index}.tif", tile, -32768)
    lines = [f"t{i};{cover[i]:.4f};{height[i]:.2f}\n".replace(".", ",") for i in range(120)]
    Path("t.csv").write_text("Tile;cover;=depth\n" + "".join(lines), "utf-8-sig")
    output = run("train", "tiles", "--labels", "t.csv", "--task", "regress", "-o", "m", "--report", "r").out
    assert "16x16, 5 bands, float32; no-data pixels in 18 images" in output
    assert figure("R²", output) > 0.8
    assert sorted(os.listdir("r")) == ["feature_maps.png", "filters.png", "loss.png", "predictions.png"]
    rows = rows_of(run("predict", "m", "tiles").out)
    order = [int(row["name"][1:-4]) for row in rows]
    assert np.corrcoef([float(row["cover"]) for row in rows], cover[order])[0, 1] > 0.9
    assert_allclose([float(row["'=depth"]) for row in rows], height[order], atol=15)


def test_the_manuals_satellite_example(run):
    root = Path(__file__).parents[2]
    runpy.run_path(root / "examples/satellite_tiles.py")["write_tiles"](Path(), 100)
    command = re.search(r"fastconv (train tiles .*) --report", (root / "docs/cli.md").read_text("utf-8"))[1]
    assert figure("R²", run(*command.split()).out) > 0.9


def test_regression_on_arrays_and_extraction_without_their_labels(run):
    np.save("x_images.npy", IMAGES)
    np.save("x_labels.npy", (LABELS == "down") + 0.25)
    assert figure("R²", run("train", "x_images.npy", "--task", "regress", "-o", "m").out) > 0.9
    assert list(rows_of(run("predict", "m", "x_images.npy").out)[0]) == ["name", "value"]
    np.save("x_labels.npy", [np.nan, 0.5])
    run("extract", "m", "x_images.npy", "-o", "f.npy")
    assert len(np.load("f.npy")) == 20


def test_uneven_classes_are_balanced_by_default(run):
    sample, held = datasets.load_sample("train"), datasets.load_sample("test")
    counts = {"Shirt": 300, "Coat": 20, "Pullover": 20, "T-shirt/top": 10}
    rows = np.concatenate([np.flatnonzero(sample.labels == name)[:n] for name, n in counts.items()])
    held = held.select(list(counts))
    np.savez(
        "a.npz",
        x_train=sample.images[rows],
        y_train=sample.labels[rows],
        x_test=held.images,
        y_test=held.labels,
    )
    plain = run("train", "a.npz", "-o", "m", "--class-weight", "none").out
    balanced = run("train", "a.npz", "-o", "m").out
    assert figure("Balanced accuracy", balanced) > max(50, 10 + figure("Balanced accuracy", plain))
    predicted = learn.load("m").predict(held.images)
    for name in counts:
        assert re.search(rf"{name} +{100 * np.mean(predicted[held.labels == name] == name):.1f} %", balanced)


@pytest.mark.parametrize(
    "command", ["train data -o m", "predict model.npz data", "extract model.npz data -o f.npy --names n.csv"]
)
def test_every_unreadable_file_is_named_and_can_be_skipped(paths, run, capsys, command):
    paths[1].write_bytes(b"")
    paths[9].write_bytes(paths[9].read_bytes()[:300])
    paths[19].unlink()
    paths[19].symlink_to("gone.png") if SYMLINKS else paths[19].touch()
    bad = [str(paths[index].relative_to(Path.cwd())) for index in (1, 9, 19)]
    assert main(command.split()) == 1
    lines = capsys.readouterr().err.splitlines()
    assert [line.split(": ")[1] for line in lines] == bad
    assert "--skip-unreadable" in lines[-1]
    output = run(*command.split(), "--skip-unreadable")
    assert re.findall(r"skipped (\S+):", output.err) == list(map(slashed, bad))
    good = datasets.load("data").subset(np.delete(np.arange(20), [1, 9, 19]))
    if command.startswith("train"):
        assert "Train: 13 images" in output.out
    elif command.startswith("predict"):
        assert [(row["name"], row["label"]) for row in rows_of(output.out)] == list(
            zip(good.names(), good.labels, strict=True)
        )
    else:
        assert [row["name"] for row in rows_of(Path("n.csv").read_text())] == good.names()
        assert_allclose(
            np.load("f.npy") ** 2, learn.load("model.npz")[0].transform(good.images) ** 2, atol=1e-5
        )


def test_extraction_resumes_past_skipped_files(paths, run, fails, monkeypatch):
    paths[1].write_bytes(b"")
    command = ("extract", "model.npz", "data", "--skip-unreadable", "-o")
    run(*command, "whole.npy")
    append = extract._Output.append

    def append_then_stop(self, *batch):
        append(self, *batch)
        if self.done == 8:
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(extract._Output, "append", append_then_stop)
        fails("interrupted", *command, "f.npy")
    assert re.search(r"(?s)Resuming after 8 .*skipped data/across/002", run(*command, "f.npy").err)
    assert Path("f.npy").read_bytes() == Path("whole.npy").read_bytes()


def test_a_tile_with_other_bands_is_named(fails):
    for index in range(6):
        os.makedirs(f"d/{index % 2}", exist_ok=True)
        write_geotiff(f"d/{index % 2}/{index}.tif", np.ones((16, 16, 4 if index == 3 else 13), np.uint16))
    fails("d/1/3.tif: has 4 channels where .* 13", "train", "d", "-o", "m")


def test_each_file_is_decoded_once_and_a_large_set_goes_to_disk(paths, run, monkeypatch):
    run("train", "data", "-o", "in-memory.npz")
    decoded, decode = Counter(), images._decode
    monkeypatch.setattr(images, "_decode", lambda f, *args: decoded.update([f.name]) or decode(f, *args))
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: pytest.fail("decoded for its header"))
    monkeypatch.setattr(lazy, "_STORE_MEMORY_BYTES", 1000)
    run("train", "data", "-o", "on-disk.npz")
    assert list(decoded.values()) == [1] * 20
    assert_array_equal(learn.load("on-disk.npz")[1].coef_, learn.load("in-memory.npz")[1].coef_)
    tracemalloc.start()
    kept = datasets.load("data").resized((400, 400, 3)).subset(np.arange(100) % 20).decoded({})
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < np.asarray(kept.images).nbytes / 4


def test_images_on_another_scale_get_a_message(run, fails):
    np.savez("counts.npz", images=IMAGES.astype(np.float32), labels=LABELS)
    np.save("unit.npy", IMAGES / np.float32(255))
    run("train", "counts.npz", "-o", "m")
    fails("unit.npy: .*--unchecked", "predict", "m", "unit.npy")
    assert len(rows_of(run("predict", "m", "unit.npy", "--unchecked").out)) == 20


def test_images_beside_their_masks_are_no_classes(run, fails):
    write_flat("d/images", IMAGES)
    write_flat("d/masks", IMAGES[..., 0] > 128)
    fails("images and their masks.*--classes images,masks", "train", "d", "-o", "m")
    assert "in 2 classes" in run("train", "d", "-o", "m", "--classes", "images,masks").out


def test_a_table_in_another_encoding(run, fails):
    write_flat("flat", IMAGES)
    write_table("l.csv", LABELS)
    Path("l.csv").write_text(Path("l.csv").read_text(), "utf-16")
    command = ("train", "flat", "--labels", "l.csv", "-o", "m")
    fails("not UTF-8.*--encoding", *command)
    assert "100.00 %" in run(*command, "--encoding", "utf-16").out


@pytest.mark.parametrize(
    ("least", "mark", "kept"),
    [(0, -9999, 18), (0, -3.4e38, 18), (0, 9999, 18), (-995, -999, 20), (0, 999, 20)],
)
def test_targets_that_mark_a_missing_value(run, least, mark, kept):
    targets = np.linspace(least, 900, 20)
    targets[[3, 7]] = mark
    np.savez("d.npz", images=IMAGES, labels=targets)
    out = run("train", "d.npz", "--task", "regress", "--holdout", 0, "-o", "m").out
    assert f"Train: {kept} images" in out
    assert ("marks a missing value: d.npz[3], d.npz[7]" in out) == (kept < 20)


def test_a_tile_with_no_data_at_all_is_not_learned_from_or_answered(run):
    write_folder(Path("d"), IMAGES, LABELS)
    run("train", "d", "-o", "clean")
    write_geotiff("d/down/edge.tif", np.zeros_like(IMAGES[0]), no_data=0)
    assert "only no-data pixels: down/edge.tif" in run("train", "d", "-o", "m").out
    result = run("predict", "m", "d")
    assert "no answer for 1 image" in result.err
    assert [row for row in rows_of(result.out) if not row["label"]] == [
        {"name": "down/edge.tif", "label": "", "probability": ""}
    ]
    assert result.out == run("predict", "clean", "d").out


@pytest.mark.parametrize("size", [20, 16])
def test_nan_in_an_array_is_filled_on_request_as_in_a_tiff(run, fails, size):
    tiles = (IMAGES / 255).astype(np.float32)
    tiles[::3, :4] = np.nan
    np.savez("d.npz", images=tiles, labels=LABELS)
    write_geotiff("a.tif", tiles[0])
    command = ("train", "d.npz", "--size", size, "-o", "m")
    fails("image 0 holds NaN.*--fill-nan", *command)
    assert "100.00 %" in run(*command, "--fill-nan").out
    run("extract", "m", "d.npz", "--fill-nan", "-o", "all.npy")
    run("extract", "m", "a.tif", "-o", "one.npy")
    assert_allclose(np.load("all.npy")[:1], np.load("one.npy"), atol=1e-5)


def test_a_version_1_model_sees_the_values_of_no_data_pixels(run):
    learn.save(learn.load(Path(__file__).parents[1] / "learn/models/version-1.npz")["models"][0], "old")
    tile = IMAGES[0].copy()
    tile[:6] = 0
    for name, no_data in (("tagged", 0), ("plain", None)):
        write_geotiff(f"{name}.tif", tile, no_data)
        run("extract", "old", f"{name}.tif", "-o", f"{name}.npy")
    assert_array_equal(np.load("tagged.npy"), np.load("plain.npy"))
