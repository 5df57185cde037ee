"""Real servers for the tests.

KERNELWIRE_TEST_FLAGS adds flags to every server. With KERNELWIRE_REQUIRE_GPU set, a missing GPU
fails the tests that would otherwise be skipped.
"""

import contextlib
import functools
import gc
import os
import shlex

import pytest

import kernelwire as kw

BACKENDS = {
    "cpu": ["--device=cpu"],
    "cuda": ["--device=cuda"],
    "cuda_portable": ["--device=cuda", "--portable_kernels"],
}


@functools.cache
def why_no_gpu():
    try:
        kw.LocalServer(device="cuda").stop()
    except kw.Unavailable as error:
        if "KERNELWIRE_REQUIRE_GPU" in os.environ:
            raise
        return str(error).rpartition("--device=cuda: ")[2]
    return None


def flags_for(backend, cache_dir):
    if backend != "cpu" and why_no_gpu():
        pytest.skip(why_no_gpu())
    extra = shlex.split(os.environ.get("KERNELWIRE_TEST_FLAGS", ""))
    return [*BACKENDS[backend], "--poison_memory", f"--cache_dir={cache_dir}", *extra]


@pytest.fixture(scope="session")
def cache_dir(tmp_path_factory):
    return tmp_path_factory.mktemp("kernels")


@pytest.fixture(scope="session", params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture(scope="session")
def gpu(backend, cache_dir):
    """A connection to each back end in turn, whose outputs and workspaces start as NaN."""
    with kw.local(*flags_for(backend, cache_dir)) as connection:
        yield connection
    assert connection.server.process.returncode == 0


@pytest.fixture
def default(gpu):
    """Makes `gpu` the default connection."""
    kw.set_default(gpu)
    yield
    kw.set_default(None)


@pytest.fixture(params=["cpu", "cuda"])
def start(request, cache_dir):
    """Starts servers with flags of the test's own, on TCP with metrics, and connects to them.

    The connections do not retry, so that a test sees each refusal.
    """
    defaults = [
        *flags_for(request.param, cache_dir),
        "--listen=127.0.0.1:0",
        "--metrics_listen=127.0.0.1:0",
        "--shared_memory_mib=0",
    ]
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(kw.local(*defaults, *flags, retry_seconds=0))


@pytest.fixture
def serve():
    """Starts servers on TCP with metrics, by default on the CPU, and connects to none of them."""
    defaults = ["--listen=127.0.0.1:0", "--metrics_listen=127.0.0.1:0", "--shared_memory_mib=0"]
    with contextlib.ExitStack() as stack:
        yield lambda *flags: stack.enter_context(kw.LocalServer(*defaults, *flags, device="cpu"))


@pytest.fixture
def brief_collections():
    """For short leases: collecting PyTorch's and JAX's objects holds up renewals for too long."""
    gc.freeze()
    yield
    gc.unfreeze()


@pytest.fixture
def float64_torch():
    """e3nn rounds its coefficients to PyTorch's default dtype."""
    import torch

    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(before)
