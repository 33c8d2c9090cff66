"""A small integer network with a known answer, for these tests and their child processes."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np

import tilework as tw

_rng = np.random.default_rng(0)
X = _rng.integers(0, 256, (37, 29), "uint8")
WEIGHTS = _rng.integers(-128, 128, (29, 11), "int8")
ANSWER = np.maximum(X.astype("int32") @ WEIGHTS, 0)


def network(x):
    scores = tw.relu(tw.matmul_integer(x, WEIGHTS))
    return scores, tw.sum(scores, 0)


def check(results, rows=None):
    scores, totals = map(np.asarray, results)
    assert np.array_equal(scores, ANSWER[:rows])
    assert np.array_equal(totals, ANSWER[:rows].sum(0))


def start(code, device, cache, prefix=()):
    """A process that runs `code` with this module's names, and with `model` on the device."""
    head = "from support.workload import *\nmodel = tw.compile(network)\n"
    variables = {"TILEWORK_DEVICE": device.id, "TILEWORK_CACHE_DIR": str(cache)}
    return subprocess.Popen(
        [*prefix, sys.executable, "-B", "-c", head + textwrap.dedent(code)],
        cwd=Path(__file__).parents[1],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, status=0):
    """What the process printed. It must be silent on standard error."""
    try:
        out, err = process.communicate(timeout=600)
    finally:
        process.kill()
    assert (process.returncode, err) == (status, ""), out + err
    return out
