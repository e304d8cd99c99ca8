"""Generated images, and a small backbone with random weights."""

import numpy as np
import torch
from PIL import Image
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, SecondaryCaptureImageStorage, generate_uid

RAMP = np.array([[0, 1000], [2000, 4000]], np.uint16)


def write_backbone(folder, seed=0):
    from transformers import ResNetConfig, ResNetModel

    torch.manual_seed(seed)
    config = ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1], layer_type="basic")
    ResNetModel(config).save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text('{"size": 32}')
    return folder


def write_dicom(path, stored=RAMP, kind="MONOCHROME2", **tags):
    """It has implicit VR, where a reader must work out which numbers are signed."""
    dataset = Dataset()
    dataset.set_pixel_data(stored, kind, 8 * stored.itemsize)
    dataset.SOPClassUID, dataset.SOPInstanceUID = SecondaryCaptureImageStorage, generate_uid()
    dataset.file_meta.TransferSyntaxUID = ImplicitVRLittleEndian
    dataset.update({"PatientName": "Secret", **tags})
    dataset.save_as(path, enforce_file_format=True)
    return path


def write_listing(path, patients=60, seed=0, **columns):
    """Each patient has two images, which are redder if the patient is ill."""
    rng, lines = np.random.default_rng(seed), [",".join(["file", "label", "patient", *columns])]
    for at in range(2 * patients):
        is_ill, name = at // 2 % 2, f"{path.stem}-{at}.png"
        colours = rng.integers(100, size=(12, 16, 3), dtype=np.uint8)
        colours[..., 0] += np.uint8(120 * is_ill)
        Image.fromarray(colours).save(path.with_name(name))
        more = [values[at // 2 % len(values)] for values in columns.values()]
        lines.append(",".join([name, ("well", "ill")[is_ill], f"{seed}-{at // 2}", *more]))
    path.write_text("\n".join(lines) + "\n")
    return path
