"""Connections in a process that forks, as `multiprocessing` and PyTorch's `DataLoader` do.

Each script has a process of its own, since the test run's has many connections open.
"""

import subprocess
import sys
import textwrap

PARENT = """
import os, sys, threading, time
import numpy as np, kernelwire as kw
gpu = kw.local(device="cpu")
kept = gpu.put(np.ones(1 << 21))
"""


def printed_by(script):
    command = sys.executable, "-c", PARENT + textwrap.dedent(script)
    return subprocess.check_output(command, text=True, timeout=60).splitlines()


def test_tensors_outlive_a_forked_child_and_the_main_thread():
    script = """
        if os.fork() == 0:
            kept.release()
            gpu.close()
            sys.exit()
        os.wait()
        threading.Thread(target=lambda: (time.sleep(0.2), print(kept.numpy().sum()))).start()
    """
    assert printed_by(script) == ["2097152.0"]


def test_a_child_is_refused_its_parents_connection():
    script = """
        kw.set_default(gpu)
        calls = [
            gpu.noop, gpu.futures.noop, gpu.info, gpu.replicas, gpu.synchronize, kept.numpy,
            lambda: kept + 1, lambda: gpu.put(np.ones(1 << 20)), lambda: gpu.shared_empty(4),
            lambda: gpu.program(lambda x: x.sum().ndim * x)(np.ones(2)),
            lambda: kw.default().noop(),
        ]
        if os.fork() == 0:
            for call in calls:
                try:
                    print(call())
                except kw.InvalidArgument as error:
                    print(error)
            sys.exit()
        os.wait()
        print(kept.numpy().sum())
    """
    *refusals, total = printed_by(script)
    assert len(refusals) == 11
    assert all("does not survive a fork" in each for each in refusals)
    assert total == "2097152.0"
