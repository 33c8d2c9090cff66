"""`tilework devices`."""

from tilework.backends import discovery
from tilework.backends.device import Driver
from tilework.cli.output import show, show_fields
from tilework.core.errors import DeviceError


def list_devices() -> None:
    drivers = discovery.devices()
    for driver in drivers:
        show(f"{driver.id}  {driver.name} ({driver.kind})")
        show_fields({f"  {name}": value for name, value in facts_of(driver).items()})
    for backend, problem in discovery.problems().items():
        show(f"{backend}: {problem}")
    if not drivers:
        raise DeviceError("no usable device was found")


def facts_of(driver: Driver) -> dict[str, object]:
    can = driver.capabilities
    matrices = [f"cooperative {x.operands} matrices" for x in can.matrix_shapes]
    speed = "fast" if can.fast_local_memory else "no faster than global memory"
    halves = f"{can.half_rate} times the rate of floats"
    return {
        "driver": driver.driver_version,
        "family": driver.family if driver.kind == "gpu" else "none: it is a CPU",
        "compute units": f"{can.compute_units}, with vectors of {can.vector_lanes} floats",
        "largest group": f"{can.max_group_size} work-items",
        "sub-group": f"{can.subgroup_size} work-items" if can.subgroup_size else "not used",
        "registers": f"{can.registers} for a work-item",
        "half arithmetic": halves if "half" in can.features else "not used",
        "local memory": f"{can.local_memory_bytes >> 10} KiB, {speed}",
        "largest buffer": f"{can.max_buffer_bytes >> 20} MiB",
        "buffers in a launch": can.max_buffers,
        "features": ", ".join(sorted({*can.features, *["int64"] * can.int64, *matrices})) or "none",
    }
