"""A pytest plugin that runs each test in a separate process, for `make test DEVICE=cuda`.

A process that has initialized CUDA cannot fork ranks, and even a `Trainer` on the CPU reads CUDA's RNG state.
"""

import os
import traceback
from functools import partial
from multiprocessing import Pipe

import pytest


def _run_forked(test):
    receiver, sender = Pipe(duplex=False)
    if not (child_pid := os.fork()):
        try:
            test()
            sender.send(("passed", ""))
        except pytest.skip.Exception as reason:
            sender.send(("skipped", str(reason)))
        except BaseException:
            sender.send(("failed", traceback.format_exc()))
        finally:
            os._exit(0)
    sender.close()
    status, message = receiver.recv()
    os.waitpid(child_pid, 0)
    if status == "skipped":
        pytest.skip(message)
    if status == "failed":
        pytest.fail(message, pytrace=False)


def pytest_runtest_setup(item):
    item.runtest = partial(_run_forked, item.runtest)
