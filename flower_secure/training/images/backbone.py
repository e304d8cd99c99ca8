"""A pretrained network that turns an image into features, and those features on disk.

It is never trained. The features are patients' data, without noise.
"""

import hashlib
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.extras import import_extra
from flower_secure.files import make_folder, read_tensors, write_atomically
from flower_secure.tables.patients import Patients
from flower_secure.training.images.collection import Images, Picture

_CONFIG, _WEIGHTS = "config.json", "*.safetensors"
_PREPARATIONS = ("preprocessor_config.json", "processor_config.json")
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_WHY = "a backbone is named"
_USUAL_SIDE = 224
_VALUES_AT_ONCE = 32 * 3 * _USUAL_SIDE**2
# A processor scales the shorter side up, however long the other then gets.
MOST_ELONGATION = 100
# Features have length 1. A GPU's reduced precision moves them by about a thousandth.
_ROUNDING = 0.01

_STORED_FORMAT = 1
_FORMAT, _ENCODING = "flower-secure-format", "encoding-digest"


def fetch_backbone(name: str, show: Callable[[str], object], beside: Path = Path()) -> Path:
    """Return a backbone's folder. A name on the Hugging Face Hub is downloaded, once."""
    if (folder := beside / Path(name).expanduser()).is_dir():
        return folder.resolve()
    allowed = "a folder, or a model's name on the Hugging Face Hub"
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise SettingError("backbone", name, allowed)
    hub = import_extra("huggingface_hub", "imaging", _WHY)
    show(f"Fetching {name} from the Hugging Face Hub, unless it is cached. The run is offline")
    files = [_CONFIG, *_PREPARATIONS, _WEIGHTS]
    try:
        return Path(hub.snapshot_download(name, allow_patterns=files))
    except Exception as error:
        raise SettingError("backbone", name, f"{allowed} ({type(error).__name__})") from None


