"""Colour conversion, area resizing, warps and crops, against OpenCV."""

import cv2
import numpy as np
import pytest
from support.environment import open_device

import tilework as tw

TILT = np.float32([[0.9, 0.3, -2.5], [-0.2, 1.2, 3.25], [0.004, -0.003, 1]])
BOXES = np.int32([[3, 2, 20, 15], [0, 0, 23, 17], [9, 5, 11, 6]])


def noise(*shape):
    return np.random.default_rng(0).integers(0, 256, shape, "uint8")


def on_host(array):
    return tw.tensor(array, device="reference")


def assert_within_a_level(got, want):
    want = np.asarray(want)
    assert (got.shape, got.dtype) == (want.shape, want.dtype)
    assert np.abs(got.numpy().astype(float) - want).max() <= 1


@pytest.mark.parametrize("format", ["nv12", "i420", "yuyv"])
# The larger is made in whole vectors of pixels on a CPU.
@pytest.mark.parametrize("size", [(6, 10), pytest.param((72, 168), marks=pytest.mark.slow)])
def test_yuv(device, format, size):
    frames = noise(2, *size, 2) if format == "yuyv" else noise(2, size[0] * 3 // 2, size[1])
    code = getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}")
    got = tw.yuv_to_rgb(tw.tensor(frames, device=device), format)
    assert_within_a_level(got, [cv2.cvtColor(frame, code) for frame in frames])


@pytest.mark.parametrize("full_range", [False, True])
@pytest.mark.parametrize(
    ("standard", "luma"), [("bt601", [0.299, 0.587, 0.114]), ("bt709", [0.2126, 0.7152, 0.0722])]
)
def test_yuv_undoes_each_standards_encoding(standard, luma, full_range):
    """OpenCV decodes frames by one standard only."""
    frame = np.repeat(noise(40, 25, 1, 4), 2, 2)
    frame[..., 0] = frame[..., 0].clip(16, None)
    differences = (np.eye(3) - luma)[[2, 0]] / (2 - 2 * np.take(luma, [[2], [0]]))
    scale, black = ([255] * 3, 0) if full_range else ([219, 224, 224], 16)
    units = (frame[..., [0, 1, 3]] - np.array([black, 128, 128])) / scale
    want = np.rint(255 * units @ np.linalg.inv([luma, *differences]).T).clip(0, 255)
    frame[..., 2] = frame[..., 0]
    packed = on_host(frame[:, :, 0].reshape(40, 50, 2))
    got = tw.yuv_to_rgb(packed, "yuyv", standard=standard, full_range=full_range)
    assert_within_a_level(got, np.uint8(want.reshape(40, 50, 3)))


def test_area(device):
    image = noise(1, 17, 23, 3)
    want = cv2.resize(image[0], (4, 7), interpolation=cv2.INTER_AREA)
    assert_within_a_level(tw.resize(tw.tensor(image, device=device), (7, 4), mode="area"), [want])


@pytest.mark.parametrize("size", [(6, 8), (18, 5), (1, 1), (17, 23), (25, 31), (36, 48)])
def test_area_at_other_ratios(size):
    image = noise(18, 24, 3)
    got = tw.resize(on_host(image.transpose(2, 0, 1)[None]), size, mode="area", layout="NCHW")
    want = cv2.resize(image, size[::-1], interpolation=cv2.INTER_AREA)
    assert_within_a_level(got, [want.transpose(2, 0, 1)])


def test_warps(device):
    image = noise(17, 23, 3)
    x = tw.tensor(image[None], device=device)
    got = tw.warp_affine(x, TILT[:2], (19, 21), fill=np.uint8([9, 99, 199]))
    want = cv2.warpAffine(image, TILT[:2], (21, 19), borderValue=(9, 99, 199))
    assert_within_a_level(got, [want])
    assert (tw.warp_affine(x, 0 * TILT[:2], (19, 21), fill=np.uint8([7] * 3)).numpy() == 7).all()
    got = tw.warp_perspective(x, TILT, (19, 21), border="edge")
    want = cv2.warpPerspective(image, TILT, (21, 19), borderMode=cv2.BORDER_REPLICATE)
    assert_within_a_level(got, [want])


@pytest.mark.parametrize(("images", "matrices"), [(1, 2), (2, 1), (2, 2)])
@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_batches_of_inverse_warps(images, matrices, dtype):
    x, stack = noise(images, 17, 23, 4).astype(dtype), np.stack([TILT, TILT @ TILT])[:matrices]
    options = {"flags": cv2.INTER_LINEAR | cv2.WARP_INVERSE_MAP, "borderValue": (50,) * 4}
    pairs = [(x[n % images], stack[n % matrices]) for n in range(2)]
    want = [cv2.warpPerspective(*pair, (9, 9), **options) for pair in pairs]
    assert_within_a_level(tw.warp_perspective(on_host(x), stack, 9, inverse=True, fill=50), want)


@pytest.mark.parametrize("dtype", ["uint8", "float32"])
def test_crops(device, dtype):
    images, which = noise(2, 17, 23, 3).astype(dtype), [1, 0, 1]
    got = tw.crop_and_resize(tw.tensor(images, device=device), BOXES, (7, 9), batch_indices=which)
    crops = (images[n, b:d, a:c] for n, (a, b, c, d) in zip(which, BOXES, strict=True))
    assert_within_a_level(got, [cv2.resize(crop, (9, 7)) for crop in crops])


