"""What a call returns, and the order in which a group's collective calls run."""

import threading
import time
from collections import deque
from collections.abc import Callable
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from ._native import Request
from ._tensors import Staging

Call = Callable[[], None]


class Work(dist.Work):
    """A call that has ended. The subclasses are for those that have not."""

    error: BaseException | None = None
    is_done = True
    source: int | None = None

    def __init__(self, tensors: list[Tensor]) -> None:
        dist.Work.__init__(self)
        self.tensors = tensors

    def finish(self, seconds: float | None) -> None:
        """Waits for the end, at most that long."""

    def when_done(self, callback: Call) -> None:
        callback()

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_done:
            self.finish(timeout.total_seconds() if timeout else None)
            if not self.is_done:
                raise dist.DistBackendError(f"the wait timed out after {timeout}; the call goes on")
        if self.error:
            raise self.error
        return True

    def get_future(self) -> torch.futures.Future[list[Tensor]]:
        # An error must be raised by a callback. One given to `set_exception` is only a value to C++, which crashes DDP.
        ended: torch.futures.Future[None] = torch.futures.Future()
        future = ended.then(lambda _: self.result())
        self.when_done(lambda: ended.set_result(None))
        return future

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def is_completed(self) -> bool:
        return self.is_done

    def is_success(self) -> bool:
        return self.is_completed() and self.error is None

    def exception(self) -> BaseException | None:
        return self.error

    def synchronize(self) -> None:
        self.wait()

    def source_rank(self) -> int | None:
        self.wait()
        return self.source

    _source_rank = source_rank


class Transfer(Work):
    """A send or a receive."""

    def __init__(self, tensors: list[Tensor], request: Request, staging: Staging) -> None:
        super().__init__(tensors)
        self.request, self.staging, self.is_done, self.lock = request, staging, False, threading.Lock()

    def finish(self, seconds: float | None) -> None:
        began = time.monotonic()
        if not self.lock.acquire(timeout=-1 if seconds is None else seconds):
            return
        try:
            while seconds is not None and not self.request.test():
                if (waited := time.monotonic() - began) >= seconds:
                    return
                time.sleep(min(waited / 10, 0.01))
            if not self.is_done:
                self.end()
        finally:
            self.lock.release()

    def end(self) -> None:
        try:
            self.source = self.request.wait()
            self.staging.finish()
        except BaseException as error:
            self.error = error
        self.is_done = True

    def is_completed(self) -> bool:
        if not self.is_done:
            self.finish(0)
        return self.is_done

    def when_done(self, callback: Call) -> None:
        def watch() -> None:
            self.finish(None)
            callback()

        threading.Thread(target=watch, daemon=True).start()


class Queued(Work):
    """A collective call that runs in the background, or on the thread that waits for it first."""

    def __init__(self, tensors: list[Tensor], call: Call, queue: "Queue") -> None:
        super().__init__(tensors)
        self.call: Call | None = call
        self.queue, self.is_done, self.ended = queue, False, threading.Event()
        self.callbacks: deque[Call] = deque()

    def finish(self, seconds: float | None) -> None:
        if seconds is None:
            self.queue.run_until(self)
        self.ended.wait(seconds)

    def when_done(self, callback: Call) -> None:
        self.callbacks.append(callback)
        if self.is_done:
            self.call_back()

    def call_back(self) -> None:
        while True:
            try:
                callback = self.callbacks.popleft()
            except IndexError:
                return
            callback()


class Queue:
    """Runs a group's collective calls one at a time, in the order in which they were made."""

    def __init__(self, on_refusal: Call) -> None:
        self.on_refusal = on_refusal
        self.reset()

    def reset(self) -> None:
        self.works: deque[Queued] = deque()
        # A future's callback may make calls, and wait for them.
        self.turn, self.has_work = threading.RLock(), threading.Event()
        self.thread: threading.Thread | None = None
        self.is_closed = False

    def run(self, call: Call) -> None:
        with self.turn:
            while self.works:
                self.run_first()
            self.attempt(call)

    def submit(self, tensors: list[Tensor], call: Call) -> Queued:
        work = Queued(tensors, call, self)
        self.works.append(work)
        if self.thread is None:
            self.thread = threading.Thread(target=self.serve, name="dist-torch", daemon=True)
            self.thread.start()
        self.has_work.set()
        return work

    def run_until(self, work: Queued) -> None:
        """Spares a call that is waited for at once the two handovers between threads."""
        if self.turn.acquire(blocking=False):
            try:
                while not work.is_done and self.works:
                    self.run_first()
            finally:
                self.turn.release()

    def close(self) -> None:
        self.run(lambda: None)
        self.is_closed = True
        self.has_work.set()
        if self.thread and self.thread is not threading.current_thread():
            self.thread.join()

    def serve(self) -> None:
        while self.has_work.wait() and not self.is_closed:
            self.has_work.clear()
            while self.works:
                with self.turn:
                    if self.works:
                        self.run_first()
            if self.is_closed:
                return

    def run_first(self) -> None:
        work = self.works.popleft()
        try:
            self.attempt(work.call or self.on_refusal)
        except BaseException as error:
            work.error = error
        work.call, work.is_done = None, True
        work.ended.set()
        work.call_back()
        if isinstance(work.error, KeyboardInterrupt | SystemExit) and threading.current_thread() is not self.thread:
            raise work.error

    def attempt(self, call: Call) -> None:
        try:
            call()
        except BaseException as error:
            # The native side has counted a call that it has failed itself.
            if not isinstance(error, dist.DistBackendError):
                self.on_refusal()
            raise
