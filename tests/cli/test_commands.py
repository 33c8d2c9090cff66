"""Every command but `run` and `cache`, and the mistakes that they share."""

import json
import os
import re
import signal
import subprocess
import sys
import time

import numpy as np
import onnx
import pytest
from support import tflite_models as tfl
from support.commands import EXECUTABLE, execute, refusal, saved, tilework
from support.environment import open_device

import tilework as tw
from tilework.core.cache import CHOICE, Cache

COMMANDS = [
    "devices",
    "inspect",
    "run",
    "bench",
    "profile",
    "tune",
    "verify",
    "kernels",
    "report",
    "cache",
]


@pytest.fixture
def open_shaped(tmp_path):
    """A product whose row count is left open."""
    text = """<ir_version: 8, opset_import: ["": 17]>
        g (float[batch, rows, 2] x) => (float[batch, rows, 2] y) <float[2, 2] w = {1, 2, 3, 4}>
        { y = MatMul(x, w) }"""
    model = onnx.parser.parse_model(text)
    model.graph.node[0].name = "dense"
    onnx.save(model, tmp_path / "product.onnx")
    return tmp_path / "product.onnx"


def imports_of(*arguments):
    out, err = execute(sys.executable, "-X", "importtime", EXECUTABLE, *arguments)
    return out, set(re.findall(r"\| +(\w+)$", err, re.MULTILINE))


def test_help_lists_the_commands_and_loads_nothing_heavy():
    out, imported = imports_of("--help")
    assert all(f"\n  {command} " in out for command in COMMANDS)
    assert "click" in imported
    assert not imported & {"numpy", "PIL", "rich", "pyopencl"}
    assert re.fullmatch(r"tilework \d+\.\d+\S*\n", tilework("--version").out)


@pytest.mark.parametrize("command", ["inspect", "bench", "profile", "tune", "verify"])
def test_a_missing_model_is_named(command):
    assert "absent.onnx" in refusal(command, "absent.onnx")


def test_other_mistakes_get_one_line(classifier, photos, tmp_path):
    assert "absent.png" in refusal("run", classifier, photos, "absent.png")
    assert "absent.txt" in refusal("run", classifier, photos, "--labels", "absent.txt")
    assert "no photos" in refusal("run", classifier, tmp_path)
    assert "neither" in refusal("run", photos / "red.png", photos)
    assert "fp16" in refusal("bench", classifier, "--precision", "int4", status=2)
    assert "does not fit" in refusal("bench", classifier, "--shape", "1,9,9,3")
    assert "must look like" in refusal("bench", classifier, "--shape", "big")


def test_an_unknown_device_lists_those_that_exist(classifier, photos, device):
    assert device.id in refusal("run", classifier, photos, "--device", "abacus")


def test_devices():
    open_device(None)
    out, _ = tilework("devices")
    assert all(f"{found.id}  {found.name} ({found.kind})" in out for found in tw.devices())
    assert all(fact in out for fact in ("largest buffer", "family", "registers"))


def test_drivers_start_with_no_variables_set(tmp_path):
    open_device(None)
    variables = {"HOME": str(tmp_path)}
    out = subprocess.check_output([EXECUTABLE, "devices"], env=variables, text=True, timeout=600)
    assert "largest buffer" in out


def test_a_missing_driver_says_what_to_install(tmp_path):
    if not any(found.backend == "opencl" for found in tw.devices()):
        pytest.skip("the command fails when there is no device at all")
    out, _ = tilework("devices", __EGL_VENDOR_LIBRARY_DIRS=tmp_path)
    assert re.search(r"^gles: .*apt install libegl1", out, re.MULTILINE)


def test_inspect_opens_no_driver(classifier):
    out, imported = imports_of("inspect", classifier)
    assert re.search(r"input +image +uint8\[1, 8, 8, 3\] +scale 0.00392157, zero point 0", out)
    assert re.search(r"output +scores +float32\[1, 3\]", out)
    assert re.search(r"MEAN +1", out)
    assert not imported & {"pyopencl", "OpenGL"}


def test_inspect_counts_arithmetic_at_the_given_shape(open_shaped):
    out, _ = tilework("inspect", open_shaped, "--shape", "x=5,100000,2")
    assert "2.0 million multiply-adds" in out
    assert "16 B of weights; largest tensor 4 MB" in out


def test_inspect_lists_all_that_is_unsupported(tmp_path):
    x, y, z = tfl.given(np.zeros(3, "float32")), tfl.result(), tfl.result()
    graph = tfl.chain(tfl.Op("Levitate", [x], [y]), tfl.Op("Vanish", [y], [z]))
    out, _ = tilework("inspect", saved(tmp_path / "m.tflite", graph))
    assert re.search(r"unsupported .*Levitate.*Vanish", out)


