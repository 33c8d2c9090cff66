"""A device that is not there. Its plans are made as for a real one, and NumPy runs their graphs."""

from __future__ import annotations

from collections.abc import Sequence

from tilework.backends.device import Device
from tilework.core.capabilities import Capabilities
from tilework.core.kernel import Dialect, KernelSource
from tilework.core.types import Array
from tilework.graph.graph import Graph
from tilework.runtime.reference import ReferencePlan
from tilework.runtime.resident import Data, Resident, form_of, on_host
from tilework.runtime.routines import Routine, source_of


class StandIn(Device):
    """It keeps the sources that a driver would have been asked to compile."""

    backend, kind = "none", "gpu"
    #: No tuned choice is stored under it.
    identity = ""

    def __init__(self, name: str, capabilities: Capabilities, dialect: Dialect) -> None:
        self.id = self.name = name
        self.capabilities, self._dialect = capabilities, dialect
        #: In the order of their first use.
        self.sources: dict[KernelSource, None] = {}

    def finish(self) -> None:
        """Nothing is ever queued."""

    def accepted(self, routines: list[Routine]) -> list[Routine]:
        texts = (call.kernel.text for routine in routines for call in routine.calls)
        self.sources.update({source_of(self._dialect, text): None for text in texts})
        return routines


class StandInPlan(ReferencePlan):
    """Takes an executable's place, for the answers that a call's later stages depend on."""

    def __init__(self, graph: Graph, device: StandIn, origin: object) -> None:
        """`origin` marks its results, as a workspace's does."""
        super().__init__(graph)
        self._device, self._origin = device, origin

    def run(
        self, inputs: Sequence[Data], sizes: Sequence[int], resident: bool, **_: object
    ) -> list[Data]:
        results = super().run(inputs, sizes, False)
        if not resident:
            return results
        return [_Bytes(self._device, form_of(x), on_host(x), origin=self._origin) for x in results]


class _Bytes(Resident):
    """Like a device's memory, it may be read as another type: a cache is copied as words."""

    def download(self) -> Array:
        memory: Array = self.memory  # type: ignore[assignment]
        return memory.reshape(-1).view(self.form.dtype).reshape(self.shape).copy()
