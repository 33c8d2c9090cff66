"""A model before its input shapes are known."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from tilework.core.spec import Spec
from tilework.graph.state import Variable
from tilework.graph.value import Value

Trace = Callable[[Mapping[str, Value]], Mapping[str, Value]]


@dataclass(frozen=True)
class Blueprint:
    """`trace` builds the graph for one set of input shapes, so shape arithmetic folds as it goes.

    Quantized tensors are plain integer codes inside the graph; the specs say what they mean.
    """

    inputs: dict[str, Spec]
    outputs: dict[str, Spec]
    trace: Trace
    #: The hidden inputs that a trial met. A branch that it did not take may have more.
    variables: tuple[Variable, ...] = ()
    #: Further inputs, for which the file has values that a call may override.
    defaults: dict[str, Spec] = field(default_factory=dict)
