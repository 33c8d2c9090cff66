"""ResNet-50 written with Tilework's operators, with the weights of microsoft/resnet-50."""

import json
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download
from PIL import Image, ImageOps
from safetensors.numpy import load_file

import tilework as tw

REPOSITORY = "microsoft/resnet-50"
BLOCKS = (3, 4, 6, 3)
SIDE, BORDER = 224, 16
MEAN = 255 * np.array([0.485, 0.456, 0.406])
STD = 255 * np.array([0.229, 0.224, 0.225])


def load_labels():
    names = json.loads(Path(hf_hub_download(REPOSITORY, "config.json")).read_bytes())["id2label"]
    return [names[str(index)] for index in range(len(names))]


def load_resnet50(device=None, precision="fp32"):
    """A model from RGB bytes, `[batch, 224, 224, 3]`, to the probabilities of 1,000 classes."""
    weights = load_file(hf_hub_download(REPOSITORY, "model.safetensors"))

    def conv(x, name, stride=1):
        filters = weights[f"{name}.convolution.weight"].transpose(0, 2, 3, 1)
        y = tw.conv2d(x, filters, stride=stride, padding=filters.shape[1] // 2)
        parts = ("weight", "bias", "running_mean", "running_var")
        return tw.batch_normalization(y, *(weights[f"{name}.normalization.{p}"] for p in parts))

    def bottleneck(x, name, stride):
        y = tw.relu(conv(x, f"{name}.layer.0"))
        y = tw.relu(conv(y, f"{name}.layer.1", stride))
        y = conv(y, f"{name}.layer.2")
        return tw.relu(y + (x if x.shape == y.shape else conv(x, f"{name}.shortcut", stride)))

    def resnet50(pixels):
        x = tw.relu(conv((pixels - MEAN) / STD, "resnet.embedder.embedder", stride=2))
        x = tw.max_pool(x, 3, stride=2, padding=1)
        for stage, count in enumerate(BLOCKS):
            for block in range(count):
                stride = 2 if stage > 0 and block == 0 else 1
                x = bottleneck(x, f"resnet.encoder.stages.{stage}.layers.{block}", stride)
        head = weights["classifier.1.weight"], weights["classifier.1.bias"]
        return tw.softmax(tw.fully_connected(tw.mean(x, (1, 2)), *head))

    return tw.compile(resnet50, device=device, precision=precision)


def pixels_of(photo):
    """The centre of a Pillow image, cropped as the model's publisher does, as a batch of one."""
    upright = ImageOps.exif_transpose(photo).convert("RGB")
    square = ImageOps.fit(upright, (SIDE + 2 * BORDER,) * 2, Image.Resampling.BICUBIC)
    return np.asarray(ImageOps.crop(square, BORDER))[None]
