"""torchvision's and Transformers' networks with random weights, in fp16, beside PyTorch.

Tilework is untuned, and both sides' tensors stay on the GPU.
"""

import io
import re
from collections import Counter
from functools import partial

import torch
import torch_peer
import torchvision.models as vision
import transformers
from harness import check, empty_cache, faster, in_turns
from torch.fx.experimental.optimization import fuse

import tilework as tw

_CALLS = 10
# Batch norm over random weights magnifies rounding, in PyTorch too.
_TOLERANCE, _WITH_BATCH_NORM = 2e-2, 0.1


class _HiddenState(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, x):
        return self.model(x).last_hidden_state


def _convnext():
    """Its blocks start out scaled by 1e-6, which would hide them from the check."""
    return vision.convnext_tiny(layer_scale=0.1)


def _vit():
    """Its head starts out as zeros."""
    model = vision.vit_b_16()
    model.heads.head.reset_parameters()
    return model


def _bert():
    return _HiddenState(transformers.BertModel(transformers.BertConfig(), add_pooling_layer=False))


def _whisper():
    config = transformers.WhisperConfig(
        d_model=512, encoder_layers=6, encoder_attention_heads=8, encoder_ffn_dim=2048
    )
    return _HiddenState(transformers.models.whisper.modeling_whisper.WhisperEncoder(config))


def _images(batch):
    return torch.randn(batch, 3, 224, 224)


#: Each network's builder, its input for a batch, and its larger batch.
NETWORKS = {
    "ResNet-50": (vision.resnet50, _images, 32),
    "MobileNetV2": (vision.mobilenet_v2, _images, 32),
    "ConvNeXt-T": (_convnext, _images, 32),
    "BERT-base, 128 tokens": (_bert, lambda batch: torch.randint(30522, (batch, 128)), 32),
    "ViT-B/16": (_vit, _images, 32),
    "Whisper-base's encoder": (_whisper, lambda batch: torch.randn(batch, 80, 3000), 8),
}


def architectures(options):
    for name, (build, draw, large) in NETWORKS.items():
        cases = {n: case for n in (1, large) if options.only in (case := f"{name}, batch {n}")}
        if not cases:
            continue
        torch.manual_seed(0)
        module, tolerance = _for_inference(build().cuda(), draw(16).cuda())
        for batch, case in cases.items():
            target = 1.0 if batch == 1 else 0.8
            yield _beside(case, module, draw(batch).cuda(), tolerance, target, options)


def _for_inference(module, sample):
    """Batch norm gets real statistics, or the activations would vanish, and is then folded."""
    norms = [x for x in module.eval().modules() if isinstance(x, torch.nn.BatchNorm2d)]
    if not norms:
        return module, _TOLERANCE
    for norm in norms:
        norm.train().momentum = None
    with torch.no_grad():
        module(sample)
    return fuse(module.eval()), _WITH_BATCH_NORM


def _beside(case, module, x, tolerance, target, options):
    with torch.no_grad():
        want = module(x).cpu().numpy()
    file = io.BytesIO()
    # With gradients enabled, `MultiheadAttention` avoids an operator that ONNX lacks.
    torch.onnx.export(module, (x,), file, opset_version=17, dynamo=False)
    peers = {}
    for name, forward, source in torch_peer.in_halves(module, x):
        graph, result = torch_peer.captured(forward, source)
        graph.replay()
        check(result.cpu().numpy(), want, tolerance)
        peers[name] = partial(lambda graph, *alive: graph.replay(), graph, forward, source, result)

    vulkan = tw.tensor(0.0, device="vulkan").device

    def finish():
        options.device.finish()
        vulkan.finish()
        torch.cuda.synchronize()

    def loaded(device):
        model = tw.load(file.getvalue(), device=device, precision="fp16")
        resident = tw.tensor(x.cpu().numpy(), device=device)
        check(model(resident).numpy(), want, tolerance)
        if options.profile:
            _print_shares(case, model.profile(dict.fromkeys(model.inputs, resident)))
        return partial(model, resident)

    with empty_cache():
        runs = {"ours": loaded(options.device), **peers, "vulkan": loaded(vulkan)}
        seconds = in_turns(list(runs.values()), 0.3, finish=finish, calls=_CALLS)
    times = dict(zip(runs, seconds, strict=True))
    best = min(times[name] for name in peers)
    return faster(case, times.pop("ours"), "PyTorch, faster CUDA graph", best, target, **times)


def _print_shares(case, steps):
    """A kind of kernel is its name without its tile."""
    seconds, counts = Counter(), Counter()
    for step in steps:
        kind = re.sub(r"_x?\d[^+]*", "", step.kernel)
        seconds[kind] += step.seconds
        counts[kind] += 1
    print(f"{case}: {1e3 * seconds.total():.3g} ms in {len(steps)} steps")
    for kind, taken in seconds.most_common():
        print(f"  {taken / seconds.total():4.0%} {1e3 * taken:7.3f} ms {counts[kind]:4} x {kind}")
