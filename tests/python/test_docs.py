"""The snippets of the README and the manual, as they are printed.

Shell snippets that install, build or deploy are for tests/deploy, as are the stock clients'.
"""

import ast
import asyncio
import inspect
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest

import kernelwire as kw
from certificates import issue
from doc_names import names_for
from kernelwire._command import main

ROOT = Path(__file__).parents[2]

pytestmark = pytest.mark.skipif(not (ROOT / "docs").exists(), reason="needs a checkout")


def snippets(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)


def pages(language):
    found = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
    names = (str(each.relative_to(ROOT)) for each in found if each.exists())
    return [each for each in names if snippets(each, language) and "stock-clients" not in each]


@pytest.fixture
def redirected(serve, tmp_path, monkeypatch):
    """Sends each connection to a server of the test's own, whatever host the snippet names."""
    connect, connections = kw.connect, []

    def to_own_server(address, **credentials):
        flags = []
        if "ca" in credentials:
            server = issue(tmp_path, "server", issue(tmp_path, "ca"))
            (tmp_path / "tokens").write_text("alice secret\n")
            flags = f"--tls_cert={server.cert}", f"--tls_key={server.key}", "--token_file=tokens"
        connections.append(connect(serve(*flags).address, **credentials))
        return connections[-1]

    monkeypatch.chdir(tmp_path)
    (tmp_path / "token").write_text("secret\n")
    monkeypatch.setattr(kw, "connect", to_own_server)
    yield
    for each in connections:
        each.close()


@pytest.mark.usefixtures("default", "redirected")
@pytest.mark.parametrize("page", pages("python"))
def test_a_pages_python_runs(gpu, page, tmp_path):
    names, afterwards = names_for(page, gpu)
    for number, code in enumerate(snippets(page, "python")):
        # From a file, since a tile kernel reads its own source.
        (file := tmp_path / f"snippet{number}.py").write_text(code)
        exec(compile(ast.parse(code), file, "exec"), names)
    if inspect.iscoroutinefunction(names.get("main")):
        assert asyncio.run(names["main"]())
    assert afterwards is None or eval(afterwards, names)


def test_the_commands_page_runs(serve, tmp_path, monkeypatch):
    monkeypatch.setenv("KERNELWIRE_ADDRESS", serve().address)
    monkeypatch.chdir(tmp_path)
    np.save("table.npy", np.eye(2))
    np.save("indices.npy", [[0, 1]])
    np.savez("scan.npz", points=np.zeros((1, 2)), strengths=[1j])
    for line in "".join(snippets("docs/command.md", "sh")).splitlines():
        assert main(shlex.split(line)[1:]) == 0, line
    assert np.load("pooled.npy").tolist() == [[0.5, 0.5]]
    np.testing.assert_allclose(np.load("image.npy"), np.full((64, 64), 1j), atol=1e-3)


def run_shell(page, folder):
    """Run a page's commands, where a server keeps to the CPU and loopback, and stops when ready."""
    flags = f"--device=cpu --listen=127.0.0.1:0 --metrics_listen= --cache_dir={folder}"
    flags += " --ready_file=/dev/stdout --stop_with_stdin"
    programs = {
        "kernelwire-server": f': | {shutil.which("kernelwire-server")} "$@" {flags}',
        "serve": 'kernelwire-server "$@"',
        "run": '"$@"',
    }
    for name, script in programs.items():
        (folder / name).write_text(f"#!/bin/sh\n{script}\n")
        (folder / name).chmod(0o755)
    path = f"{folder}{os.pathsep}{os.environ['PATH']}"
    command = "bash", "-e", "-c", "".join(snippets(page, "sh"))
    return subprocess.check_output(command, cwd=folder, env=os.environ | {"PATH": path}, text=True)


@pytest.mark.parametrize(("page", "servers"), [("docs/running.md", 2), ("docs/security.md", 1)])
def test_a_pages_servers_start(page, servers, tmp_path):
    issue(tmp_path, "server")
    ready = [json.loads(line)["backend"] for line in run_shell(page, tmp_path).splitlines()]
    assert ready == ["cpu"] * servers


def test_the_triangle_updates_command_runs():
    (command,) = snippets("docs/operations/triangle_update.md", "sh")
    command = command.replace("./run python", shlex.quote(sys.executable))
    printed = subprocess.check_output(command, shell=True, cwd=ROOT, text=True)
    assert re.search(r"shape \((1, )?128, 128, ", printed)


def test_the_examples_need_only_what_their_command_installs():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    wanted = [*settings["project"]["dependencies"], *settings["dependency-groups"]["examples"]]
    present = {"examples", "kernelwire", "problems", *(re.split(r"\W", x)[0] for x in wanted)}
    sources = "\n".join(each.read_text() for each in ROOT.glob("examples/**/*.py"))
    imported = set(re.findall(r"^ *(?:from|import) (\w+)", sources, re.MULTILINE))
    assert imported - sys.stdlib_module_names - present == set()


@pytest.mark.parametrize("page", pages("cpp"))
def test_a_pages_cpp_is_an_excerpt_of_a_program_that_is_run(page):
    sources = [*ROOT.glob("examples/**/*.cc"), *ROOT.glob("tests/cpp/rpc/*.cc")]
    texts = [re.sub(r"\s", "", each.read_text()) for each in sources]
    for code in snippets(page, "cpp"):
        lines = [re.sub(r"\s", "", line) for line in code.splitlines()]
        assert any(all(line in text for line in lines) for text in texts), code


@pytest.mark.parametrize("page", sorted(ROOT.glob("*.md")) + sorted(ROOT.glob("docs/**/*.md")))
def test_a_pages_links_lead_somewhere(page):
    text = re.sub(r"```.*?```|`[^`\n]*`", "", page.read_text(), flags=re.DOTALL)
    for file, section in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        target = page.parent / file if file else page
        assert target.exists(), file
        if section:
            titles = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert section in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in titles]
