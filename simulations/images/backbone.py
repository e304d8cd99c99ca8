"""A pretrained network that turns an image into features. It is never trained."""

import hashlib
import json
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from flower_secure.errors import FileError, SettingError
from flower_secure.extras import import_extra
from flower_secure.simulations.images.collection import Images, Picture

_CONFIG, _PREPARATION, _WEIGHTS = "config.json", "preprocessor_config.json", "*.safetensors"
_IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}
_WHY = "a backbone is named"
_USUAL_SIDE, _IMAGES_AT_ONCE = 224, 32


def fetch_backbone(name: str, show: Callable[[str], object], beside: Path = Path()) -> Path:
    """Return a backbone's folder. A name on the Hugging Face Hub is downloaded, once."""
    if (folder := beside / Path(name).expanduser()).is_dir():
        return folder.resolve()
    allowed = "a folder, or a model's name on the Hugging Face Hub"
    if not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise SettingError("backbone", name, allowed)
    hub = import_extra("huggingface_hub", "imaging", _WHY)
    show(f"Fetching {name} from the Hugging Face Hub, unless it is cached. The run is offline")
    try:
        return Path(hub.snapshot_download(name, allow_patterns=[_CONFIG, _PREPARATION, _WEIGHTS]))
    except Exception as error:
        raise SettingError("backbone", name, f"{allowed} ({type(error).__name__})") from None


@dataclass(frozen=True)
class Backbone:
    """A folder as `transformers` saves it. Only safetensors are read, and none of its code runs."""

    folder: Path
    side: int | None = None

    @cached_property
    def digest(self) -> str:
        """A hash of all that the features depend on, but for the images."""
        weights = sorted(self.folder.glob(_WEIGHTS))
        if not (weights and (self.folder / _CONFIG).is_file()):
            raise FileError(
                f"{self.folder} is no backbone: it needs {_CONFIG} and weights in safetensors. "
                "Other formats can run code, and are not read"
            )
        hasher = hashlib.sha256(repr((self._side, self._scaling)).encode())
        for path in (self.folder / _CONFIG, *weights):
            with path.open("rb") as file:
                hasher.update(hashlib.file_digest(file, "sha256").digest())
        return hasher.hexdigest()

    @cached_property
    def width(self) -> int:
        """The number of features of an image."""
        return len(self._describe([np.zeros((1, 1, 1), np.float32)])[0])

    def features(self, images: Images) -> NDArray[np.float32]:
        """Give a row of length 1 for each image, which depends on that image alone."""
        tqdm = import_extra("tqdm", "imaging", _WHY).tqdm
        rows = np.empty((len(images), self.width), np.float32)
        with tqdm(total=len(images), desc=f"Features of {images.path.name}", unit="image") as bar:
            for start in range(0, len(images), _IMAGES_AT_ONCE):
                places = range(start, min(len(images), start + _IMAGES_AT_ONCE))
                rows[places] = self._describe(map(images.picture, places))
                bar.update(len(places))
        return rows

    def _describe(self, pictures: Iterable[Picture]) -> NDArray[np.float32]:
        import torch
        from torch.nn.functional import interpolate, normalize

        def resized(picture: Picture) -> torch.Tensor:
            planes = torch.from_numpy(picture).permute(2, 0, 1)[None]
            square = interpolate(planes, self._side, mode="bilinear", antialias=True)
            return torch.as_tensor(square).expand(1, 3, -1, -1)

        mean, deviation = (torch.tensor(each).view(-1, 1, 1) for each in self._scaling)
        batch = (torch.cat([*map(resized, pictures)]) - mean) / deviation
        network = self._network
        batch = batch.to(network.device, memory_format=torch.channels_last)
        try:
            with torch.inference_mode():
                output = network(pixel_values=batch, output_hidden_states=True)
        except (TypeError, ValueError, RuntimeError) as error:
            raise FileError(
                f"{self.folder} takes no images of {self._side} × {self._side}: {_first(error)}"
            ) from None
        if (last := output.last_hidden_state).ndim == 3:
            parts = [last[:, 0], last.mean(1)]
        else:
            # The last stage suits images like those it was trained on, and the one before others.
            parts = [stage.mean((2, 3)) for stage in output.hidden_states[-2:]]
        return normalize(torch.cat([*map(normalize, parts)], 1)).float().cpu().numpy()

    @cached_property
    def _network(self) -> Any:
        import torch

        _ = self.digest
        transformers = import_extra("transformers", "imaging", _WHY)
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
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
    def _preparation(self) -> dict[str, Any]:
        path = self.folder / _PREPARATION
        try:
            return dict(json.loads(path.read_bytes())) if path.exists() else {}
        except (OSError, ValueError, TypeError):
            raise FileError(f"{path} cannot be read as JSON") from None

    @property
    def _scaling(self) -> list[tuple[float, ...]]:
        return [tuple(self._preparation.get(key, usual)) for key, usual in _IMAGENET.items()]

    @property
    def _side(self) -> int:
        own = self._preparation.get("crop_size") or self._preparation.get("size") or _USUAL_SIDE
        return self.side or int(min(filter(None, own.values())) if isinstance(own, dict) else own)


def _first(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]
