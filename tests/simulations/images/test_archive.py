import zipfile
from collections import Counter

import numpy as np
import pytest

from flower_secure.errors import FileError
from flower_secure.simulations.scenarios.generated import pixels
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.training.choices import join_files
from flower_secure.training.images.reading import read_images
from flower_secure.training.settings import Settings

ROWS = 24


def write(path, seed=0, **changes):
    images = np.random.default_rng(seed).integers(256, size=(ROWS, 10, 6), dtype=np.uint8)
    arrays = {"images": images, "labels": np.arange(ROWS) % 2} | changes
    np.savez(path, **{name: values for name, values in arrays.items() if values is not None})
    return path


def task_of(*paths, **settings):
    data = join_files(list(map(str, paths)))
    return load_problem(Settings(scenario="imaging", data=data, **settings))


@pytest.mark.parametrize("white", [np.uint8(255), np.float16(1), np.float64(1)])
def test_images_are_scaled_by_constants_and_keep_their_channels(tmp_path, white):
    images = np.zeros((ROWS, 100, 30, 3), type(white))
    images[:, :50, :, 0] = white
    path = write(tmp_path / "a.npz", images=images, labels=np.ones((ROWS, 1)))
    features = pixels(read_images(path), side=4)
    assert features.shape == (ROWS, 3, 4, 4)
    assert features[0, :, :, 0] == pytest.approx(np.array([[1, 1, -1, -1], *[[-1] * 4] * 2]))


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"images": None}, "no array named 'images'"),
        ({"labels": None}, "no array named 'labels'"),
        ({"labels": np.array([{"name": "Ann"}] * ROWS)}, "never unpickled"),
        ({"images": np.zeros((ROWS, 3, 10, 6), np.uint8)}, "must have the shape"),
        ({"images": np.zeros((0, 10, 6), np.uint8)}, "not be empty"),
        ({"images": np.full((ROWS, 10, 6), 4095, np.uint16)}, "must be uint8"),
        ({"images": np.full((ROWS, 10, 6), 255.0)}, "from 0 to 1"),
        ({"images": np.full((ROWS, 10, 6), np.nan)}, "no NaN"),
        ({"labels": np.zeros(ROWS + 1)}, "one value for each image"),
        ({"labels": np.full(ROWS, 0.5)}, "whole numbers"),
        ({"labels": np.full(ROWS, -1)}, "whole numbers"),
        ({"labels": np.array(["Ann"] * ROWS)}, "whole numbers"),
        ({"patients": np.full(ROWS, np.nan)}, "integers or text"),
        ({"classes": np.array(["Ann"])}, "one whole number"),
        ({"classes": 2, "labels": np.full(ROWS, 2)}, "from 0 to 1"),
        ({"classes": 2}, "the same 'classes'"),
        ({"images": np.zeros((ROWS, 10, 6, 3), np.uint8)}, "both be grey"),
    ],
)
def test_a_bad_array_is_one_line_that_names_the_file_and_no_value(tmp_path, changes, problem):
    with pytest.raises(FileError, match=rf"^\S*bad\.npz.*{problem}.*$") as error:
        task_of(write(tmp_path / "good.npz"), write(tmp_path / "bad.npz", seed=1, **changes))
    assert "Ann" not in str(error.value)


@pytest.mark.parametrize(
    ("damage", "problem"),
    [
        (lambda content: b"", "not an .npz file"),
        (lambda content: content[:-30], "not an .npz file"),
        (lambda content: content[:300] + bytes(8) + content[308:], "is damaged"),
    ],
)
def test_a_damaged_file_is_refused_though_it_was_sound_before(tmp_path, damage, problem):
    good, bad = write(tmp_path / "good.npz"), write(tmp_path / "bad.npz", seed=1)
    task_of(good, bad)
    content = damage(bad.read_bytes())
    (tmp_path / "new").write_bytes(content)
    (tmp_path / "new").replace(bad)
    with pytest.raises(FileError, match=problem):
        task_of(good, bad)


def test_the_same_patients_at_two_sites_are_refused(tmp_path):
    first = write(tmp_path / "a.npz")
    (tmp_path / "copy.npz").write_bytes(first.read_bytes())
    with pytest.raises(FileError, match="has a copy"):
        task_of(first, tmp_path / "copy.npz")


@pytest.mark.parametrize("with_ids", [True, False])
def test_removing_a_patient_moves_no_other_image(tmp_path, with_ids):
    rows = np.arange(3 * ROWS)
    images = np.random.default_rng(0).integers(256, size=(ROWS, 4, 4), dtype=np.uint8)[rows % ROWS]
    owners = rows // 2 if with_ids else rows

    def placed(kept):
        ids = owners[kept] if with_ids else None
        path = write(tmp_path / "a.npz", images=images[kept], labels=rows[kept] % 2, patients=ids)
        problem = task_of(path, sites=3)
        parts = enumerate([*problem.sites, *problem.site_tests])
        assert all(problem.sites)
        return Counter((at, row.tobytes()) for at, part in parts for row in part.features)

    everyone = placed(rows)
    for gone in range(5):
        assert not placed(owners != gone) - everyone


def test_stated_classes_and_the_size_do_not_follow_the_rows(tmp_path):
    one = {"images": np.zeros((1, 4, 4), np.uint8), "labels": [1]}
    paths = write(tmp_path / "a.npz", classes=5), write(tmp_path / "b.npz", classes=5, **one)
    problem = task_of(*paths)
    assert problem.model.initial_weights(0)["9.bias"].shape == (5,)
    assert problem.recipe.public_size is None
    assert not any("does not cover it" in note for note in problem.notes)


def test_one_class_is_refused(tmp_path):
    paths = [write(tmp_path / f"{seed}.npz", seed, labels=np.ones(ROWS)) for seed in range(2)]
    with pytest.raises(FileError, match="two classes"):
        task_of(*paths)


@pytest.mark.parametrize(
    ("shape", "size", "problem"),
    [
        ((10**30, 2, 2), 200, "shorter than its shape"),
        ((1, 20_000, 20_000), 2**30, "over 100,000,000 pixels"),
        ((2**20, 256, 256), 2**37, "over 17,179,869,184 bytes when unpacked"),
    ],
)
def test_a_size_is_refused_from_the_headers(tmp_path, shape, size, problem):
    with zipfile.ZipFile(tmp_path / "a.npz", "w", zipfile.ZIP_DEFLATED) as archive:
        with archive.open("images.npy", "w") as file:
            header = {"descr": "|u1", "fortran_order": False, "shape": shape}
            np.lib.format.write_array_header_1_0(file, header)
        archive.getinfo("images.npy").file_size = size
    with pytest.raises(FileError, match=problem):
        read_images(tmp_path / "a.npz", labelled=False)
