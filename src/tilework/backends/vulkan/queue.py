"""The device's one queue, and what may be destroyed only once its work is done."""

import ctypes
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.barriers import Accesses, Span, end
from tilework.backends.vulkan.calls import LOST, LostError, create, vk

_MOST_RUNNING = 64
# Ctrl-C is noticed between two waits.
_WAIT_NANOSECONDS = 100_000_000
# Being woken can take as long as a small model does.
_POLL_SECONDS = 0.005
_RESETTABLE = 2
_ONE_TIME, _SIMULTANEOUS = (ctypes.byref(s.CommandBufferBeginInfo(flags=x)) for x in (1, 4))

Disposal = Callable[[], object]


class Copy(NamedTuple):
    source: Span
    target: Span


class _Submission:
    """They are used over and over."""

    def __init__(self, device: int, commands: int) -> None:
        self.fence = create(vk.CreateFence, device, s.FenceCreateInfo())
        self.fences = s.array("h", self.fence)
        #: For the copies that come first.
        self.commands = commands
        self.info = s.SubmitInfo()
        #: What was let go before it was submitted.
        self.garbage: list[Disposal] = []


class Queue:
    """The caller holds the device, except for `dispose_of`.

    Every command buffer ends with a barrier, so each sees all that the earlier ones wrote.
    """

    def __init__(self, device: int, family: int, *, polls: bool = False) -> None:
        """If it `polls`, a wait starts without sleeping, which costs a core's power."""
        self._polls = polls
        self.device, handle = device, ctypes.c_void_p()
        vk.GetDeviceQueue(device, family, 0, ctypes.byref(handle))
        self._handle = handle.value
        info = s.CommandPoolCreateInfo(flags=_RESETTABLE, queueFamilyIndex=family)
        self._pool = create(vk.CreateCommandPool, device, info)
        self._copies: list[Copy] = []
        self._running: deque[_Submission] = deque()
        self._spare: list[_Submission] = []
        # Finalizers run in any thread and at any moment, so they only append here.
        self._garbage: deque[Disposal] = deque()
        #: One that an exception may have cut short, before or after the driver took it.
        self._unsure: _Submission | None = None
        self._is_lost = False

    def dispose_of(self, owner: object, disposal: Disposal) -> None:
        """Calls `disposal` once `owner` is gone, and all that was queued until then is done."""
        weakref.finalize(owner, self._garbage.append, disposal).atexit = False

    def begin(self, owner: object) -> int:
        """A command buffer that lasts as long as `owner`. It may be submitted while it runs."""
        commands = self._new_commands()
        handles = s.array("p", commands)
        self.dispose_of(owner, partial(vk.FreeCommandBuffers, self.device, self._pool, 1, handles))
        vk.BeginCommandBuffer(commands, _SIMULTANEOUS)
        return commands

    def copy(self, source: Span, target: Span) -> None:
        """It leaves with the next submission."""
        self._settle()
        self._copies.append(Copy(source, target))

    def submit(self, command_buffers: Sequence[int] = ()) -> None:
        self._settle()
        if len(self._running) >= _MOST_RUNNING:
            self._wait_for(self._running[0])
        self._retire()
        one = self._spare.pop() if self._spare else _Submission(self.device, self._new_commands())
        vk.ResetFences(self.device, 1, one.fences)
        if self._copies:
            self._record_copies(one.commands)
            command_buffers = [one.commands, *command_buffers]
        handles = s.array("p", *command_buffers)
        one.info.commandBufferCount = len(handles)
        one.info.pCommandBuffers = ctypes.addressof(handles)
        self._unsure = one
        self._noting_loss(vk.QueueSubmit, self._handle, 1, ctypes.byref(one.info), one.fence)
        self._running.append(one)
        self._copies = []
        self._unsure = None
        while self._garbage:
            one.garbage.append(self._garbage.popleft())

    def is_idle(self) -> bool:
        """Disposes of what it can, too."""
        self._settle()
        self._retire()
        if self._running or self._copies:
            return False
        while self._garbage:
            self._garbage.popleft()()
        return True

    def finish(self) -> None:
        self._settle()
        if self._copies:
            self.submit()
        while not self.is_idle():
            self._wait_for(self._running[-1])

    def _new_commands(self) -> int:
        info = s.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        handles = s.array("p", None)
        vk.AllocateCommandBuffers(self.device, ctypes.byref(info), handles)
        return int(handles[0])

    def _record_copies(self, commands: int) -> None:
        vk.BeginCommandBuffer(commands, _ONE_TIME)
        accesses = Accesses(commands)
        for source, target in self._copies:
            accesses.add([source], target)
            region = s.array("q", source.offset, target.offset, source.nbytes)
            vk.CmdCopyBuffer(commands, source.buffer, target.buffer, 1, region)
        end(commands)

    def _wait_for(self, one: _Submission) -> None:
        """Each try lets other threads run."""
        wait = partial(self._noting_loss, vk.WaitForFences, self.device, 1, one.fences, 1)
        awake_until = time.perf_counter() + _POLL_SECONDS * self._polls
        while wait(0 if time.perf_counter() < awake_until else _WAIT_NANOSECONDS):
            pass

    def _is_done(self, one: _Submission) -> bool:
        return not self._noting_loss(vk.GetFenceStatus, self.device, one.fence)

    def _retire(self) -> None:
        while self._running and self._is_done(self._running[0]):
            one = self._running.popleft()
            while one.garbage:
                one.garbage.pop()()
            self._spare.append(one)

    def _settle(self) -> None:
        if self._is_lost:
            raise LostError(LOST)
        if self._unsure:
            self._noting_loss(vk.QueueWaitIdle, self._handle)
            if self._is_done(self._unsure):
                self._copies = []
            self._unsure = None

    def _noting_loss(self, function: Callable[..., int], *arguments: object) -> int:
        """A lost device may go on to report that its work is done."""
        try:
            return function(*arguments)
        except LostError:
            self._is_lost = True
            raise
