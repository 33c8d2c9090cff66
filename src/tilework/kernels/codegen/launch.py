"""One launch of a generated kernel, as an operator."""

from dataclasses import dataclass

from tilework.core.kernel import KernelText
from tilework.core.spec import Form
from tilework.core.types import Array
from tilework.ops.base import Op


@dataclass(frozen=True, eq=False)
class Kernel(Op):
    """One launch. Its inputs are bound to its buffers in order, and then its output."""

    text: KernelText
    groups: int
    arguments: tuple[int, ...]
    form: Form
    #: An estimate from above, on a device that has a watchdog.
    operations: int | None = None

    @property
    def name(self) -> str:
        return self.text.name

    def infer(self, *inputs: Form) -> Form:
        return self.form

    def reference(self, *inputs: Array) -> Array:
        raise NotImplementedError("a launch is checked through the step that it belongs to")
