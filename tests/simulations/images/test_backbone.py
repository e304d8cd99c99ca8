"""These need no download: the backbone is small, and its weights are random."""

import io
import json
import shutil
from dataclasses import replace

import pandas as pd
import pytest
import torch

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations import run_simulation
from flower_secure.simulations.app.coordinator import coordinate
from flower_secure.simulations.app.output import read_summary
from flower_secure.simulations.app.settings import Settings
from flower_secure.simulations.images.backbone import Backbone
from flower_secure.simulations.models.prediction import score_file
from tests.images import write_backbone, write_listing
from tests.simulation_grid import grid_for

pytestmark = pytest.mark.slow


@pytest.fixture
def settings(tmp_path):
    paths = {"data": write_listing(tmp_path / "a.csv"), "backbone": write_backbone(tmp_path / "b")}
    paths |= {"out": tmp_path / "out", "features": tmp_path / "features"}
    texts = {key: str(path) for key, path in paths.items()}
    return Settings(**texts, classes="well,ill", epsilon=20.0, sites=3, rounds=4)


@pytest.mark.parametrize("noise", ["local", "distributed", "off"])
def test_a_head_learns_and_scores_new_images(settings, tmp_path, noise):
    settings = replace(settings, noise=noise, aggregation="secret-share")
    coordinate(grid_for(settings), settings)
    assert read_summary(tmp_path / "out")["auc"] > 0.95
    new, model = write_listing(tmp_path / "new.csv", 6, seed=1), tmp_path / "out/model.safetensors"
    text, _ = score_file(model, new, copied=["label"], backbone=settings.backbone)
    risks = pd.read_csv(io.StringIO(text)).groupby("label")["risk" if noise == "off" else "ranking"]
    assert risks.min()["ill"] > risks.max()["well"]
    with pytest.raises(SettingError, match=r"the one that .* was trained on"):
        score_file(model, new, backbone=str(write_backbone(tmp_path / "other", seed=1)))


def test_simulate_computes_features_once_and_leaves_none_behind(settings, tmp_path, capfd):
    summary = run_simulation(replace(settings, features=None, noise="distributed"), lambda _: None)
    assert (summary["auc"] > 0.95, summary["privacy_unit"]) == (True, "patient at one site")
    assert "120/120" in capfd.readouterr().err
    assert "Features of" not in (tmp_path / "out/flower.log").read_text()
    assert [path.name for path in tmp_path.glob("out/*.safetensors")] == ["model.safetensors"]


def test_neither_a_pickle_nor_a_folders_code_is_run(tmp_path):
    folder = write_backbone(tmp_path / "code")
    pickled = shutil.copytree(folder, tmp_path / "pickled")
    (pickled / "model.safetensors").unlink()
    torch.save({}, pickled / "pytorch_model.bin")
    with pytest.raises(FileError, match="weights in safetensors"):
        _ = Backbone(pickled).width
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    classes = {"AutoConfig": "own.Config", "AutoModel": "own.Model"}
    (folder / "config.json").write_text(json.dumps({"model_type": "own", "auto_map": classes}))
    with pytest.raises(FileError, match="cannot be loaded"):
        _ = Backbone(folder).width
    assert not (tmp_path / "ran").exists()
