"""transformers' processors for the models that see, without torchvision.

Two families have no image processor on Pillow. Theirs run here with Pillow's scaling in place of torchvision's.
"""

import importlib
import sys
from unittest import mock

import numpy as np
import torch
import transformers
from PIL import Image
from transformers import image_processing_backends
from transformers.image_processing_backends import PilBackend

_PROCESSORS = {
    "idefics3": "idefics3.Idefics3Processor",
    "qwen3_vl": "qwen3_vl.Qwen3VLProcessor",
    "qwen3_5": "qwen3_vl.Qwen3VLProcessor",
    "qwen4_exp": "qwen3_vl.Qwen3VLProcessor",
    "gemma3": "gemma3.Gemma3Processor",
    "gemma4": "gemma4.Gemma4Processor",
    "gemma4_unified": "gemma4_unified.Gemma4UnifiedProcessor",
    "mistral3": "pixtral.PixtralProcessor",
    "lfm2_vl": "lfm2_vl.Lfm2VlProcessor",
}


def _resize(pixels, size, interpolation, **_):
    if pixels.ndim == 4:
        return torch.stack([_resize(one, size, interpolation) for one in pixels])
    scaled = Image.fromarray(pixels.permute(1, 2, 0).numpy()).resize(tuple(size[::-1]), interpolation)
    return torch.from_numpy(np.array(scaled)).permute(2, 0, 1)


class _TensorBackend(PilBackend):
    def process_image(self, *arguments, **options):
        return torch.from_numpy(super().process_image(*arguments, **options).copy())

    def resize(self, image, size, resample=None, **_):
        return _resize(image, (size.height, size.width), resample)

    def rescale_and_normalize(self, images, do_rescale, factor, do_normalize, mean, deviation):
        images = images * (factor if do_rescale else 1.0)
        by_colour = [torch.tensor(values)[:, None, None] for values in (mean, deviation)]
        return (images - by_colour[0]) / by_colour[1] if do_normalize else images


def _import(module):
    """Imports a module of transformers, with a stand-in for torchvision while that lasts."""
    names = ["torchvision", "torchvision.transforms", "torchvision.transforms.v2"]
    functional = mock.Mock(resize=_resize, InterpolationMode=int)
    sys.modules.update(dict.fromkeys(names, mock.Mock(functional=functional)))
    try:
        with mock.patch.object(image_processing_backends, "TorchvisionBackend", _TensorBackend):
            return importlib.import_module(f"transformers.models.{module}")
    finally:
        for name in names:
            del sys.modules[name]


def image_processor(family, settings):
    module, _, name = family.image_processor.rpartition(".")
    return getattr(_import(module), name)(**settings)


def processor(family, tokenizer, settings, config):
    """`config` is the model's, and `settings` are those of the image processor."""
    package, name = _PROCESSORS[family.wrapper].split(".")
    kind = getattr(_import(f"{package}.processing_{package}"), name)
    vision = config.vision_config
    arguments = {"image_processor": image_processor(family, settings), "tokenizer": tokenizer}
    if package == "idefics3":
        arguments["image_seq_len"] = (vision.image_size // vision.patch_size // config.scale_factor) ** 2
    elif package == "gemma3":
        arguments["image_seq_length"] = config.mm_tokens_per_image
    elif package == "pixtral":
        arguments |= {"patch_size": vision.patch_size, "spatial_merge_size": config.spatial_merge_size}
    elif package.startswith("gemma4"):
        arguments |= {"feature_extractor": None, "video_processor": None}
    with mock.patch.object(transformers.ProcessorMixin, "check_argument_for_proper_class"):
        return kind(**arguments, chat_template=tokenizer.chat_template)
