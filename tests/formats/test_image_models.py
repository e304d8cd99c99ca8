"""A model for images gives the risks that it gave when it was written. Never write one again.

Both samples were trained on generated images, with the backbone beside them.
"""

import json
from pathlib import Path

import pytest
from safetensors.numpy import save_file

from flower_secure.errors import FileError
from flower_secure.files import read_tensors
from flower_secure.training.scoring import score_file
from tests.images import write_dicom, write_listing

SAMPLES = Path(__file__).parent / "3" / "images"


@pytest.mark.slow
@pytest.mark.parametrize(("version", "risks"), [(1, [276e-6, 0.752485]), (2, [272e-6, 0.387571])])
def test_a_model_reads_images_as_it_was_trained_to(tmp_path, version, risks):
    listing = write_listing(tmp_path / "new.csv", 1, seed=1)
    write_dicom(tmp_path / "IM1", VOILUTFunction="SIGMOID", WindowCenter=1500, WindowWidth=2000)
    listing.write_text("file\nnew-0.png\nIM1\n")
    model = SAMPLES / f"model-{version}.safetensors"
    _, *lines = score_file(model, listing, backbone=str(SAMPLES / "backbone"))[0].splitlines()
    assert [float(line.split(",")[1]) for line in lines] == pytest.approx(risks, rel=1e-3)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"format": 3}, "upgrade"), ({"side": 10**9}, "damaged"), ({"classes": 2}, "damaged")],
)
def test_a_newer_or_damaged_description_is_refused(tmp_path, change, cause):
    metadata, weights = read_tensors(SAMPLES / "model-2.safetensors", "model", 1)
    metadata["images"] = json.dumps(json.loads(metadata["images"]) | change)
    save_file(weights, tmp_path / "model", metadata)
    with pytest.raises(FileError, match=cause):
        score_file(tmp_path / "model", tmp_path / "new.csv", backbone=str(SAMPLES / "backbone"))
