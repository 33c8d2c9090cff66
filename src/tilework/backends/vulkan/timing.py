"""Timing launches, by the device's clock where it has one."""

import time
from collections.abc import Sequence
from functools import partial
from itertools import pairwise

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.calls import create, vk
from tilework.backends.vulkan.launches import Context, VulkanLaunch, recorded
from tilework.backends.vulkan.physical import PhysicalDevice

_TIMESTAMPS = 2
_WIDE_AND_AWAITED = 0x1 | 0x2


class _Clock:
    def __init__(self, context: Context, count: int) -> None:
        device = context.queue.device
        info = s.QueryPoolCreateInfo(queryType=_TIMESTAMPS, queryCount=count)
        self.pool = create(vk.CreateQueryPool, device, info)
        context.queue.dispose_of(self, partial(vk.DestroyQueryPool, device, self.pool, None))


def time_by_timestamps(
    context: Context, physical: PhysicalDevice, launches: Sequence[VulkanLaunch]
) -> list[float]:
    count, queue = len(launches) + 1, context.queue
    clock, ticks = _Clock(context, count), s.array("q", *[0] * count)
    commands = recorded(context, launches, clock.pool)
    queue.add(commands.handle)
    queue.finish()
    vk.GetQueryPoolResults(
        queue.device, clock.pool, 0, count, 8 * count, ticks, 8, _WIDE_AND_AWAITED
    )
    seconds, cycle = physical.limits.timestampPeriod * 1e-9, 1 << physical.timestamp_bits
    # A launch may be shorter than a tick.
    return [max((stop - start) % cycle, 1) * seconds for start, stop in pairwise(ticks)]


def time_by_waiting(context: Context, launches: Sequence[VulkanLaunch]) -> list[float]:
    seconds = []
    for launch in launches:
        commands = recorded(context, [launch])
        context.queue.finish()
        start = time.perf_counter()
        context.queue.add(commands.handle)
        context.queue.finish()
        seconds.append(time.perf_counter() - start)
    return seconds
