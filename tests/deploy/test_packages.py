"""Each release file, away from the checkout and with none of its environment."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import kernelwire as kw
from programs import ROOT, attempt, commands, run

BUILD = Path(shutil.which("kernelwire-server")).parents[1]
CLEAN = {"PATH": "/usr/bin:/bin"}
GIT_URL = f"git+{ROOT.as_uri()}"
SYSTEM_LIBRARIES = {"libc.so.6", "libm.so.6", "libgcc_s.so.1", "libstdc++.so.6"}
PARTS_OF_LIBC = {"libdl.so.2", "libpthread.so.0", "librt.so.1"}
MODULE = "lib/libkernelwire_cuda.so"


class Environment:
    """A new virtual environment, which is never activated."""

    def __init__(self, directory, *requirements):
        self.directory, self.python = directory, directory / "venv/bin/python"
        run(sys.executable, "-m", "venv", "--without-pip", directory / "venv")
        pip = sys.executable, "-m", "pip", "--python", self.python
        run(*pip, "install", "--no-compile", *requirements, env=os.environ | {"PYTHONPATH": ""})

    def run_main_job(self, *address):
        script = shutil.copy(Path(__file__).with_name("main_job.py"), self.directory)
        client = run(self.python, script, *address, cwd=self.directory, env=CLEAN)
        assert Path(client).is_relative_to(self.directory)


@contextlib.contextmanager
def serving(program):
    """Yield the address of this server."""
    flags = "--device=cpu", "--listen=127.0.0.1:0", "--metrics_listen=", "--ready_file=/dev/stdout"
    with subprocess.Popen([program, *flags], stdout=subprocess.PIPE, env=CLEAN, cwd="/") as server:
        try:
            yield json.loads(server.stdout.readline())["address"]
        finally:
            server.terminate()
    assert server.returncode == 0


def libraries_outside(folder, program):
    found = re.findall(r"(\S+) => (.*)", run("ldd", program, env=CLEAN))
    return {name for name, path in found if not Path(path).is_relative_to(folder)}


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    """Finds a release file by a pattern."""
    dist = tmp_path_factory.mktemp("dist")
    run(ROOT / "tools/package.sh", BUILD, ".", "server", "tests", "wheels", "chart", cwd=dist)

    def find(pattern):
        (path,) = dist.glob(pattern)
        return path

    return find


@pytest.fixture(scope="module")
def client_from_git(tmp_path_factory):
    """The client as it was last committed."""
    return Environment(tmp_path_factory.mktemp("git"), GIT_URL)


def test_the_clients_wheel_is_pure_and_has_only_our_own_stubs(release):
    names = zipfile.ZipFile(release("kernelwire-*-py3-none-any.whl")).namelist()
    assert {name.split("/")[0] for name in names} == {
        "kernelwire",
        f"kernelwire-{kw.__version__}.dist-info",
    }
    stubs = {Path(name).name.removesuffix("_pb2.py") for name in names if name.endswith("_pb2.py")}
    assert stubs == {proto.stem for proto in ROOT.glob("proto/kernelwire/v1/*.proto")}


def test_the_two_wheels_give_a_local_server_and_a_command(release, tmp_path):
    wheels = release("kernelwire-*.whl"), release("kernelwire_server-*-manylinux_*.whl")
    environment = Environment(tmp_path, *wheels)
    environment.run_main_job()
    with serving(tmp_path / "venv/bin/kernelwire-server") as address:
        environment.run_main_job(address)
    (program,) = tmp_path.glob("venv/lib/*/site-packages/kernelwire_server/bin/*")
    assert libraries_outside(tmp_path, program) == SYSTEM_LIBRARIES


def test_the_cuda_extra_has_every_library_that_the_module_links():
    lists = "".join(path.read_text() for path in ROOT.glob("kernels/**/CMakeLists.txt"))
    linked = {name.removesuffix("Lt") for name in re.findall(r"CUDA::(\w+)", lists)}
    (extra,) = re.findall(r"cuda-toolkit\[(.*?)\]", (ROOT / "server/pyproject.toml").read_text())
    # cuSPARSE links nvJitLink.
    assert (linked - {"cudart_static"}) | {"nvjitlink"} == set(extra.split(","))


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not (BUILD / MODULE).exists(), reason="this build has no CUDA")
def test_the_cuda_extra_serves_the_module_before_the_hosts_toolkit(release, tmp_path):
    wheels = release("kernelwire-*.whl"), f"{release('kernelwire_server-*.whl')}[cuda]"
    Environment(tmp_path, *wheels).run_main_job()
    (module,) = tmp_path.glob(f"venv/lib/*/site-packages/kernelwire_server/{MODULE}")
    assert libraries_outside(tmp_path, module) <= SYSTEM_LIBRARIES | PARTS_OF_LIBC
    unresolved = attempt("ldd", "--function-relocs", module, env=CLEAN)
    assert "undefined symbol" not in unresolved.stdout + unresolved.stderr


def test_the_client_alone_says_what_a_local_server_needs(client_from_git):
    result = attempt(client_from_git.python, "-c", "import kernelwire as kw; kw.local()", env=CLEAN)
    assert "kernelwire-server is not on PATH; install its wheel" in result.stderr


def test_the_archive_serves_from_any_folder(release, client_from_git, tmp_path):
    subprocess.run(["tar", "-xf", release("kernelwire-server-*.tar.gz")], cwd=tmp_path, check=True)
    (unpacked,) = tmp_path.iterdir()
    folder = unpacked.rename(tmp_path / "moved, with spaces")
    program = folder / "bin/kernelwire-server"
    assert libraries_outside(folder, program) == SYSTEM_LIBRARIES
    assert list(folder.glob("share/doc/kernelwire/libgrpc*/copyright"))
    with serving(program) as address:
        client_from_git.run_main_job(address)


def test_the_tests_archive_runs_over_the_servers(release, tmp_path):
    for archive in release("kernelwire-server-*.tar.gz"), release("kernelwire-tests-*.tar.gz"):
        run("tar", "-xf", archive, "--strip-components=1", cwd=tmp_path)
    host = {"env": {"PATH": f"{Path(sys.executable).parent}:{CLEAN['PATH']}"}, "cwd": "/"}
    command = tmp_path / "run"
    client = run(command, "python", "-c", "import kernelwire as kw; print(kw.__file__)", **host)
    assert Path(client).is_relative_to(tmp_path)
    assert run(command, "demo", f"--cache_dir={tmp_path}", **host).count("right: error") == 4
    assert "bare echo" in run(command, "bench", "service.round_trip.cpp", "--device=cpu", **host)
    # Every module of the tests is imported, and one of them runs.
    chosen = "-k", "test_tensors and cpu"
    assert " passed" in run(command, "python", "-m", "pytest", *chosen, **host)


def test_helm_takes_the_charts_archive(release):
    values = "--set=image.repository=example.com/kernelwire,insecure=true,monitoring.alerts=true"
    objects = run("helm", "template", release("kernelwire-chart-*.tgz"), values)
    assert f"example.com/kernelwire:{kw.__version__}" in objects
    assert "alert: KernelwireNoReplicas" in objects


def test_a_cmake_project_finds_the_installed_client(tmp_path):
    install = commands("installing.md", "cmake --install").splitlines()[-1]
    run("bash", "-c", install.replace("/opt/kernelwire", str(tmp_path / "first")), cwd=ROOT)
    prefix = (tmp_path / "first").rename(tmp_path / "prefix")
    assert {each.name for each in prefix.iterdir()} == {"bin", "include", "lib", "share"}
    assert not list(prefix.glob("lib/*.so.*")), "these would hide the system's libraries"
    assert not any(str(ROOT) in file.read_text() for file in prefix.rglob("*.cmake"))

    project = tmp_path / "project"
    project.mkdir()
    shutil.copy(ROOT / "examples/gather_reduce.cc", project / "main.cc")
    (lists,) = re.findall(r"```cmake\n(.*?)```", (ROOT / "docs/installing.md").read_text(), re.S)
    (project / "CMakeLists.txt").write_text(lists)
    run("cmake", "-GNinja", "-Bbuild", f"-DCMAKE_PREFIX_PATH={prefix}", cwd=project, env=CLEAN)
    run("cmake", "--build", "build", cwd=project, env=CLEAN)
    with serving(prefix / "bin/kernelwire-server") as address:
        assert run(project / "build/app", address, env=CLEAN) == "101\n202\n"


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_server_installs_from_a_git_url(tmp_path):
    Environment(tmp_path, GIT_URL, f"{GIT_URL}#subdirectory=server").run_main_job()
