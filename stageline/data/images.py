"""From an image file to a model's pixels, as transformers' preprocessor_config.json describes that."""

import io
import math
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageOps

from stageline.ir.errors import Error

ENDINGS = (".jpg", ".jpeg", ".png", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".ppm", ".pgm", ".avif", ".jfif", ".heic")
IMAGENET = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
AUGMENTATIONS = ("crop", "flip")

_LEAST_AREA, _MOST_STRETCH = 0.7, 1.15  # of a random crop
_WARPED_FROM = 384  # pixels, at which ConvNeXt's preprocessor stops cropping


def open_image(file: Path | bytes, mode: str = "RGB") -> Image.Image:
    """Upright, as a viewer shows it."""
    try:
        with Image.open(io.BytesIO(file) if isinstance(file, bytes) else file) as stored:
            image = ImageOps.exif_transpose(stored)
        if image.mode.startswith("I;16"):  # converting would cut it off at 255
            image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
        return image.convert("RGBA" if "transparency" in image.info else image.mode).convert(mode)
    except MemoryError:
        raise
    except Exception as error:  # each decoder has its own
        raise Error(f"Cannot read {'an image' if isinstance(file, bytes) else file}: {error}") from None


def settings_for(height: int, width: int, channels: int) -> dict[str, Any]:
    """For a model that comes with none."""
    statistics = IMAGENET if channels == 3 else {"image_mean": [0.5], "image_std": [0.5]}
    steps = dict.fromkeys(["do_resize", "do_rescale", "do_normalize"], True)
    size = {"size": {"height": height, "width": width}, "resample": Image.Resampling.BILINEAR.value}
    return {"image_processor_type": "ViTImageProcessor", **steps, **size, "rescale_factor": 1 / 255, **statistics}


def settings_of_timm(config: Mapping[str, Any]) -> dict[str, Any]:
    """From the pretrained_cfg in its config.json."""
    channels, height, width = config["input_size"]
    return settings_for(height, width, channels) | {
        "image_processor_type": "BitImageProcessor",
        "size": {"shortest_edge": math.floor(height / config.get("crop_pct", 1))},
        "resample": Image.Resampling[config.get("interpolation", "bilinear").upper()].value,
        "do_center_crop": True,
        "crop_size": {"height": height, "width": width},
        "image_mean": config["mean"],
        "image_std": config["std"],
    }


@dataclass(frozen=True)
class Preprocessor:
    size: tuple[int, int]  # the width and height of the result
    resized: tuple[int, int] | int  # before its middle is cut out: the same two, or the shorter side
    resample: Image.Resampling
    scale: np.ndarray  # and the offset, for each channel
    offset: np.ndarray
    reverses_channels: bool

    @classmethod
    def of(cls, settings: Mapping[str, Any]) -> "Preprocessor":
        crops = settings.get("do_center_crop", "crop_size" in settings)
        given = settings.get("size", 224)
        resized: Any
        if isinstance(given, int):
            resized = given if crops or settings.get("crop_pct") else (given, given)
        else:
            resized = given.get("shortest_edge") or (given["width"], given["height"])
        size = _pair(settings.get("crop_size") or resized if crops else resized)
        if settings.get("crop_pct") and isinstance(resized, int):
            resized = int(resized / settings["crop_pct"]) if resized < _WARPED_FROM else size
        factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1
        normalises = settings.get("do_normalize", "image_mean" in settings)
        mean, deviation = (
            np.array(settings.get(name, usual) if normalises else plain, np.float32)
            for (name, usual), plain in zip(IMAGENET.items(), (0, 1), strict=True)
        )
        resample, reverses = Image.Resampling(settings.get("resample", 2)), settings.get("do_flip_channel_order", False)
        return cls(size, resized, resample, factor / deviation, -mean / deviation, reverses)

    def pixels(self, image: Image.Image, augment: tuple[str, ...] = (), random: Any = None) -> np.ndarray:
        """[height, width, channels]"""
        if "crop" in augment:
            image = image.resize(self.size, self.resample, self._random_box(image, random))
        else:
            image = image.resize(self._resized(image), self.resample)
            left, top = ((whole - part) // 2 for whole, part in zip(image.size, self.size, strict=True))
            image = image.crop((left, top, left + self.size[0], top + self.size[1]))
        if "flip" in augment and random.random() < 0.5:
            image = ImageOps.mirror(image)
        pixels = np.atleast_3d(np.asarray(image, np.float32)) * self.scale + self.offset
        return pixels[..., ::-1] if self.reverses_channels else pixels

    def _resized(self, image: Image.Image) -> tuple[int, int]:
        if not isinstance(self.resized, int):
            return self.resized
        return self.resized * image.width // min(image.size), self.resized * image.height // min(image.size)

    def _random_box(self, image: Image.Image, random: np.random.Generator) -> tuple[float, float, float, float]:
        """A little smaller than what is seen of the image without augmenting, and anywhere in it."""
        seen = np.array(image.size) * self.size / self._resized(image)
        stretch = _MOST_STRETCH ** (random.uniform(-0.5, 0.5) * np.array([1, -1]))
        extent = np.minimum(seen * math.sqrt(random.uniform(_LEAST_AREA, 1)) * stretch, image.size)
        left, top = random.random(2) * (image.size - extent)
        return left, top, left + extent[0], top + extent[1]


def _pair(size: Any) -> tuple[int, int]:
    if isinstance(size, Mapping):
        return size["width"], size["height"]
    return (size, size) if isinstance(size, int) else (size[0], size[1])
