"""`tilework report`."""

import getpass
import platform
import re
from pathlib import Path

import numpy as np
import pytest
from support.commands import tilework

import tilework as tw
from tilework.cli.report import command
from tilework.cli.report.networks import networks
from tilework.cli.report.page import Section, page

# It is run at the start of each process that the command starts. The devices are NumPy's.
DEVICES = """
import os, signal, sys, time
from tilework.backends import discovery
from tilework.cli.report import networks
from tilework.runtime import devices, reference

class Device(devices.ReferenceDevice):
    def __init__(self, name, kind="gpu"):
        self.id, self.name, self.kind = name, name, kind

listed = [Device(name) for name in os.environ["PLAYED"].split()] + [Device("llvmpipe", "cpu")]
discovery.devices = lambda backends: listed if backends == ["vulkan"] else []
discovery.problems = lambda backends: {"gles": "no driver"} if backends == ["gles"] else {}
discovery.find_device = Device
first = networks.networks()[0]
networks.networks = lambda: [first._replace(x=first.x[:2])]
wanted, run, runs = sys.orig_argv[-1], reference.ReferencePlan.run, []

def faulty(*arguments):
    runs.append(None)
    if len(runs) > 1 and wanted == "crashes":
        print("last words", flush=True)
        os.kill(os.getpid(), signal.SIGKILL)
    if len(runs) > 1 and wanted == "hangs":
        time.sleep(600)
    if len(runs) == 2 and wanted == "raises":
        raise RuntimeError(f"cannot open {os.path.expanduser('~')}/x")
    return [x * float("nan") if len(runs) == 2 and wanted == "errs" else x for x in run(*arguments)]

reference.ReferencePlan.run = faulty
"""


@pytest.fixture
def played(monkeypatch, tmp_path, cli):
    def report(names, status):
        (tmp_path / "sitecustomize.py").write_text(DEVICES)
        monkeypatch.syspath_prepend(tmp_path)
        monkeypatch.setenv("PLAYED", names)
        monkeypatch.delenv("TILEWORK_DEVICE")
        cli("report", status=status)
        text = (tmp_path / "tilework-report.md").read_text("utf-8")
        return text, dict(re.findall(r"^\| (\w+)[^|]* \| ([\w ]+) \|$", text, re.M))

    return report


def test_each_network_is_the_same_in_plain_numpy():
    for network in networks():
        got, want = network.plain(network.x), tw.compile(network.function, device="reference")
        assert got.dtype == np.float32
        assert np.linalg.norm(got - want(network.x)) < 1e-5 * np.linalg.norm(got)
        if network.quantized:
            codes = tw.compile(network.quantized, device="reference")(network.x)
            real = (codes.astype(np.float32) + 20) / 32
            assert codes.dtype == np.int8 and len(np.unique(codes)) > 100
            assert np.linalg.norm(real - got) < 0.3 * np.linalg.norm(got)


@pytest.mark.slow
def test_a_real_device_passes(device, tmp_path, own_cache):
    path = tmp_path / "page.md"
    tilework("report", "--device", device.id, "--output", path)
    text = path.read_text("utf-8")
    assert len(re.findall(r"\| (fp32|fp16|int8) \| passed \|", text)) == 7
    assert "| int8 | passed | 0 |" in text and "| registers |" in text
    assert list(tmp_path.iterdir()) == [path]


def test_devices_that_fail_are_named_and_the_others_go_on(played):
    text, verdicts = played("crashes errs raises works", status=1)
    assert [verdicts[x] for x in ("crashes", "errs", "raises")] == ["FAILED"] * 3
    assert [verdicts[x] for x in ("works", "llvmpipe", "gles")] == ["passed", *["not tested"] * 2]
    assert "status -9. last words" in text and "differs from the reference" in text
    assert "RuntimeError: cannot open (path)" in text


@pytest.mark.slow
def test_a_device_that_hangs_is_stopped(played, monkeypatch):
    monkeypatch.setattr(command, "_MOST_SECONDS", 20)
    text, verdicts = played("hangs works", status=1)
    assert (verdicts["hangs"], verdicts["works"]) == ("FAILED", "passed")
    assert "stopped after" in text and "did not finish" in text


def test_a_driver_s_text_is_no_markup_and_names_nobody(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "ada")
    monkeypatch.setattr(platform, "node", lambda: "engine.example.org")
    monkeypatch.setattr(platform, "release", lambda: "6.1-engine")
    monkeypatch.setenv("HOME", "/home/Ada Lovelace")
    name = "GPU/PCIe | <b>[x](y)\x1b[2J\n# title"
    error = rf"ada@engine: {Path.home()}/k.cl, C:\Users\Lovelace\k.cl, adapter"
    section = Section("", device={"id": "gles:0", "name": name, "kind": "gpu"}, failures=[error])
    text = page([section], {})
    assert not re.search(r"\bada\b|engine|Lovelace|\x1b|<b>|\n# title|[^\\]\[x", text)
    assert r"GPU/PCIe \| " in text and "adapter" in text


def test_mistakes_leave_no_page(refused, tmp_path):
    (tmp_path / "notes.md").write_text("mine")
    assert "--force" in refused("report", "--output", "notes.md")
    assert ".md" in refused("report", "--output", "page.json")
    assert "no folder" in refused("report", "--output", "absent/page.md")
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


@pytest.mark.slow
def test_an_unknown_device_is_a_mistake_and_a_page_is_replaced(cli, one_device, tmp_path):
    assert "no device matches" in cli("report", "--device", "gles:99", status=1).err
    assert not list(tmp_path.iterdir())
    (path := tmp_path / "tilework-report.md").write_text(page([], {}), "utf-8")
    assert "passed" in cli("report").out and "NumPy reference (cpu) | passed" in path.read_text()