def test_names_from_a_model_stay_text(tmp_path):
    name = '[red]"*/ {{ 名前 }}\n'
    x = tfl.given(np.zeros(3, "float32"), name=name)
    model = saved(tmp_path / "m.tflite", tfl.chain(tfl.Op("ADD", [x, x], [tfl.result()])))
    assert name.replace("\n", "\\n") in tilework("inspect", model).out


def test_bench(classifier, photos, device):
    options = "--runs", "7", "--device", device.id, "--json"
    (record,) = tilework("bench", classifier, photos / "red.png", *options).records
    assert (record["device"], record["runs"]) == (device.id, 7)
    assert 0 < record["median_ms"] <= record["p90_ms"] <= record["p99_ms"]
    assert record["runs_per_second"] > 0
    assert {"first_result_ms", "weight_bytes", "intermediate_bytes"} <= set(record)


def test_bench_says_what_shape_it_made_up(open_shaped):
    out, err = tilework("bench", open_shaped, "--runs", "2")
    assert "Using [1, 128, 2] for 'x'" in err
    for field in ("median", "tail", "throughput", "first result", "device memory"):
        assert f"\n{field}  " in out


def test_profile_and_its_trace(classifier, device, tmp_path):
    trace = tmp_path / "trace.json"
    out, _ = tilework("profile", classifier, "--device", device.id, "--trace", trace)
    header, *rows, total = out.splitlines()
    assert header.split() == ["ms", "share", "GB/s", "Gop/s", "device", "kernel", "layers"]
    assert f"in {len(rows)} steps on {device.id}" in total
    events = json.loads(trace.read_text())["traceEvents"]
    assert [event["name"] for event in events] == [row.split()[5] for row in rows]
    assert all(event["ph"] == "X" and event["ts"] >= 0 <= event["dur"] for event in events)


def choices_in(folder):
    return sum(held.entries for held in Cache(folder).holdings() if held.kind == CHOICE)


def test_tune(classifier, device, tmp_path):
    options = "--mode", "rapid", "--budget", "1", "--device", device.id
    out, err = tilework("tune", classifier, *options, TILEWORK_CACHE_DIR=tmp_path)
    assert re.search(r"^before +[\d.]+ ms\nafter +[\d.]+ ms$", out, re.MULTILINE)
    assert "Tuning" in err
    assert choices_in(tmp_path)


def test_tune_says_when_its_budget_was_too_short(classifier, own_cache):
    _, err = tilework("tune", classifier, "--budget", "0", "--device", open_device("opencl").id)
    assert "before a candidate was tried" in err


def test_ctrl_c_keeps_what_tuning_found(device, tmp_path):
    """Among so many candidates, one beats the default long before the search ends."""
    x, y = tfl.given(np.zeros((37, 29), "float32")), tfl.result()
    dense = tfl.Op("FULLY_CONNECTED", [x, np.ones((11, 29), "float32"), None], [y])
    mean = tfl.Op("MEAN", [y, [0]], [tfl.result()], tfl.options("Reducer"))
    model = saved(tmp_path / "m.tflite", tfl.chain(dense, mean))
    command = [EXECUTABLE, "tune", model, "--mode", "exhaustive", "--device", device.id]
    variables = os.environ | {"TILEWORK_CACHE_DIR": str(tmp_path)}
    with subprocess.Popen(command, env=variables, stderr=subprocess.PIPE, text=True) as process:
        while not (found := choices_in(tmp_path)) and process.poll() is None:
            time.sleep(0.05)
        process.send_signal(signal.SIGINT)
        err = process.stderr.read()
    assert process.returncode == 130
    assert err.endswith("What was found so far is kept.\n")
    assert choices_in(tmp_path) >= found > 0


def test_verify_prints_a_bug_report(classifier, device):
    out, _ = tilework("verify", classifier, "--device", device.id)
    assert device.name in out
    assert "steps match the reference" in out


def test_verify_fails_on_a_device_that_computes_wrongly(classifier, device):
    faulty = """
from tilework.cli import main
from tilework.runtime.status import Status
read = Status.read
def wrongly(self, copies):
    alarm = read(self, copies)
    for _, array in copies:
        if array.shape[-1:] == (3,) and array.size == 3:
            array += 1
    return alarm
Status.read = wrongly
main()
"""
    arguments = "verify", classifier, "--device", device.id
    out, _ = execute(sys.executable, "-c", faulty, *arguments, status=1)
    assert "DIFFERS" in out
    assert "The first layer that differs is" in out
