import numpy as np
import pandas as pd
import pytest

from flower_secure.errors import FileError
from flower_secure.simulations.scenarios.loading import load_problem
from flower_secure.training.images import reading
from flower_secure.training.images.collection import find_classes
from flower_secure.training.settings import Settings
from tests.images import write_listing


def problem_of(path, **settings):
    return load_problem(Settings(scenario="imaging", data=str(path), **settings))


def test_a_listing_names_its_sites_and_keeps_a_patient_on_one_side(tmp_path):
    path = write_listing(tmp_path / "a.csv", 30, site=["North", "north ", "South"])
    problem = problem_of(path, classes="well,ill")
    assert problem.names == ["north", "south"]
    parts = [*problem.sites, *problem.site_tests]
    assert sum(part.count_patients() for part in parts) == 30
    red = problem.test.features[:, 0].mean((1, 2))
    assert ((red > -0.2) == problem.test.labels).all()


@pytest.mark.parametrize(
    ("old", "new", "problem"),
    [
        ("a-3.png", "gone.png", r"row 5: there is no file \S+gone.png"),
        ("a-3.png", "a-2.png", "row 5, column 'file': the image is listed twice"),
        ("a-3.png", "a.csv", r"a.csv is not PNG, JPEG, TIFF or DICOM"),
        ("a-3.png,ill", "a-3.png,", "row 5, column 'label': it is missing"),
        ("a-3.png,ill", "a-3.png,Secret", "image a-3.png: its label is none of the classes"),
        ("a-3.png,ill,0-1,y", "a-3.png,ill,0-1,x", "the patient is at another site too"),
        ("0-1,y\na-3.png,ill,0-1", "p,y\na-3.png,ill,P", "only in case or zeros"),
        ("patient", "Patient ID", "name it 'patient'"),
    ],
)
def test_a_fault_is_named(tmp_path, old, new, problem):
    path = write_listing(tmp_path / "a.csv", 30, site="xyz")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FileError, match=problem) as error:
        problem_of(path, classes="well,ill")
    assert "Secret" not in str(error.value)


def test_a_stray_full_stop_makes_no_class(tmp_path):
    path = write_listing(tmp_path / "a.csv", 30)
    path.write_text(path.read_text().replace("a-3.png,ill", "a-3.png,ill."))
    with pytest.raises(FileError, match="differ only in a mark at the end"):
        problem_of(path)


def test_the_last_files_header_is_checked_before_the_first_is_decoded(tmp_path, monkeypatch):
    path = write_listing(tmp_path / "a.csv", 30)
    (tmp_path / "a-59.png").write_bytes(b"GIF89a")
    monkeypatch.delattr(reading, "read_picture")
    with pytest.raises(FileError, match=r"a-59\.png is not PNG"):
        problem_of(path)


def test_images_do_not_count_as_patients_beside_an_id_that_repeats(tmp_path):
    listing, archive = write_listing(tmp_path / "a.csv", 30), tmp_path / "a.npz"
    listing.write_text(listing.read_text().replace(",patient", ",mrn"))
    pixels, places = np.zeros((60, 4, 4), np.uint8), np.arange(60)
    np.savez(archive, images=pixels, labels=places % 2, patient_ids=places // 2)
    for path, name in ((listing, "mrn"), (archive, "patient_ids")):
        with pytest.raises(FileError, match=f"'{name}' looks like a patient's id"):
            problem_of(path)
        assert problem_of(path, one_row_per_patient=True).unit_name == "image at one site"


@pytest.mark.parametrize(
    "labels",
    [("well", "ill", "Unknown"), ("well", "ill", "not done"), ["0", "1", "-1"], ["0", "1", "99"]],
)
def test_a_label_that_may_mean_missing_is_a_class_only_if_named(tmp_path, labels):
    path = write_listing(tmp_path / "a.csv", 45, site="xyz")
    pd.read_csv(path).assign(label=np.repeat(labels, 30)).to_csv(path, index=False)
    with pytest.raises(FileError, match=r"image a-60\.png: its label may mean missing"):
        problem_of(path)
    assert list(problem_of(path, classes=",".join(labels)).classes) == list(labels)


@pytest.mark.parametrize("labels", ["01", "012", "0123456789", ("benign", "malignant", "normal")])
def test_usual_labels_are_the_classes(tmp_path, labels):
    path = write_listing(tmp_path / "a.csv", 30)
    pd.read_csv(path).assign(label=np.resize([*labels], 60)).to_csv(path, index=False)
    assert find_classes([reading.read_images(path)]) == ([*labels], False)


def test_labels_that_differ_only_in_case_are_not_merged(tmp_path):
    path = write_listing(tmp_path / "a.csv", 30)
    pd.read_csv(path).assign(label=np.resize(["Aa", "aa", "B"], 60)).to_csv(path, index=False)
    with pytest.raises(FileError, match="column 'label': the label differs from another only in"):
        reading.read_images(path)
