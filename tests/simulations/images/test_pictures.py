import struct
import zlib
from pathlib import Path

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom import DataElement, Dataset, pixels

from flower_secure.errors import FileError
from flower_secure.training.images.pictures import check_picture, read_picture
from tests.images import RAMP, write_dicom

SAMPLES = Path(pydicom.__file__).parent / "data" / "test_files"
ALL = np.arange(4096, dtype=np.uint16).reshape(64, 64)
CT = np.array([[-2000, 0], [100, 400]], np.int16)
WINDOW = {"WindowCenter": 2000, "WindowWidth": 4000}
RESCALE = {"RescaleSlope": 2, "RescaleIntercept": -1000}


def item(**tags):
    (dataset := Dataset()).update(tags)
    return [dataset]


def table(values, first=0, bits=16, dtype="<u2"):
    descriptor = DataElement("LUTDescriptor", "US", [len(values), first % 2**16, bits])
    data = DataElement("LUTData", "OW", np.array(values).astype(dtype).tobytes())
    return [Dataset({each.tag: each for each in (descriptor, data)})]


@pytest.mark.parametrize(
    ("tags", "greys"),
    [
        ({}, [0, 0.25, 0.5, 1]),
        ({"kind": "MONOCHROME1"}, [1, 0.75, 0.5, 0]),
        ({"PresentationLUTShape": "INVERSE"}, [1, 0.75, 0.5, 0]),
        ({"kind": "MONOCHROME1", "PresentationLUTShape": "INVERSE"}, [1, 0.75, 0.5, 0]),
        ({"PresentationLUTSequence": table([255, 204, 51, 9, 0], bits=8)}, [1, 0.8, 0.2, 0]),
        ({"RescaleSlope": -1, "RescaleIntercept": 0}, [1, 0.75, 0.5, 0]),
        (RESCALE | {"WindowCenter": [2000, 9], "WindowWidth": [4000, 9]}, [0, 0.25, 0.75, 1]),
        ({"WindowCenter": 0, "WindowWidth": 0}, [0, 0.25, 0.5, 1]),
        ({"WindowCenter": "", "WindowWidth": "", "RescaleSlope": ""}, [0, 0.25, 0.5, 1]),
        ({"RescaleSlope": 1e-4, "WindowCenter": 0.1, "WindowWidth": 0.2}, [0, 0.5, 1, 1]),
        ({"stored": np.array([[0, 51], [102, 204]], np.uint8)}, [0, 0.2, 0.4, 0.8]),
        ({"stored": CT, "PixelPaddingValue": -2000}, [0, 0, 0.25, 1]),
        ({"PixelPaddingValue": 4000, "PixelPaddingRangeLimit": 2000}, [0, 1, 0, 0]),
        ({"kind": "MONOCHROME1", "PixelPaddingValue": 0, **WINDOW}, [0, 0.75, 0.5, 0]),
        ({"stored": 0 * RAMP, "PixelPaddingValue": 0}, [0, 0, 0, 0]),
        ({"VOILUTSequence": table(np.arange(4000) // 20, bits=8)}, [0, 0.196, 0.392, 0.78]),
        ({"VOILUTSequence": table([51, 255], 1000, 8, "u1")}, [0.2, 0.2, 1, 1]),
        (RESCALE | {"VOILUTSequence": table(range(4096), -1000, 12)}, [0, 0.488, 0.977, 1]),
        (
            {
                "WindowCenter": 1,
                "WindowWidth": 2,
                "SharedFunctionalGroupsSequence": item(
                    PixelValueTransformationSequence=item(**RESCALE),
                    FrameVOILUTSequence=item(VOILUTSequence=table([0, 0])),
                ),
                "PerFrameFunctionalGroupsSequence": item(FrameVOILUTSequence=item(**WINDOW)),
            },
            [0, 0.25, 0.75, 1],
        ),
    ],
)
def test_dicom_has_the_greys_of_the_standard(tmp_path, tags, greys):
    path = write_dicom(tmp_path / "IM1", **tags)
    assert read_picture(path).ravel() == pytest.approx(greys, abs=1e-3)


@pytest.mark.parametrize(
    "tags",
    [
        *({"VOILUTFunction": name} for name in ("LINEAR", "LINEAR_EXACT", "SIGMOID")),
        {"VOILUTSequence": table(65535 * np.linspace(0, 1, 3000) ** 0.5, 500)},
        {"ModalityLUTSequence": table(np.arange(3000)[::-1], 500)},
    ],
)
def test_windows_and_tables_are_pydicoms(tmp_path, tags):
    path = write_dicom(tmp_path / "IM1", ALL, WindowCenter=2000, WindowWidth=80, **tags)
    dataset = pydicom.dcmread(path)
    theirs = pixels.apply_voi_lut(pixels.apply_modality_lut(ALL, dataset), dataset) / 65535
    assert read_picture(path)[..., 0] == pytest.approx(theirs, abs=1e-6)


def test_padding_that_was_written_without_its_sign_is_still_padding(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "IM1", CT))
    dataset.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    dataset.add_new("PixelPaddingValue", "US", 2**16 - 2000)
    dataset.save_as(tmp_path / "IM1")
    assert read_picture(tmp_path / "IM1").ravel().tolist() == [0, 0, 0.25, 1]


def test_a_palette_is_pydicoms_and_may_have_bytes_in_words(tmp_path):
    dataset = pydicom.dcmread(SAMPLES / "examples_palette.dcm")
    theirs = pixels.apply_color_lut(dataset.pixel_array, dataset) / 65535
    assert np.abs(read_picture(SAMPLES / "examples_palette.dcm") - theirs).max() < 1e-6
    for colour in ("Red", "Green", "Blue"):
        name = f"{colour}PaletteColorLookupTable"
        words = np.frombuffer(dataset[f"{name}Data"].value, "<u2")
        dataset[f"{name}Data"].value = (words >> 8).tobytes()
        dataset[f"{name}Descriptor"].value[2] = 8
    dataset.save_as(tmp_path / "IM1")
    assert np.abs(read_picture(tmp_path / "IM1") - theirs).max() < 1 / 255


@pytest.mark.parametrize("name", ["RLE", "bigendian", "implicit", "jp2klossless"])
def test_a_lossless_encoding_changes_no_pixel(name):
    plain = read_picture(SAMPLES / "MR_small.dcm")
    assert np.array_equal(read_picture(SAMPLES / f"MR_small_{name}.dcm"), plain)


def test_the_content_decides_the_format(tmp_path):
    dataset = pydicom.dcmread(write_dicom(tmp_path / "a.png"))
    dataset.preamble = None
    del dataset.file_meta
    dataset.save_as(tmp_path / "b.jpg", implicit_vr=True)
    Image.fromarray(RAMP).save(tmp_path / "c.dcm", "PNG")
    for path in tmp_path.iterdir():
        assert read_picture(path).ravel() == pytest.approx([0, 0.25, 0.5, 1])


@pytest.mark.parametrize("compression", [None, "tiff_lzw"])
@pytest.mark.parametrize("stored", [RAMP, RAMP.astype("f4"), RAMP.astype("i4") - 500])
def test_a_deep_tiff_keeps_its_greys_beside_a_thumbnail(tmp_path, stored, compression):
    thumbnail = Image.new("L", (1, 1))
    thumbnail.encoderinfo = {"tiffinfo": {254: 1}}
    Image.fromarray(stored).save(
        tmp_path / "a.tif", compression=compression, save_all=True, append_images=[thumbnail]
    )
    assert read_picture(tmp_path / "a.tif").ravel() == pytest.approx([0, 0.25, 0.5, 1])


def test_tags_turn_an_image_upright_and_say_which_end_is_white(tmp_path):
    (exif := Image.Exif())[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "b.JPG", exif=exif)
    assert read_picture(tmp_path / "b.JPG").shape == (8, 4, 3)
    Image.fromarray(RAMP).save(tmp_path / "a.tif", tiffinfo={0x0112: 6, 262: 0})
    assert read_picture(tmp_path / "a.tif").ravel() == pytest.approx([0.5, 1, 0, 0.75])


def write_png_header(path, side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    checksum = zlib.crc32(header).to_bytes(4)
    path.write_bytes(b"\x89PNG\r\n\x1a\n\0\0\0\x0d" + header + checksum + b"\0\0\0\0IDAT")


GREY = Image.new("L", (2, 2))


@pytest.mark.parametrize(
    ("write", "cause"),
    [
        (lambda path: write_dicom(path, np.stack([RAMP, RAMP])), "several frames"),
        (lambda path: write_dicom(path, Rows=20_000, Columns=20_000), "100,000,000 pixels"),
        (lambda path: write_png_header(path, 10_001), "100,000,000 pixels"),
        (lambda path: write_png_header(path, 20_000), "100,000,000 pixels"),
        (lambda path: GREY.save(path, "TIFF", save_all=True, append_images=[GREY]), "pages"),
        (lambda path: GREY.save(path, "TIFF", tiffinfo={339: 2}), "kind of samples"),
        (lambda path: GREY.save(path, "BMP"), "not PNG, JPEG, TIFF or DICOM"),
        (lambda path: path.symlink_to(SAMPLES / "rtplan.dcm"), "no pixels"),
    ],
)
def test_a_sound_file_that_cannot_be_used_is_named_from_its_header(tmp_path, write, cause):
    write(tmp_path / "image")
    with pytest.raises(FileError, match=f"image .*{cause}"):
        check_picture(tmp_path / "image")


def test_a_missing_decoder_is_named():
    if pixels.get_decoder(pydicom.uid.JPEGLSLossless).is_available:
        pytest.skip("a decoder is installed")
    with pytest.raises(FileError, match=r"JPEG-LS Lossless.*pip install 'pylibjpeg\[all\]'"):
        check_picture(SAMPLES / "MR_small_jpeg_ls_lossless.dcm")
