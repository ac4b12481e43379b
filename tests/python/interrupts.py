"""Ctrl-C at every point of a call in turn, and a server that stops answering."""

import contextlib
import gc
import inspect
import itertools
import os
import signal
import sys
import warnings

LOCKS_IN_PYTHON = ("/grpc/", "/concurrent/futures/")


def interrupted_everywhere(call, every=1):
    """Makes the call again and again, each time interrupted later. Yields after each interrupt.

    Python handles a signal when a function is entered, or has returned. The last call runs to its
    end. On the way, this checks that the main thread enters no library that an interrupt can hang.
    """
    for point in itertools.count(1, every):
        left, depth, entered = point, 0, set()

        def interrupt(frame, event, _):
            nonlocal left, depth
            depth += (event == "call") - (event == "return")
            entered.add(frame.f_code.co_filename)  # noqa: B023
            # The first frame is the test's own, and Python swallows what a finalizer raises.
            code = frame.f_code
            may_finalize = code.co_name == "__del__" or code.co_flags & inspect.CO_GENERATOR
            if depth > 1 and event != "c_call" and not may_finalize and (left := left - 1) == 0:
                raise KeyboardInterrupt

        gc.disable()  # It would run other tests' finalizers here.
        with warnings.catch_warnings(), contextlib.suppress(KeyboardInterrupt):
            warnings.filterwarnings("ignore", "coroutine .* was never awaited")
            try:
                sys.setprofile(interrupt)
                call()
            finally:
                sys.setprofile(None)
                gc.enable()
        locking = [x for x in entered if any(folder in x for folder in LOCKS_IN_PYTHON)]
        assert not locking, locking
        if left > 0:
            assert point > 1
            return
        yield


@contextlib.contextmanager
def frozen(process):
    process.send_signal(signal.SIGSTOP)
    try:
        os.waitid(os.P_PID, process.pid, os.WSTOPPED)  # For all its threads.
        yield
    finally:
        process.send_signal(signal.SIGCONT)
