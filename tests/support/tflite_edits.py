"""One change to a generated TFLite file, and what Tilework and LiteRT make of it."""

from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property

import numpy as np
from ai_edge_litert import schema_py_generated as schema

import tilework as tw
from support.tflite_cases import Case
from support.tflite_models import packed
from support.tflite_oracle import assert_same, litert, run


class Effect(Enum):
    REFUSED = auto()
    CHANGED = auto()
    #: The result stays the same, in LiteRT too.
    HARMLESS = auto()
    #: LiteRT refuses the file, and Tilework gives the result that it gave without the change.
    OVERLOOKED = auto()


NOTICED = {Effect.REFUSED, Effect.CHANGED}


@dataclass(frozen=True)
class Sample:
    case: Case
    seed: int

    @cached_property
    def _file(self):
        return self.case.model(self.seed)

    @property
    def inputs(self):
        return self._file[1]

    @cached_property
    def results(self):
        return self.run(self.model())

    def model(self):
        """A fresh copy of the file, as objects that may be changed."""
        return schema.ModelT.InitFromPackedBuf(self._file[0], 0)

    def node(self, model):
        """The operator that the case is about."""
        code = getattr(schema.BuiltinOperator, self.case.op, schema.BuiltinOperator.CUSTOM)
        nodes = model.subgraphs[0].operators
        return next(n for n in nodes if model.operatorCodes[n.opcodeIndex].builtinCode == code)

    def run(self, model, device="reference"):
        with tw.load(packed(model), device=device) as loaded:
            return run(loaded, self.inputs)

    def effect(self, model, ask_litert=True):
        """Fails if both run the changed `model`, and their results differ."""
        try:
            got = self.run(model)
        except tw.Error:
            return Effect.REFUSED
        pairs = zip(got, self.results, strict=True)
        is_same = all(a.dtype == b.dtype and np.array_equal(a, b, True) for a, b in pairs)
        want = self._litert(model) if ask_litert else None
        if want is None:
            return Effect.OVERLOOKED if is_same else Effect.CHANGED
        assert_same(got, want, self.case.tolerance)
        return Effect.HARMLESS if is_same else Effect.CHANGED

    def _litert(self, model):
        try:
            return litert(packed(model), self.inputs, self.case.resolver)
        except (RuntimeError, ValueError):
            return None
