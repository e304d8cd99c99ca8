"""These need no download: the backbone is small, and its weights are random."""

import io
import json
import shutil
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image

from flower_secure.errors import FileError, SettingError
from flower_secure.simulations import run_simulation
from flower_secure.simulations.server_app import coordinate
from flower_secure.training.images.backbone import Backbone
from flower_secure.training.images.reading import read_images
from flower_secure.training.output import read_summary
from flower_secure.training.scoring import score_file
from flower_secure.training.settings import Settings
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


PICTURE = np.random.default_rng(1).integers(256, size=(50, 90, 3), dtype=np.uint8)


def with_processor(folder, **settings):
    (write_backbone(folder) / "preprocessor_config.json").write_text(json.dumps(settings))
    return folder


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("ConvNext", {"size": 32, "crop_pct": 0.8}),
        ("ViT", {"size": 32, "do_normalize": False, "resample": 0}),
        ("ViT", {"size": 32, "image_mean": 0.4, "image_std": 0.2, "rescale_factor": 0.01}),
        ("Bit", {"size": {"height": 40, "width": 36}, "crop_size": 9, "do_center_crop": False}),
        ("MobileViT", {"size": 40, "crop_size": 32, "do_flip_channel_order": True}),
    ],
)
def test_the_network_gets_what_its_own_processor_gives(tmp_path, kind, settings):
    import transformers

    folder = with_processor(tmp_path, image_processor_type=f"{kind}ImageProcessor", **settings)
    processor = getattr(transformers, f"{kind}ImageProcessorPil")(**settings)
    picture, image = PICTURE / np.float32(255), Image.fromarray(PICTURE)
    assert np.array_equal(Backbone(folder).prepare(picture), processor(image).pixel_values[0])
    whole = image.resize((48, 48), Image.Resampling.BILINEAR)
    theirs = processor(whole, do_resize=False, do_center_crop=False).pixel_values[0]
    assert np.abs(Backbone(folder, 48).prepare(picture) - theirs).max() < 0.06


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"do_resize": False}, "different sizes: set image-side"),
        ({"do_flip_channel_order": True}, "sets do_flip_channel_order"),
        ({"auto_map": {"AutoImageProcessor": "own.Processor"}}, "sets auto_map"),
        ({"image_processor_type": "OwnImageProcessor"}, "no usable processor"),
        ({"image_mean": [0.5, 0.5]}, "processor that fails"),
    ],
)
def test_a_setting_that_cannot_be_honoured_is_refused(tmp_path, settings, cause):
    with pytest.raises(FileError, match=cause):
        _ = Backbone(with_processor(tmp_path, size=32, **settings)).width


def test_each_setting_of_the_processor_is_in_the_hash(tmp_path):
    digests = {Backbone(with_processor(tmp_path, crop_pct=share)).digest for share in (0.8, 0.9)}
    assert len(digests) == 2


def test_features_must_repeat(tmp_path):
    from transformers import ViTMAEConfig, ViTMAEModel

    small = {
        "hidden_size": 16,
        "num_hidden_layers": 1,
        "num_attention_heads": 2,
        "intermediate_size": 16,
    }
    for ratio in (0.0, 0.75):
        ViTMAEModel(ViTMAEConfig(mask_ratio=ratio, **small)).save_pretrained(tmp_path / str(ratio))
    assert Backbone(tmp_path / "0.0").width == 32
    with pytest.raises(FileError, match="different features each time"):
        _ = Backbone(tmp_path / "0.75").width


def test_a_sliver_is_not_scaled_up(tmp_path):
    np.savez(tmp_path / "a.npz", images=np.zeros((2, 1, 101), np.uint8))
    images, folder = read_images(tmp_path / "a.npz", labelled=False), write_backbone(tmp_path / "b")
    assert len(Backbone(folder, 32).features(images)) == 2
    with pytest.raises(FileError, match="image 0: it is over 100 times as long"):
        Backbone(folder).features(images)
