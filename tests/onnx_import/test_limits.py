"""A small file cannot ask for unbounded time or memory."""

import itertools
import subprocess
import sys

import numpy as np
import pytest
from onnx import helper, numpy_helper
from support.onnx_models import model_of, one_node, parsed

import tilework as tw

X = np.float32([1, 2])
slow = pytest.mark.slow


def loop(arguments, condition):
    return parsed(f"""g (float[2] x) => (float[2] y) <bool yes = {{1}}, int64 many = {{{2**62}}}> {{
        y = Loop ({arguments}, x) <
            body = b (int64 i, bool going, float[2] old) => (bool more, float[2] new) {{
                new = Abs (old)
                total = ReduceSum <keepdims = 0> (new)
                more = {condition}
            }}>
    }}""")


def functions(bodies):
    header = '<domain: "my", opset_import: ["": 21, "my": 1]>'
    listed = "".join(f"{header} F{i} (a) => (c) {{ {body} }}" for i, body in enumerate(bodies))
    return parsed(f"g (float[2] x) => (float[2] y) {{ y = my.F0 (x) }} {listed}")


def chain(operator, count, first="x", copies=1, constants=None, **attributes):
    names = [first, *map(str, range(count - 1)), "y"]
    pairs = itertools.pairwise(names)
    nodes = [helper.make_node(operator, [old] * copies, [new], **attributes) for old, new in pairs]
    return model_of(nodes, {"x": X}, constants=constants)


def many(operator, *operands, **attributes):
    constants = {f"c{i}": np.asarray(operand) for i, operand in enumerate(operands)}
    names = [f"y{i}" for i in range(100)]
    nodes = [helper.make_node(operator, constants, [name], **attributes) for name in names]
    return model_of(nodes, {"x": X}, names, constants)


def sparse():
    parts = (numpy_helper.from_array(array, "s") for array in (X[:1], np.int64([0])))
    return many("Constant", sparse_value=helper.make_sparse_tensor(*parts, [2**30]))


BEYOND = {
    "elements": lambda: one_node("Expand", X, [2**20, 2**20, 2])[0],
    "rank": lambda: one_node("Reshape", X, [2, *[1] * 40])[0],
    "padding": lambda: one_node("Pad", X, [0, 2**30], mode="edge")[0],
    "resize": lambda: one_node("Resize", X, None, None, [2**30], mode="cubic")[0],
    "folded size": lambda: one_node("ConstantOfShape", [2**20, 2**20], fed=0)[0],
    "doubling": lambda: chain("Concat", 40, "c", 2, {"c": X}, axis=0),
    "ranges": lambda: many("Range", 0, 2**25, 1),
    "sparse": sparse,
    "trips": lambda: loop("many, ", "Identity (going)"),
    "recursion": lambda: functions(["c = my.F0 (a)"]),
    "nesting": lambda: functions([*(f"c = my.F{i + 1} (a)" for i in range(40)), "c = Neg (a)"]),
    "calls that double": lambda: functions(
        [*(f"b = my.F{i + 1} (a) c = my.F{i + 1} (b)" for i in range(25)), "c = Neg (a)"]
    ),
}
SLOWLY_BEYOND = {
    "layers": lambda: chain("Neg", 100_001),
    "endless loop": lambda: loop(", yes", "Identity (going)"),
    "endless for this input": lambda: loop("many, yes", "Cast <to = 9> (total)"),
}


@pytest.mark.parametrize("name", BEYOND)
def test_a_model_beyond_a_limit_is_refused_at_load(name):
    with pytest.raises(tw.UnsupportedError, match="limit"):
        tw.load(BEYOND[name]().SerializeToString(), device="reference")


RUN_AND_REPORT = """
import time
import sys, numpy as np, tilework as tw
try:
    print(tw.load(sys.stdin.buffer.read(), device=sys.argv[1])(np.float32([1, 2])))
except tw.Error as error:
    print(type(error).__name__)
# Unlike ru_maxrss, this peak is not inherited from the parent.
print(open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
print(time.process_time())
"""


def run_apart(model, device):
    """What the model gives, in a process of its own that must stay under 2 GB and 30 s of CPU."""
    command = [sys.executable, "-c", RUN_AND_REPORT, device.id]
    data = model.SerializeToString()
    done = subprocess.run(command, input=data, capture_output=True, timeout=300, check=True)
    result, kilobytes, seconds = done.stdout.decode().split()
    assert int(kilobytes) < 2**21 and float(seconds) < 30
    return result


@slow
@pytest.mark.parametrize("name", BEYOND | SLOWLY_BEYOND)
def test_a_refusal_takes_little_memory(device, name):
    assert run_apart((BEYOND | SLOWLY_BEYOND)[name](), device) == "UnsupportedError"


@slow
def test_a_huge_constant_is_not_folded_on_the_host(device):
    model = parsed("""g (float[2] x) => (float y) <int64[2] shape = {16384, 16384}> {
        zeros = ConstantOfShape (shape)
        ones = Exp (zeros)
        y = ReduceMax <keepdims = 0> (ones)
    }""")
    assert run_apart(model, device) == "1.0"
