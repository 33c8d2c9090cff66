"""Convolutions, pools and resizes with drawn attributes, against ONNX Runtime."""

import math
from fractions import Fraction

import numpy as np
import pytest
from onnx import helper
from support.onnx_draws import Draw, sweep
from support.onnx_models import model_of, one_node, run


def window(draw, rank, *, dilated=True):
    """Attributes, and an image that they fit."""
    size = draw.ints(rank, 1, 4)
    attributes = {"kernel_shape": size, "strides": draw.ints(rank, 1, 3)}
    # ONNX Runtime has no SAME with a dilation, and goes wrong where a stride exceeds the window.
    if draw.int(0, 2) == 0:
        attributes["auto_pad"] = draw.pick("SAME_UPPER", "SAME_LOWER", "VALID")
        attributes["strides"] = list(map(min, size, attributes["strides"]))
    else:
        attributes["pads"] = [draw.int(0, cells - 1) for cells in size * 2]
        attributes["dilations"] = draw.ints(rank, 1, 2) if dilated else None
    return attributes, draw.ints(rank, 7, 11)


def conv(draw):
    attributes, image = window(draw, draw.pick(1, 2, 2, 3))
    groups, depth, filters = draw.pick(1, 1, 2, 5), draw.pick(1, 3, 4), draw.pick(1, 2, 5)
    x = draw.floats(draw.int(1, 2), groups * depth, *image)
    w = draw.floats(groups * filters, depth, *attributes["kernel_shape"])
    bias = draw.maybe(draw.floats(groups * filters))
    return one_node("Conv", x, w, bias, fed=draw.pick(1, 3), group=groups, **attributes)


def conv_transpose(draw):
    attributes, image = window(draw, draw.pick(1, 2, 2, 3))
    if "pads" in attributes:
        attributes["output_padding"] = [draw.int(0, step - 1) for step in attributes["strides"]]
    groups, depth, filters = draw.pick(1, 1, 3), draw.pick(1, 3, 4), draw.pick(1, 2, 5)
    x = draw.floats(draw.int(1, 2), groups * depth, *image)
    w = draw.floats(groups * depth, filters, *attributes["kernel_shape"])
    bias = draw.maybe(draw.floats(groups * filters))
    return one_node("ConvTranspose", x, w, bias, fed=draw.pick(1, 3), group=groups, **attributes)


def pool(draw, operator, **others):
    attributes, image = window(draw, draw.pick(1, 2, 2, 3))
    attributes["ceil_mode"] = draw.flag() if "pads" in attributes else 0
    return one_node(operator, draw.floats(2, draw.int(1, 5), *image) - 2, **attributes, **others)


def max_pool(draw):
    return pool(draw, "MaxPool", outputs=draw.int(1, 2), storage_order=draw.flag())


def average_pool(draw):
    return pool(draw, "AveragePool", count_include_pad=draw.flag())


def lp_pool(draw):
    return pool(draw, "LpPool", p=draw.int(1, 3))


def pad_before_a_window(draw):
    operator = draw.pick("MaxPool", "AveragePool", "Conv")
    attributes, image = window(draw, 2, dilated=False)
    inputs = {"x": draw.floats(1, 3, *image) - 3}
    constants = {
        "pads": np.array([0, 0, *draw.ints(2, -1, 2), 0, 0, *draw.ints(2, -1, 2)]),
        "fill": np.array(draw.pick(0, 0, 1.5), np.float32),
        "w": draw.floats(4, 3, *attributes["kernel_shape"]),
    }
    mode = draw.pick("constant", "constant", "edge", "reflect", "wrap")
    nodes = [
        helper.make_node("Pad", ["x", "pads", "fill"], ["p"], mode=mode),
        helper.make_node(operator, ["p", "w"][: 1 + (operator == "Conv")], ["y"], **attributes),
    ]
    return model_of(nodes, inputs, constants=constants), inputs


