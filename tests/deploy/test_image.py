"""The Dockerfile's images, built by buildah on a Debian from debootstrap. It needs root."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kernelwire as kw
from programs import ROOT, attempt, daemon, free_ports, run, wait_for

pytestmark = [pytest.mark.slow, pytest.mark.timeout(3600)]
TOOLKIT = Path("/usr/local/cuda")


class Images:
    """A store of buildah's, which starts with the image `localhost/base`."""

    def __init__(self, directory):
        store = f"--root={directory / 'root'}", f"--runroot={directory / 'run'}"
        self.buildah = "buildah", *store, "--storage-driver=vfs"
        run("debootstrap", "--variant=minbase", "bookworm", directory / "debian")
        self.add("localhost/base", "scratch", [directory / "debian"], "/")

    def add(self, name, base, paths, folder):
        container = run(*self.buildah, "from", "--pull-never", base).strip()
        run(*self.buildah, "copy", container, *paths, folder)
        run(*self.buildah, "commit", "--rm", container, name)

    def build(self, **arguments):
        """Return the configuration of the Dockerfile's image, and a container of it."""
        run(
            *(*self.buildah, "build", "--isolation=chroot", "--format=docker", "--pull-never"),
            *(f"--build-arg={name}={value}" for name, value in arguments.items()),
            *("--tag=kernelwire", ROOT),
        )
        image = json.loads(run(*self.buildah, "inspect", "--type=image", "kernelwire"))
        container = run(*self.buildah, "from", "--pull-never", "kernelwire").strip()
        return image["Docker"]["config"], container

    def inside(self, container, **settings):
        """Return the start of a command that runs in the container."""
        variables = (f"--env=KERNELWIRE_{name}={value}" for name, value in settings.items())
        return *self.buildah, "run", "--isolation=chroot", *variables, container, "--"


@pytest.fixture(scope="module")
def images(tmp_path_factory):
    directory = tmp_path_factory.mktemp("images")
    yield Images(directory)
    shutil.rmtree(directory)


def test_the_cpu_image_serves_as_a_plain_user_and_reports_its_health(images, tmp_path):
    config, container = images.build(DEVICE="cpu", CPU_IMAGE="localhost/base")
    grpc, metrics = (f"127.0.0.1:{port}" for port in free_ports(2))
    inside = images.inside(container, LISTEN=grpc, METRICS_LISTEN=metrics)

    def health():
        return attempt(*inside, *config["Healthcheck"]["Test"][1:]).returncode

    assert run(*inside, "id", "--user") == "10001\n"
    run(*inside, "touch", "/var/cache/kernelwire/writable")
    refused = attempt(*images.inside(container), *config["Entrypoint"])
    assert "pass --insecure" in json.loads(refused.stderr.splitlines()[0])["message"]
    assert health() == 1

    server = *inside, *config["Entrypoint"], "--stop_with_stdin"
    with daemon(tmp_path / "log", *server, stdin=subprocess.PIPE) as process, process.stdin:
        wait_for(lambda: health() == 0)
        with kw.connect(grpc) as gpu:
            assert gpu.gather_reduce(np.eye(2, dtype=np.float32), [[0, 1, 1]]).tolist() == [[1, 2]]
            accepted = gpu.futures.sleep(10)
            wait_for(lambda: gpu.info().running_jobs == 1)
            process.stdin.close()
            wait_for(lambda: health() == 1)
            assert not accepted.done(), "it must be unhealthy while it drains"
            accepted.result()
        assert process.wait(60) == 0


@pytest.mark.skipif(not TOOLKIT.exists(), reason="its bases are made from the CUDA toolkit")
def test_the_cuda_image_loads_its_module_and_stops_without_a_gpu(images):
    # In place of NVIDIA's bases: one has the whole toolkit, and one its shared libraries.
    images.add("localhost/devel", "localhost/base", [TOOLKIT.resolve()], TOOLKIT)
    images.add(
        "localhost/runtime", "localhost/base", TOOLKIT.glob("lib64/*.so.*"), f"{TOOLKIT}/lib64/"
    )
    config, container = images.build(
        CUDA_BUILD_IMAGE="localhost/devel", CUDA_IMAGE="localhost/runtime"
    )
    inside = images.inside(container, LISTEN="127.0.0.1:0", METRICS_LISTEN="127.0.0.1:0")
    stopped = attempt(*inside, *config["Entrypoint"], timeout=120)
    assert stopped.returncode != 0
    # The module itself says this.
    assert "no usable GPU" in json.loads(stopped.stderr.splitlines()[0])["message"]