@pytest.mark.slow
@pytest.mark.parametrize("border", ["constant", "edge"])
def test_large_warps_are_one_step_after_the_inversion(device, border):
    images, stack = noise(2, 100, 128, 3), np.stack([TILT, TILT @ TILT])
    warp = tw.compile(lambda x, m: tw.warp_perspective(x, m, 164, border=border), device=device)
    mode = cv2.BORDER_REPLICATE if border == "edge" else cv2.BORDER_CONSTANT
    pairs = zip(images, stack, strict=True)
    want = [cv2.warpPerspective(*pair, (164, 164), borderMode=mode) for pair in pairs]
    assert_within_a_level(on_host(warp(images, stack)), want)
    assert len(warp.profile({"x": images, "m": stack})) == 2


@pytest.mark.slow
def test_large_crops_of_constant_boxes_need_no_tables(device):
    images, which = noise(2, 17, 23, 3), [1, 0, 1]
    crop = tw.compile(
        lambda x: tw.crop_and_resize(x, BOXES, 90, batch_indices=which), device=device
    )
    crops = (images[n, b:d, a:c] for n, (a, b, c, d) in zip(which, BOXES, strict=True))
    assert_within_a_level(on_host(crop(images)), [cv2.resize(x, (90, 90)) for x in crops])
    assert len(crop.profile({"x": images})) == 1
    assert crop.memory({"x": images}).weights < 4096


@pytest.mark.slow
def test_images_and_boxes_of_changing_sizes(device):
    for count, height in ((2, 17), (3, 19), (2, 22)):
        image = noise(height, height + 6, 3)
        x = tw.tensor(image[None], device=device)
        want = cv2.warpAffine(image, TILT[:2], (21, 19))
        assert_within_a_level(tw.warp_affine(x, TILT[:2], (19, 21)), [want])
        crops = [cv2.resize(image[b:d, a:c], (9, 9)) for a, b, c, d in BOXES[:count]]
        assert_within_a_level(tw.crop_and_resize(x, BOXES[:count], 9), crops)


def test_crops_beyond_the_image_and_none():
    image = noise(17, 23, 3)
    got = tw.crop_and_resize(on_host(image[None]), [[-4, -4, 27, 21]], 12)
    padded = np.pad(image, ((4, 4), (4, 4), (0, 0)), "edge")
    assert_within_a_level(got, [cv2.resize(padded, (12, 12))])
    assert tw.crop_and_resize(on_host(image[None]), BOXES[:0], 5).shape == (0, 5, 5, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda x: tw.yuv_to_rgb(x, "nv21"), "format"),
        (lambda x: tw.yuv_to_rgb(x, "nv12"), "even"),
        (lambda x: tw.yuv_to_rgb(x, "yuyv"), "even"),
        (lambda x: tw.yuv_to_rgb(x / 2, "nv12"), "uint8"),
        (lambda x: tw.warp_affine(x, TILT, 4), "matrix"),
        (lambda x: tw.warp_affine(x, TILT[:2], 4, fill=[1, 2]), "fill"),
        (lambda x: tw.warp_affine(x, TILT[:2], 4, fill=300), "fill"),
        (lambda x: tw.warp_perspective(x, np.stack([TILT] * 3), 4), "3 matrices"),
        (lambda x: tw.crop_and_resize(x, BOXES, 4), "batch_indices"),
        (lambda x: tw.crop_and_resize(x, BOXES, 4, batch_indices=[0, 1, 2]), "range"),
        (lambda x: tw.crop_and_resize(x[:1], BOXES[0], 4), "boxes"),
        (lambda x: tw.resize(x, 2, mode="area", antialias=True), "antialias"),
    ],
)
def test_bad_arguments(call, cause):
    with pytest.raises(tw.InputError, match=cause):
        call(on_host(noise(2, 4, 4, 3)))


def test_a_second_camera_keeps_the_kernel_that_goes_by_pixels():
    device = open_device("opencl")
    if not device.capabilities.walks_memory:
        pytest.skip("a GPU goes by pixels only in large frames")
    with tw.compile(lambda x: tw.yuv_to_rgb(x, "nv12"), device=device) as model:
        fixed, opened = (model.profile({"x": noise(*size)}) for size in ((120, 96), (144, 130)))
    assert [step.kernel for step in opened] == [step.kernel for step in fixed]


def assert_each_size_matches(device, function, oracle, frames, most_plans):
    with tw.compile(function, device=device) as model:
        for x in frames:
            assert_within_a_level(on_host(model(x)), oracle(x))
        assert model.stats().plans <= most_plans


@pytest.mark.slow
@pytest.mark.parametrize("format", ["nv12", "i420", "yuyv"])
def test_cameras_of_several_sizes(device, format):
    sizes = (48, 64), (72, 168), (30, 50), (8, 18), (4, 16), (6, 14), (2, 6)
    frames = [noise(h, w, 2) if format == "yuyv" else noise(h * 3 // 2, w) for h, w in sizes]
    code = getattr(cv2, f"COLOR_YUV2RGB_{format.upper()}")
    ours, theirs = lambda x: tw.yuv_to_rgb(x, format), lambda x: cv2.cvtColor(x, code)
    assert_each_size_matches(device, ours, theirs, frames, 5)


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "flag"), [("linear", cv2.INTER_LINEAR), ("area", cv2.INTER_AREA)])
def test_photos_of_several_sizes(device, mode, flag):
    sizes = (30, 40), (90, 70), (41, 24), (25, 13), (20, 25), (33, 48), (99, 49), (64, 128)
    assert_each_size_matches(
        device,
        lambda x: tw.resize(x, (20, 12), mode=mode),
        lambda x: [cv2.resize(x[0], (12, 20), interpolation=flag)],
        [noise(1, *size, 3) for size in sizes],
        6,
    )