@dataclass(frozen=True)
class Backbone:
    """A folder as `transformers` saves it. Only safetensors are read, and none of its code runs.

    Its own processor prepares an image. With `side`, the whole image is first resized to that
    square, and the processor neither resizes nor crops.
    """

    folder: Path
    side: int | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of all that the features depend on, but for the images."""
        return self._hash(("processor", self.side), self._preparations)

    @cached_property
    def width(self) -> int:
        """The number of features of an image, once a trial has shown that they repeat."""
        rng = np.random.default_rng(0)
        wide, tall = rng.random((48, 80, 3), np.float32), rng.random((64, 40, 1), np.float32)
        inputs = [self.prepare(wide), self.prepare(tall)]
        if inputs[0].shape != inputs[1].shape:
            raise FileError(f"{self.folder} leaves images of different sizes: set image-side")
        together, alone = self._describe(inputs)[1], self._describe(inputs[1:])[0]
        if not np.linalg.norm(together - alone) <= _ROUNDING:
            raise FileError(
                f"{self.folder} gives one image different features each time: turn off what is "
                f"random in its {_CONFIG}, as with mask_ratio 0, or choose another backbone"
            )
        return len(alone)

    def features(self, images: Images) -> NDArray[np.float32]:
        """Give a row of length 1 for each image, which depends on that image alone."""
        images.check()
        tqdm = import_extra("tqdm", "imaging", _WHY).tqdm
        rows, batch = np.empty((len(images), self.width), np.float32), []
        for at in tqdm(range(len(images)), f"Features of {images.path.name}", unit="image"):
            sides = (picture := images.picture(at)).shape[:2]
            if self._square is None and max(sides) > MOST_ELONGATION * min(sides):
                raise FileError(
                    f"{images.path}, image {images.captions[at]}: it is over {MOST_ELONGATION} "
                    "times as long as it is wide: remove it, or set image-side"
                )
            batch.append(self.prepare(picture))
            if len(batch) * batch[0].size >= _VALUES_AT_ONCE or at + 1 == len(images):
                rows[at + 1 - len(batch) : at + 1], batch = self._describe(batch), []
        return rows

    def prepare(self, picture: Picture) -> NDArray[np.float32]:
        """Give what the network takes in for one image."""
        import torch

        processor, side = self._processor, self._square
        if side is None:
            levels = np.rint(picture * 255).astype(np.uint8)
        else:
            planes = torch.from_numpy(picture).permute(2, 0, 1)[None]
            square = torch.nn.functional.interpolate(planes, side, mode="bilinear", antialias=True)
            levels = 255 * square[0].permute(1, 2, 0).numpy()
        colours = np.broadcast_to(levels, (*levels.shape[:2], 3))
        try:
            given = processor(colours, input_data_format="channels_last", return_tensors="np")
            values = np.asarray(given["pixel_values"][0], np.float32)
        except (TypeError, ValueError, LookupError, ArithmeticError) as error:
            raise FileError(f"{self.folder} has a processor that fails: {_first(error)}") from None
        if values.ndim != 3:
            raise FileError(f"{self.folder} has a processor that cuts images up: choose another")
        if side is not None and values.shape[1:] != (side, side):
            raise SettingError("image-side", side, f"left out, since {self.folder} has its own")
        return values

    def _describe(self, inputs: Sequence[NDArray[np.float32]]) -> NDArray[np.float32]:
        import torch
        from torch.nn.functional import normalize

        network, batch = self._network, torch.from_numpy(np.stack(inputs))
        batch = batch.to(network.device, memory_format=torch.channels_last)
        try:
            with torch.inference_mode():
                output = network(pixel_values=batch, output_hidden_states=True)
            last = output.last_hidden_state
        except (TypeError, ValueError, RuntimeError, AttributeError) as error:
            size = " × ".join(map(str, batch.shape[2:]))
            raise FileError(f"{self.folder} takes no images of {size}: {_first(error)}") from None
        if last.ndim == 3:
            parts = [last[:, 0], last.mean(1)]
        else:
            # The last stage suits images like those it was trained on, and the one before others.
            parts = [stage.mean((2, 3)) for stage in output.hidden_states[-2:]]
        return normalize(torch.cat([*map(normalize, parts)], 1)).float().cpu().numpy()

    def _hash(self, settings: object, more: Sequence[Path] = ()) -> str:
        weights = sorted(self.folder.glob(_WEIGHTS))
        if not (weights and (self.folder / _CONFIG).is_file()):
            raise FileError(
                f"{self.folder} is no backbone: it needs {_CONFIG} and weights in safetensors. "
                "Other formats can run code, and are not read"
            )
        hasher = hashlib.sha256(repr(settings).encode())
        for path in (self.folder / _CONFIG, *more, *weights):
            with path.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        return hasher.hexdigest()

    @cached_property
    def _network(self) -> Any:
        import torch

        transformers = self._transformers
        try:
            network, loading = transformers.AutoModel.from_pretrained(
                self.folder,
                use_safetensors=True,
                trust_remote_code=False,
                local_files_only=True,
                output_loading_info=True,
                dtype=torch.float32,
            )
        except Exception as error:
            raise FileError(f"{self.folder} cannot be loaded: {_first(error)}") from None
        # Such layers would be drawn at random, differently at each site. No pooler is used.
        if absent := [name for name in loading["missing_keys"] if "pooler" not in name]:
            raise FileError(f"{self.folder} lacks the weights of {min(absent)}")
        return network.eval().to("cuda" if torch.cuda.is_available() else "cpu")

    @cached_property
    def _processor(self) -> Any:
        whole = {"do_resize": False, "do_center_crop": False, "do_convert_rgb": False}
        _ = self._network  # Its faults come first, since they are the likelier cause.
        if not self._has_processor:
            return self._transformers.ViTImageProcessorPil(**whole, **_IMAGENET)
        try:
            # Pillow's, so that a site gets the same pixels whether it has torchvision or not.
            processor = self._transformers.AutoImageProcessor.from_pretrained(
                self.folder, backend="pil", trust_remote_code=False, local_files_only=True
            )
        except Exception as error:
            raise FileError(f"{self.folder} has no usable processor: {_first(error)}") from None
        known = getattr(processor.valid_kwargs, "__annotations__", {})
        for key, value in vars(processor).items():
            if value and (key == "auto_map" or (key.startswith("do_") and key not in known)):
                raise FileError(f"{self.folder} sets {key}, which its processor would ignore")
        vars(processor).update({} if self.side is None else whole)
        return processor

    @cached_property
    def _transformers(self) -> Any:
        _ = self.digest
        transformers = import_extra("transformers", "imaging", _WHY)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        return transformers

    @property
    def _preparations(self) -> list[Path]:
        return [path for name in _PREPARATIONS if (path := self.folder / name).is_file()]

    @cached_property
    def _has_processor(self) -> bool:
        # timm keeps the processor's settings in the network's.
        return bool(self._preparations) or hasattr(self._network.config, "pretrained_cfg")

    @property
    def _square(self) -> int | None:
        return self.side or (None if self._has_processor else _USUAL_SIDE)


class BackboneOf01(Backbone):
    """A backbone as release 0.1.0 used it, which a model that was trained then needs.

    It resized the whole image to a square, and took only the size, mean and deviation from the
    processor's settings.
    """

    @cached_property
    def digest(self) -> str:
        """The hash that such a model holds."""
        try:
            return self._hash((self._square, [*self._scaling.values()]))
        except (ValueError, TypeError):
            raise FileError(f"{self.folder} is not the backbone that the model had") from None

    @cached_property
    def _processor(self) -> Any:
        return self._transformers.ViTImageProcessorPil(do_resize=False, **self._scaling)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        path = self.folder / _PREPARATIONS[0]
        return dict(json.loads(path.read_bytes())) if path.exists() else {}

    @property
    def _scaling(self) -> dict[str, tuple[float, ...]]:
        return {key: tuple(self._settings.get(key, usual)) for key, usual in _IMAGENET.items()}

    @property
    def _square(self) -> int:
        own = self._settings.get("crop_size") or self._settings.get("size") or _USUAL_SIDE
        return self.side or int(min(filter(None, own.values())) if isinstance(own, dict) else own)


def _first(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


def features_of(images: Images, backbone: Backbone, folder: Path | None) -> NDArray[np.float32]:
    """Compute them, unless the folder has them already."""
    if folder is None:
        return backbone.features(images)
    name = hashlib.sha256(images.version + backbone.digest.encode()).hexdigest()[:32]
    if not (path := folder / f"{name}.safetensors").exists():
        _store(path, Patients(backbone.features(images), np.zeros(0, np.float32)), backbone.digest)
    return load_stored(path)[0].features


def _store(path: Path, rows: Patients, encoding: str) -> None:
    """Write rows for their owner's eyes alone. Patients become numbers."""
    arrays: dict[str, NDArray[Any]] = {"features": rows.features, "labels": rows.labels}
    if rows.ids is not None:
        arrays["patients"] = np.unique(rows.ids, return_inverse=True)[1]
    make_folder(path.parent)
    content = safetensors.numpy.save(arrays, {_FORMAT: str(_STORED_FORMAT), _ENCODING: encoding})
    write_atomically(path, content, 0o600)


def load_stored(path: Path) -> tuple[Patients, str]:
    """Read a file of features, with the digest of what computed them."""
    metadata, arrays = read_tensors(path, "file of features", _STORED_FORMAT, _FORMAT)
    try:
        ids = arrays["patients"].astype(np.str_) if "patients" in arrays else None
        return Patients(arrays["features"], arrays["labels"], ids), metadata[_ENCODING]
    except (LookupError, TypeError, ValueError):
        raise FileError(f"{path} is damaged: remove it, and compute it again") from None
