"""A study's model, which is a model file of format 2, opens. It was trained on generated rows.

Never write the sample again.
"""

import json
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from flower_secure.errors import FileError, SettingError
from flower_secure.training.scoring import score_file

SAMPLE = Path(__file__).parent / "2" / "risk.safetensors"


@pytest.fixture
def rows(tmp_path):
    (tmp_path / "new.csv").write_text("ward,age,dose,mrn\nB,71,3.5,a\n,44,,b\nC,500,6.25,c\n")
    return tmp_path / "new.csv"


def test_the_sample_gives_the_risks_that_it_gave_when_it_was_written(rows):
    text, _ = score_file(SAMPLE, rows, copied=["mrn"])
    assert text == "row,mrn,risk\n2,a,0.757177\n3,b,0.126369\n4,c,0.783549\n"


@pytest.mark.parametrize(
    ("changes", "version", "cause"),
    [
        ({}, "3", "upgrade flower-secure"),
        ({"weights": np.zeros(3)}, "2", "damaged"),
        ({"weights": np.full(17, np.nan)}, "2", "damaged"),
        ({"schema": np.full(3, 255, np.uint8)}, "2", "damaged"),
        ({"other": np.zeros(1)}, "2", "damaged"),
    ],
)
def test_a_newer_or_damaged_file_is_refused(rows, tmp_path, changes, version, cause):
    save_file(load_file(SAMPLE) | changes, tmp_path / "model", {"flower-secure-format": version})
    with pytest.raises(FileError, match=cause):
        score_file(tmp_path / "model", rows)


def test_it_takes_no_code(rows):
    with pytest.raises(SettingError, match="a study's model"):
        score_file(SAMPLE, rows, "logistic")


def test_a_model_whose_risks_are_withheld_gives_its_log_odds_and_no_risk():
    samples = Path(__file__).parent
    text, notes = score_file(samples / "3/withheld.safetensors", samples / "1/ward.csv")
    header, first, *_ = text.splitlines()
    assert header == "row,ranking"
    assert float(first.split(",")[1]) == pytest.approx(-1.38921, abs=1e-4)  # A risk of 0.199534.
    assert notes[0].startswith("The risks are withheld")


@pytest.mark.parametrize(
    ("version", "dtype", "cause"),
    [("2", "F8_E4M3", "a type that NumPy lacks"), ("9" * 5000, "U8", "no format version")],
    ids=["float8", "long version"],
)
def test_another_programs_file_is_refused(rows, tmp_path, version, dtype, cause):
    tensor = {"dtype": dtype, "shape": [4], "data_offsets": [0, 4]}
    header = json.dumps({"__metadata__": {"flower-secure-format": version}, "w": tensor}).encode()
    (tmp_path / "model").write_bytes(len(header).to_bytes(8, "little") + header + bytes(4))
    with pytest.raises(FileError, match=cause):
        score_file(tmp_path / "model", rows)


def test_a_model_with_derived_covariates_gives_the_risks_that_it_gave(tmp_path):
    text = "age,size,grade,nodes,pgr,hormon\n50,20-50,2,3,40,1\n70,>50,3,0,,0\n"
    (rows := tmp_path / "new.csv").write_text(text)
    text, _ = score_file(SAMPLE.parents[1] / "3/derived.safetensors", rows)
    assert text == "row,risk\n2,0.736583\n3,0.717684\n"