def resize(draw):
    x = draw.floats(2, 3, *draw.ints(2, 3, 9))
    mode = draw.pick("nearest", "linear", "cubic")
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": draw.pick(
            "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "asymmetric"
        ),
        "nearest_mode": draw.pick("floor", "ceil", "round_prefer_floor", "round_prefer_ceil"),
        "exclude_outside": draw.flag() if mode == "cubic" else 0,
    }
    # With these scales a float32 coordinate is exact, and ONNX Runtime breaks ties properly.
    if mode == "nearest" or draw.flag():
        scales = np.array([1, 1, draw.pick(0.5, 2, 4), draw.pick(0.5, 1, 2)], np.float32)
        return one_node("Resize", x, None, scales, **attributes)
    if draw.flag():
        attributes["coordinate_transformation_mode"] = "align_corners"
    sizes = np.array([2, 3, *draw.ints(2, 2, 14)])
    return one_node("Resize", x, None, None, sizes, fed=draw.int(1, 2), **attributes)


def old_resize(draw):
    x, mode = draw.floats(1, 2, *draw.ints(2, 4, 9)), draw.pick("nearest", "linear")
    opset = draw.pick(7, 9, 10)
    scales = [1.0, 1.0, draw.pick(1.5, 2.0, 3.0), draw.pick(0.5, 0.7) if opset == 10 else 2.5]
    if opset == 7:
        return one_node("Upsample", x, version=7, mode=mode, scales=scales)
    operator = "Upsample" if opset == 9 else "Resize"
    return one_node(operator, x, np.array(scales, np.float32), version=opset, mode=mode)


def grid_sample(draw):
    return one_node(
        *("GridSample", draw.floats(2, 3, 5, 6), draw.floats(2, 4, 3, 2)),
        fed=2,
        align_corners=draw.flag(),
        mode=draw.pick("nearest", "linear"),
        padding_mode=draw.pick("zeros", "border", "reflection"),
    )


def regions(draw):
    x, low = draw.floats(2, 3, 9, 12), np.abs(draw.floats(4, 2)) * 5
    boxes, images = np.hstack([low, low + np.abs(draw.floats(4, 2)) * 9]), draw.indices(0, 1, 4)
    scale = draw.pick(0.5, 1.0)
    if draw.flag():
        rois = np.column_stack([images, boxes]).astype(np.float32)
        return one_node("MaxRoiPool", x, rois, fed=2, pooled_shape=[2, 4], spatial_scale=scale)
    return one_node(
        *("RoiAlign", x, boxes, images),
        fed=3,
        output_height=2,
        output_width=3,
        sampling_ratio=draw.int(0, 2),
        spatial_scale=scale,
    )


test_on_the_reference, test_on_a_device, test_at_length = sweep(
    *(conv, conv_transpose, max_pool, average_pool, lp_pool, pad_before_a_window),
    *(resize, old_resize, grid_sample, regions),
)

HALF = Fraction(1, 2)
COORDINATES = {
    "half_pixel": lambda i, old, new: (i + HALF) * old / new - HALF,
    "asymmetric": lambda i, old, new: Fraction(i * old, new),
    "align_corners": lambda i, old, new: Fraction(i * (old - 1), new - 1),
    "tf_half_pixel_for_nn": lambda i, old, new: (i + HALF) * old / new,
}
ROUNDINGS = {
    "floor": math.floor,
    "ceil": math.ceil,
    "round_prefer_floor": lambda place: math.ceil(place - HALF),
    "round_prefer_ceil": lambda place: math.floor(place + HALF),
}


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("mode", COORDINATES)
def test_a_nearest_resize_breaks_ties_as_exact_arithmetic_does(mode, rounding):
    draw = Draw(0)
    for old, new in [(20, 6), (9, 3), (14, 98), *(draw.ints(2, 2, 60) for _ in range(12))]:
        x = np.arange(old, dtype=np.int32)
        want = [ROUNDINGS[rounding](COORDINATES[mode](i, old, new)) for i in range(new)]
        for target in ([np.float32([new / old])], [None, [new]]):
            attributes = {"coordinate_transformation_mode": mode, "nearest_mode": rounding}
            (got,) = run(*one_node("Resize", x, None, *target, version=11, **attributes))
            np.testing.assert_array_equal(got, np.clip(want, 0, old - 1))


def test_a_cubic_resize_of_bytes_rounds_and_saturates(device):
    x = np.array([0, 0, 255, 255, 0, 255], np.uint8)
    (real,) = run(*one_node("Resize", x.astype(np.float32), None, None, [17], mode="cubic"))
    (got,) = run(*one_node("Resize", x, None, None, [17], mode="cubic"), device)
    assert real.min() < 0 and real.max() > 255
    assert np.abs(got - real.clip(0, 255)).max() <= 0.501
