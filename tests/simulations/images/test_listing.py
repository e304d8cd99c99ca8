import numpy as np
import pytest
from PIL import Image
from pydicom import Dataset
from pydicom.uid import SecondaryCaptureImageStorage, generate_uid

from flower_secure.errors import FileError
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.images.pictures import read_picture
from flower_secure.simulations.scenarios.loading import load_problem
from tests.images import write_listing

RAMP = np.array([[0, 1000], [2000, 4000]], np.uint16)


def write_dicom(path, stored=RAMP, kind="MONOCHROME2", **tags):
    dataset = Dataset()
    dataset.set_pixel_data(stored, kind, 8 * stored.itemsize)
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.update({"PatientName": "Secret", **tags})
    dataset.save_as(path, enforce_file_format=True)
    return path


@pytest.mark.parametrize(
    ("tags", "greys"),
    [
        ({}, [0, 0.25, 0.5, 1]),
        ({"kind": "MONOCHROME1"}, [1, 0.75, 0.5, 0]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [1, 0.75, 0.5, 0]),
        (
            {
                "RescaleSlope": 2,
                "RescaleIntercept": -1000,
                "WindowCenter": [2000, 9],
                "WindowWidth": [4000, 9],
            },
            [0, 0.25, 0.75, 1],
        ),
        ({"stored": np.array([[0, 51], [102, 204]], np.uint8)}, [0, 0.2, 0.4, 0.8]),
    ],
)
def test_dicom_is_rescaled_windowed_and_turned_the_right_way(tmp_path, tags, greys):
    assert read_picture(write_dicom(tmp_path / "IM1", **tags)).ravel() == pytest.approx(
        greys, abs=1e-3
    )


def test_a_deep_png_keeps_its_greys_and_a_photograph_is_turned_upright(tmp_path):
    Image.fromarray(RAMP).save(tmp_path / "a.png")
    assert read_picture(tmp_path / "a.png").ravel() == pytest.approx([0, 0.25, 0.5, 1])
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "b.JPG", exif=exif)
    assert read_picture(tmp_path / "b.JPG").shape == (8, 4, 3)


def test_a_film_is_refused(tmp_path):
    with pytest.raises(FileError, match=r"film\.dcm has several frames"):
        read_picture(write_dicom(tmp_path / "film.dcm", np.stack([RAMP, RAMP])))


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
        ("a-3.png", "a.csv", r"a.csv cannot be read as an image"),
        ("a-3.png,ill", "a-3.png,", "row 5, column 'label': it is missing"),
        ("a-3.png,ill", "a-3.png,Secret", "image a-3.png: its label is none of the classes"),
        ("a-3.png,ill,0-1,y", "a-3.png,ill,0-1,x", "the patient is at another site too"),
        ("patient", "Patient ID", "name it 'patient'"),
    ],
)
def test_a_fault_is_named(tmp_path, old, new, problem):
    path = write_listing(tmp_path / "a.csv", 30, site="xyz")
    path.write_text(path.read_text().replace(old, new))
    with pytest.raises(FileError, match=problem) as error:
        problem_of(path, classes="well,ill")
    assert "Secret" not in str(error.value)


def test_images_do_not_count_as_patients_beside_an_id_that_repeats(tmp_path):
    listing, archive = write_listing(tmp_path / "a.csv", 30), tmp_path / "a.npz"
    listing.write_text(listing.read_text().replace(",patient", ",mrn"))
    pixels, places = np.zeros((60, 4, 4), np.uint8), np.arange(60)
    np.savez(archive, images=pixels, labels=places % 2, patient_ids=places // 2)
    for path, name in ((listing, "mrn"), (archive, "patient_ids")):
        with pytest.raises(FileError, match=f"'{name}' looks like a patient's id"):
            problem_of(path)
        assert problem_of(path, one_row_per_patient=True).unit_name == "image at one site"
