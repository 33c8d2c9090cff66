"""Exports today's architectures from PyTorch to ONNX, with random weights.

It needs torch, transformers, onnx and onnxruntime, and not Tilework.
"""

import argparse
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import torch.nn.functional as F
import transformers
from onnxruntime import quantization
from torch import nn

_GROUPS = 32


class _Block(nn.Module):
    def __init__(self, inputs, outputs, embedding):
        super().__init__()
        self.first = _normed_convolution(inputs, outputs)
        self.time = nn.Linear(embedding, outputs)
        self.second = _normed_convolution(outputs, outputs)
        self.skip = nn.Conv2d(inputs, outputs, 1) if inputs != outputs else nn.Identity()

    def forward(self, x, time):
        return self.skip(x) + self.second(self.first(x) + self.time(time)[:, :, None, None])


class _Attention(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.norm = nn.GroupNorm(_GROUPS, channels)
        self.dense = nn.ModuleList(nn.Linear(channels, channels) for _ in range(4))

    def forward(self, x):
        tokens = self.norm(x).flatten(2).transpose(1, 2)
        heads = (dense(tokens).unflatten(-1, (4, -1)).transpose(1, 2) for dense in self.dense[:3])
        mixed = F.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2)
        return x + self.dense[3](mixed).transpose(1, 2).reshape(x.shape)


class _UNet(nn.Module):
    """As diffusion models have it: group norms, SiLU, a time embedding, and attention below."""

    def __init__(self, widths=(64, 128, 256), embedding=256):
        super().__init__()
        self.time = nn.Sequential(
            nn.Linear(64, embedding), nn.SiLU(), nn.Linear(embedding, embedding), nn.SiLU()
        )
        self.stem = nn.Conv2d(4, widths[0], 3, padding=1)
        self.down, self.up = (
            nn.ModuleList(_Block(*pair, embedding) for pair in zip(inputs, widths, strict=True))
            for inputs in (
                (widths[0], *widths[:-1]),
                np.add(widths, (*widths[1:], widths[-1])).tolist(),
            )
        )
        self.halve = nn.ModuleList(nn.Conv2d(n, n, 3, 2, 1) for n in widths[:-1])
        self.attention = _Attention(widths[-1])
        self.middle = _Block(widths[-1], widths[-1], embedding)
        self.head = _normed_convolution(widths[0], 4)

    def forward(self, x, step):
        phases = step[:, None] * torch.exp(torch.arange(32) * -0.25)
        time, x, skips = self.time(torch.cat([phases.sin(), phases.cos()], 1)), self.stem(x), []
        for block, halve in zip(self.down, [*self.halve, self.attention], strict=True):
            skips.append(block(x, time))
            x = halve(skips[-1])
        x = self.middle(x, time)
        for block in reversed(self.up):
            x = block(torch.cat([x, skips.pop()], 1), time)
            x = F.interpolate(x, scale_factor=2.0) if skips else x
        return self.head(x)


def _normed_convolution(inputs, outputs):
    norm = nn.GroupNorm(_GROUPS, inputs)
    return nn.Sequential(norm, nn.SiLU(), nn.Conv2d(inputs, outputs, 3, padding=1))


class _Fields(nn.Module):
    """A model of Transformers that gives some fields of its result."""

    def __init__(self, model, *fields):
        super().__init__()
        self.model, self.fields = model, fields

    def forward(self, x):
        result = self.model(x)
        return tuple(result[field] for field in self.fields)


def export(model, inputs, path):
    # Exporters drop or merge the biases and scales that are still all zeros or ones.
    for name, weights in model.state_dict().items():
        if weights.is_floating_point() and (weights == weights.flatten()[0]).all():
            weights += (0.1 if "var" in name else 0.02) * torch.rand_like(weights)
    torch.onnx.export(model.eval(), inputs, path, opset_version=17, dynamo=False)


def unet(path):
    export(_UNet(), (torch.randn(1, 4, 64, 64), torch.ones(1)), path)


def vit_float16(path, layers=12):
    config = transformers.ViTConfig(num_hidden_layers=layers, num_labels=1000)
    model = _Fields(transformers.ViTForImageClassification(config), "logits")
    export(model.half(), (torch.randn(1, 3, 224, 224).half(),), path)


def dinov2_qdq(path, layers=12):
    config = transformers.Dinov2Config(
        hidden_size=384, num_attention_heads=6, num_hidden_layers=layers
    )
    model = _Fields(transformers.Dinov2Model(config), "last_hidden_state")
    with tempfile.TemporaryDirectory() as folder:
        export(model, (torch.randn(1, 3, 224, 224),), floats := f"{folder}/floats.onnx")
        name = onnx.load(floats).graph.input[0].name
        feeds = ({name: torch.randn(1, 3, 224, 224).numpy()} for _ in range(2))

        class Samples(quantization.CalibrationDataReader):
            def get_next(self):
                return next(feeds, None)

        quantization.quantize_static(floats, path, Samples(), quantization.QuantFormat.QDQ)


def rt_detr(path, layers=3):
    backbone = transformers.RTDetrResNetConfig(
        depths=[2, 2, 2, 2],
        hidden_sizes=[64, 128, 256, 512],
        layer_type="basic",
        out_indices=[2, 3, 4],
    )
    config = transformers.RTDetrConfig(
        backbone_config=backbone,
        encoder_in_channels=[128, 256, 512],
        hidden_expansion=0.5,
        decoder_layers=layers,
        num_labels=80,
        freeze_backbone_batch_norms=False,
    )
    model = transformers.RTDetrForObjectDetection(config)
    # The initial weights fade the image away, and the queries would be chosen among ties.
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.Linear):
            nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 1
    image = torch.randn(1, 3, 640, 640)
    with torch.no_grad():
        model.train()(image)
    export(_Fields(model, "logits", "pred_boxes"), (image,), path)


if __name__ == "__main__":
    networks = {build.__name__: build for build in (unet, vit_float16, dinov2_qdq, rt_detr)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("network", choices=networks)
    parser.add_argument("path", type=Path)
    options = parser.parse_args()
    torch.manual_seed(0)
    networks[options.network](str(options.path))
