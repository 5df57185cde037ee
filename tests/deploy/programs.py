"""Runs the programs that the deployment checks need, which `./run deploy-check` puts on PATH."""

import contextlib
import re
import socket
import subprocess
import time
import urllib.error
import urllib.request
from pathlib import Path

ROOT = Path(__file__).parents[2]
CHART = ROOT / "deploy/chart"


def attempt(*command, **options):
    return subprocess.run(command, capture_output=True, text=True, **options)


def run(*command, **options):
    """Return the output of a command that must succeed."""
    result = attempt(*command, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def commands(page, word):
    """Return the one shell snippet of a page of the manual that has `word`."""
    snippets = re.findall(r"```sh\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    (found,) = (each for each in snippets if word in each)
    return found


@contextlib.contextmanager
def daemon(log, *command, **options):
    with log.open("w") as file:
        process = subprocess.Popen(command, stdout=file, stderr=file, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        listeners = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [listener.getsockname()[1] for listener in listeners]


def http_get(url):
    """Return the status and the body; the status is None if nothing listens yet."""
    try:
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(url) as reply:
            return reply.status, reply.read().decode()
    except urllib.error.HTTPError as error:
        return error.code, error.read().decode()
    except OSError as error:
        return None, str(error)


def wait_for(value, seconds=120):
    """Return `value()` once it is true."""
    give_up = time.monotonic() + seconds
    while not (result := value()):
        assert time.monotonic() < give_up, "the condition never held"
        time.sleep(0.3)
    return result
