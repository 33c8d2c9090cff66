"""The device's one queue, and what may be destroyed only once its work is done."""

import ctypes
import time
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from itertools import groupby
from typing import Any, TypeVar

from tilework.backends.vulkan import structures as s
from tilework.backends.vulkan.barriers import Accesses, Span, end
from tilework.backends.vulkan.calls import LOST, LostError, create, vk

_MOST_RUNNING, _RESET_TOGETHER, _KEPT_BATCHES = 64, 16, 128
# Ctrl-C is noticed between two waits.
_WAIT_NANOSECONDS = 100_000_000
# Being woken can take as long as a small model does.
_POLL_SECONDS = 0.005
_SIMULTANEOUS = ctypes.byref(s.CommandBufferBeginInfo(flags=4))

K = TypeVar("K")
V = TypeVar("V")
Disposal = Callable[[], object]
#: A command buffer, or the source and the target of a copy.
Work = int | tuple[Span, Span]


class _Batch:
    """What one submission hands over. The calls of a loop repeat it, and record no copy again."""

    def __init__(self, queue: "Queue", queued: Sequence[Work]) -> None:
        handles: list[int] = []
        self._copies: list[_Copies] = []
        for kind, works in groupby(queued, type):
            run: tuple[Any, ...] = tuple(works)
            if kind is not int:
                self._copies.append(_kept(queue.copies, run, partial(_Copies, queue)))
            handles += run if kind is int else [self._copies[-1].handle]
        buffers = s.array("p", *handles)
        info = s.SubmitInfo(commandBufferCount=len(handles), pCommandBuffers=buffers)
        self.info = ctypes.byref(info)


class _Copies:
    """A command buffer. Batches that differ only in their launches share it."""

    def __init__(self, queue: "Queue", copies: Sequence[tuple[Span, Span]]) -> None:
        self.handle = commands = queue.begin(self)
        accesses = Accesses(commands)
        for source, target in copies:
            accesses.add([source], target)
            region = s.array("q", source.offset, target.offset, source.nbytes)
            vk.CmdCopyBuffer(commands, source.buffer, target.buffer, 1, region)
        end(commands)


def _kept(made: dict[K, V], key: K, make: Callable[[K], V]) -> V:
    if key not in made:
        while len(made) >= _KEPT_BATCHES:
            del made[next(iter(made))]
        made[key] = make(key)
    return made[key]


class _Submission:
    """They are used over and over."""

    def __init__(self, device: int) -> None:
        self.fence = create(vk.CreateFence, device, s.FenceCreateInfo())
        self.fences = s.array("h", self.fence)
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
        info = s.CommandPoolCreateInfo(queueFamilyIndex=family)
        self._pool = create(vk.CreateCommandPool, device, info)
        #: What leaves with the next submission.
        self.queued: list[Work] = []
        self._batches: dict[tuple[Work, ...], _Batch] = {}
        self.copies: dict[tuple[tuple[Span, Span], ...], _Copies] = {}
        self._running: deque[_Submission] = deque()
        #: Those whose fences have yet to be reset, and those that are ready for use.
        self._done: list[_Submission] = []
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
        info = s.CommandBufferAllocateInfo(commandPool=self._pool, commandBufferCount=1)
        handles = s.array("p", None)
        vk.AllocateCommandBuffers(self.device, ctypes.byref(info), handles)
        self.dispose_of(owner, partial(vk.FreeCommandBuffers, self.device, self._pool, 1, handles))
        commands = int(handles[0])
        vk.BeginCommandBuffer(commands, _SIMULTANEOUS)
        return commands

    def add(self, *works: Work) -> None:
        if self._unsure or self._is_lost:
            self._settle()
        self.queued += works

    def submit(self) -> None:
        if self._unsure or self._is_lost:
            self._settle()
        if not (queued := tuple(self.queued)):
            return
        batch = self._batches.get(queued) or _kept(self._batches, queued, partial(_Batch, self))
        self._unsure = one = self._spare.pop() if self._spare else self._next_submission()
        self._noting_loss(vk.QueueSubmit, self._handle, 1, batch.info, one.fence)
        self._running.append(one)
        self.queued = []
        self._unsure = None
        while self._garbage:
            one.garbage.append(self._garbage.popleft())

    def is_idle(self) -> bool:
        """Disposes of what it can, too."""
        if self._unsure or self._is_lost:
            self._settle()
        while self._running and self._is_done(self._running[0]):
            self._retire()
        if self._running or self.queued:
            return False
        while self._garbage:
            self._garbage.popleft()()
        return True

    def finish(self) -> None:
        self.submit()
        if self._running:
            # Fences are signalled in order.
            self._wait_for(self._running[-1])
        while self._running:
            self._retire()
        while self._garbage:
            self._garbage.popleft()()

    def _next_submission(self) -> _Submission:
        """Fences are looked at and reset only now and then, so most submissions are one call."""
        if len(self._running) >= _MOST_RUNNING:
            self._wait_for(self._running[-_MOST_RUNNING])
        self.is_idle()
        if len(self._done) < _RESET_TOGETHER:
            return _Submission(self.device)
        done, self._done = self._done[:_RESET_TOGETHER], self._done[_RESET_TOGETHER:]
        vk.ResetFences(self.device, len(done), s.array("h", *[one.fence for one in done]))
        self._spare = done
        return done.pop()

    def _wait_for(self, one: _Submission) -> None:
        """Each try lets other threads run."""
        wait = partial(self._noting_loss, vk.WaitForFences, self.device, 1, one.fences, 1)
        awake_until = time.perf_counter() + _POLL_SECONDS * self._polls
        while wait(0 if time.perf_counter() < awake_until else _WAIT_NANOSECONDS):
            pass

    def _is_done(self, one: _Submission) -> bool:
        return not self._noting_loss(vk.GetFenceStatus, self.device, one.fence)

    def _retire(self) -> None:
        one = self._running.popleft()
        while one.garbage:
            one.garbage.pop()()
        self._done.append(one)

    def _settle(self) -> None:
        if self._is_lost:
            raise LostError(LOST)
        if self._unsure:
            self._noting_loss(vk.QueueWaitIdle, self._handle)
            if self._is_done(self._unsure):
                self.queued = []
            self._unsure = None

    def _noting_loss(self, function: Callable[..., int], *arguments: object) -> int:
        """A lost device may go on to report that its work is done."""
        try:
            return function(*arguments)
        except LostError:
            self._is_lost = True
            raise
