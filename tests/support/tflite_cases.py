"""Seeded one-operator models. The `tflite_cases_*` modules hold a generator for each operator."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from ai_edge_litert.interpreter import OpResolverType

import tilework as tw
from support.tflite_models import Graph, Op, chain, constant, file_of, given, result
from support.tflite_oracle import assert_same, litert, run

CODES = "int8 uint8"
CASES = []


@dataclass(frozen=True)
class Case:
    op: str
    dtype: str
    generate: Callable
    tolerance: float = 1e-5
    resolver: OpResolverType = OpResolverType.BUILTIN_REF

    def __str__(self):
        return f"{self.op}-{self.dtype}-{self.generate.__name__}"

    def model(self, seed):
        """A file, and its inputs."""
        rng = np.random.default_rng([seed, zlib.crc32(str(self).encode())])
        made = self.generate(Draw(self.op, self.dtype, rng))
        graphs = [chain(made)] if isinstance(made, Op) else made
        graphs = [graphs] if isinstance(graphs, Graph) else graphs
        return file_of(*graphs), [tensor.data for tensor in graphs[0].inputs]

    def check(self, device, seed):
        data, inputs = self.model(seed)
        want = litert(data, inputs, self.resolver)
        with tw.load(data, device=device) as model:
            assert_same(run(model, inputs), want, self.tolerance)


def case(ops, dtypes="float32", **settings):
    def register(generate):
        CASES.extend(
            Case(op, t, generate, **settings) for op in ops.split() for t in dtypes.split()
        )
        return generate

    return register


@dataclass
class Draw:
    """Random tensors and options for one operator on one type."""

    op: str
    dtype: str
    rng: np.random.Generator

    @property
    def is_coded(self):
        return self.dtype in CODES.split()

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def flag(self):
        return self.pick(False, True)

    def size(self, lowest=1, highest=5):
        return int(self.rng.integers(lowest, highest + 1))

    def shape(self, lowest=1, highest=4):
        return tuple(self.size() for _ in range(self.size(lowest, highest)))

    def axis(self, rank):
        return self.size(-rank, rank - 1)

    def scale(self):
        return np.float32(self.rng.uniform(0.01, 0.08))

    def zero(self):
        return np.iinfo(self.dtype).min + self.size(40, 215)

    def array(self, shape, dtype=None):
        dtype = np.dtype(dtype or self.dtype)
        if dtype.kind == "c":
            return (self.array(shape, "float32") + 1j * self.array(shape, "float32")).astype(dtype)
        if dtype.kind == "f":
            return np.array(self.rng.normal(0, 2, shape), dtype)
        if dtype.kind == "b":
            return np.array(self.rng.random(shape) < 0.5)
        ends = np.iinfo(dtype)
        return self.rng.integers(max(ends.min, -1000), min(ends.max, 1000), shape, dtype, True)

    def tensor(self, array, like=None):
        """An input, quantized at random or `like` another."""
        if like is not None:
            return given(array, like.scale, like.zero)
        return given(array, self.scale(), self.zero()) if self.is_coded else given(array)

    def input(self, shape, like=None):
        return self.tensor(self.array(shape), like)

    def every_code(self):
        """All 256 codes, or as many other values."""
        if not self.is_coded:
            return self.input((256,))
        return self.tensor((np.arange(256) + np.iinfo(self.dtype).min).astype(self.dtype))

    def floats(self, *shape, spread=0.25):
        return constant(self.array(shape, "float32") * np.float32(spread))

    def output(self, scale, ratio=1.0):
        """For a result in steps of `scale`, of which about `ratio` should make one code.

        Half of the time the factor is nearly a simple fraction. Many results then lie next to a
        tie, where the precision that the factor was worked out in decides the code.
        """
        if not self.is_coded:
            return result(self.dtype)
        factor = self.pick(self.rng.uniform(0.4, 2.5), self.pick(0.75, 0.625, 1.5, 0.7, 5 / 6))
        return result(self.dtype, np.float32(float(scale) / (factor * ratio)), self.zero())

    def activation(self):
        return {"fused_activation_function": self.pick(0, 0, 1, 2, 3)}

    def node(self, inputs, outputs, options=None, **more):
        outputs = outputs if isinstance(outputs, list) else [outputs]
        return Op(self.op, inputs, outputs, options, **more)
