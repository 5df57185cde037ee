"""Settings from flag files and from the environment."""

import re
import subprocess
from pathlib import Path

import pytest

import kernelwire as kw
from kernelwire.v1 import service_pb2 as pb
from support import Stub


def budget_mib(server):
    return Stub(server).GetServerInfo(pb.GetServerInfoRequest()).info.device_memory_bytes >> 20


def test_flags_override_a_flag_file_which_overrides_the_environment(serve, monkeypatch, tmp_path):
    flags = tmp_path / "flags"
    flags.write_text("--device_memory_mib=20\n")
    monkeypatch.setenv("KERNELWIRE_DEVICE_MEMORY_MIB", "10")
    assert budget_mib(serve()) == 10
    assert budget_mib(serve("--flagfile", str(flags))) == 20
    assert budget_mib(serve(f"-flagfile={flags}")) == 20
    monkeypatch.setenv("KERNELWIRE_FLAGFILE", str(flags))
    assert budget_mib(serve()) == 20
    assert budget_mib(serve("--device_memory_mib=30")) == 30


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_flag_file_saved_on_windows_works(serve, tmp_path, encoding):
    tokens = tmp_path / "clés d'accès 中"
    tokens.write_text("alice secret")
    text = f"--token_file={tokens}\n\n# A comment\n  --log_format=json \n--nopool_memory\n"
    (tmp_path / "flags").write_text(text, encoding, newline="\r\n")
    server = serve(f"--flagfile={tmp_path / 'flags'}")
    assert Stub(server, token="secret").GetServerInfo(b"").info.tenant == "alice"
    assert server.log.read_text().startswith("{")


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("--streams=2\nstreams=3", "--flagfile: line 2 of .* is not --FLAG=VALUE"),
        ("--flagfile=flags", "line 1 of .* names a flag file"),
        ("-flagfile\n-flags", "line 1 of .* names a flag file"),
        ("--strems=2", "Unknown command line flag 'strems'"),
        ("--streams=many", "Illegal value 'many' specified for flag 'streams'"),
        ("--tenant_memory_mib=-1", "--tenant_memory_mib is -1"),
        (
            "--network_memory_mib=100",
            "--network_memory_mib is 100, but must be .* --max_message_mib",
        ),
    ],
)
def test_a_wrong_line_of_a_flag_file_stops_the_start(serve, tmp_path, text, cause):
    (tmp_path / "flags").write_text(text)
    with pytest.raises(kw.Unavailable, match=cause):
        serve(f"--flagfile={tmp_path / 'flags'}")


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("STREAMS", "many", 'KERNELWIRE_STREAMS is "many"'),
        ("STREAMS", "0", "--streams is 0"),
        ("INSECURE", "", 'KERNELWIRE_INSECURE is ""'),
        ("FLAGFILE", "/dev/null/flags", "KERNELWIRE_FLAGFILE: cannot read"),
        ("TOKENFILE", "tokens", "did you mean KERNELWIRE_TOKEN_FILE"),
        ("TLS_CRET", "cert", "did you mean KERNELWIRE_TLS_CERT"),
        ("streams", "2", "did you mean KERNELWIRE_STREAMS"),
    ],
)
def test_a_wrong_variable_stops_the_start(serve, monkeypatch, name, value, cause):
    monkeypatch.setenv(f"KERNELWIRE_{name}", value)
    with pytest.raises(kw.Unavailable, match=cause):
        serve()


def test_variables_that_others_set_are_left_alone(serve, monkeypatch):
    for name in ("PORT", "SERVICE_HOST", "PORT_50051_TCP", "TOKEN", "VERSION"):
        monkeypatch.setenv(f"KERNELWIRE_{name}", "anything")
    assert budget_mib(serve()) > 0


def test_the_manual_lists_every_flag():
    manual = Path(__file__).parents[2] / "docs/running.md"
    if not manual.exists():
        pytest.skip("the docs are not packaged")
    usage = subprocess.run(["kernelwire-server", "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"^    --(\w+) \(", usage, re.MULTILINE))
    assert "listen" in flags
    assert flags - set(re.findall(r"`--(?:no)?(\w+)`", manual.read_text())) == set()
