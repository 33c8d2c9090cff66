"""Random graphs give the reference's answers: once lowered, and on devices with any schedules."""

import pytest
from support.drivers import held
from support.environment import EXHAUSTIVE, open_device
from support.generated import check_limits
from support.random_graphs import RandomGraph, check_answers

from tilework.core.capabilities import Capabilities
from tilework.graph.evaluate import evaluate
from tilework.graph.fused import Fused
from tilework.graph.passes import lower
from tilework.graph.passes.regions import MAX_SOURCES, sources_of
from tilework.kernels.catalogue import family_of
from tilework.runtime.executable import Executable
from tilework.runtime.planning import assemble
from tilework.runtime.routines import Routine, RoutineCache, compile_routines, programs_of
from tilework.runtime.workspace import Workspace

slow = pytest.mark.slow
# Compiling takes the time, so devices share out the seeds. PoCL, which plays Mali, is slowest.
CPU_SHARES = {
    "opencl:0": slice(6),
    "opencl:1": slice(6, 10),
    "gles:0": slice(10, 20),
    "vulkan:0": slice(20, None),
}
PROFILE_SHARES = {
    "mali-g52 opencl": slice(8),
    "gles minimum": slice(8, 34),
    "staging": slice(34, None),
}


def steps_of(lowered):
    return [node for node in lowered.graph.nodes() if isinstance(node.op, Fused)]


def check_lowering(seed):
    case, device = RandomGraph(seed), Capabilities(int64=True, max_buffers=4 if seed % 4 else 8)
    lowered = lower(case.graph, device, case.precision)
    check_answers(case, evaluate(lowered.graph.outputs, case.feeds))
    for step in steps_of(lowered):
        leaves = (x for node in step.op.nodes for x in node.inputs if not x.inputs or x.is_constant)
        if len(sources_of(leaves)) > MAX_SOURCES:
            family = family_of(step.op, device)
            check_limits(Routine(step, family, family.default()))


def check_on(device, seed):
    """An odd seed takes schedules at random, as tuning on some other device might."""
    case = RandomGraph(seed)
    lowered = lower(case.graph, device.capabilities, case.precision)
    routines = RoutineCache(device.capabilities).routines(steps_of(lowered))
    if seed % 2:
        routines = [Routine(x.step, x.family, case.pick(x.family.choices())) for x in routines]
    with held(device):
        assert not any(failures := compile_routines(device, routines)), failures
        plan = Executable(
            Workspace(device),
            assemble(lowered, routines, device.capabilities),
            programs_of(routines),
        )
    check_answers(case, plan.run(list(case.feeds.values()), (), False))


def for_seeds(check, seeds):
    for seed in seeds:
        try:
            check(seed)
        except Exception as error:
            raise AssertionError(f"the graph of seed {seed} fails") from error


@pytest.mark.parametrize("seeds", [range(200), pytest.param(range(200, 5000), marks=slow)])
def test_lowering_keeps_the_answer(seeds):
    for_seeds(check_lowering, seeds)


def test_a_few_graphs(device):
    for_seeds(lambda seed: check_on(device, seed), range(6))


def share(seeds, shares, name):
    return seeds if EXHAUSTIVE else seeds[shares.get(name, slice(None))]


@slow
@pytest.mark.parametrize("first", range(6, 306, 30))
def test_many_graphs(any_device, first):
    name = any_device.id if any_device.kind == "cpu" else None
    seeds = share(range(first, first + 30), CPU_SHARES, name)
    for_seeds(lambda seed: check_on(any_device, seed), seeds)


@slow
@pytest.mark.parametrize("profile", PROFILE_SHARES)
def test_graphs_within_the_limits_of_other_gpus(profile):
    seeds = share(range(400, 460), PROFILE_SHARES, profile)
    for_seeds(lambda seed: check_on(open_device(profile), seed), seeds)
