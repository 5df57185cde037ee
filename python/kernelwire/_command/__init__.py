"""The `kernelwire` command."""

import argparse
import dataclasses
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path

from kernelwire._command import files, load
from kernelwire._command.invocation import Invocation
from kernelwire._command.progress import progress_bar
from kernelwire._connection import Connection, connect, local
from kernelwire._default import settings_from_environment
from kernelwire._errors import Error
from kernelwire._lines import without_line
from kernelwire._version import __version__

_ARGUMENTS = (
    "the Python call's, each VALUE or NAME=VALUE. A value is FILE.npy, FILE.npz:ARRAY, a Python "
    "literal, a word, or for tp a FILE.json. A whole FILE.npz gives arguments by its arrays' names"
)
# Not a negative number.
_FLAG = re.compile(r"-(?!\.?\d|inf$)")


def main(words: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    parser = _parser()
    # argparse leaves over an operation's arguments that come after a flag.
    options, rest = parser.parse_known_args(words)
    if rest and ("arguments" not in options or any(_FLAG.match(each) for each in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        options.arguments = [*options.arguments, *rest]
    try:
        return int(options.command(options))
    except (Error, OSError) as error:
        print(f"kernelwire: {without_line(error)}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        return 130


def _status(options: argparse.Namespace) -> int:
    with _connect(options) as gpu:
        replicas = [dataclasses.asdict(each.info()) for each in gpu.replicas()]
    if options.json:
        print(*map(json.dumps, replicas), sep="\n")
    else:
        print(*map(_described, replicas), sep="\n\n")
    return 0


def _described(info: dict[str, object]) -> str:
    def line(name: str, value: object) -> str:
        if name.endswith("_bytes") and isinstance(value, int):
            name, value = name.removesuffix("_bytes"), f"{value / 2**20:,.1f} MiB"
        text = " ".join(value) if isinstance(value, tuple) else value
        return f"{name.replace('_', ' '):20}{text}"

    return "\n".join(line(*item) for item in info.items() if item[1] != "")


def _run(options: argparse.Namespace) -> int:
    invocation = Invocation(options.operation, options.arguments)
    files.check_destination(options.output)
    with _connect(options) as gpu, progress_bar() as progress, invocation.naming_files():
        results = invocation.call(gpu, timeout=options.timeout, progress=progress)
        timing = gpu.last_timing
    results = results if isinstance(results, tuple) else () if results is None else (results,)
    print(*files.save(options.output, results), timing, sep="\n")
    return 0


def _load(options: argparse.Namespace) -> int:
    invocation = Invocation(options.operation, options.arguments) if options.operation else None
    plot = options.plot and load.plotter(options.plot)
    levels = []
    with _connect(options) as gpu:
        submit = load.submitter(gpu, invocation, options.resident, options.timeout)
        if not options.json:
            print(load.Level.HEADING)
        for concurrency in options.concurrency:
            levels.append(level := load.measure(submit, concurrency, options.seconds))
            print(json.dumps(dataclasses.asdict(level)) if options.json else level, flush=True)
    if plot:
        plot(levels)
    failures = [level.first_error for level in levels if level.first_error]
    if failures:
        print(f"kernelwire: some jobs failed, the first with: {failures[0]}", file=sys.stderr)
    return 1 if failures else 0


def _connect(options: argparse.Namespace) -> Connection:
    if options.local:
        return local()
    given = {name: getattr(options, name) for name in ("ca", "cert", "key", "server_name")}
    settings = settings_from_environment() | {name: x for name, x in given.items() if x}
    if options.address:
        settings["address"] = options.address
    if options.command is _load:
        settings["retry_seconds"] = 0  # A retry would hide a refusal.
    return connect(**settings)


def _positive(text: str) -> float:
    if not 0 < (number := float(text)) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return number


def _counts(text: str) -> list[int]:
    if not all(each.strip().isdecimal() and int(each) > 0 for each in text.split(",")):
        raise argparse.ArgumentTypeError(f"{text} is not positive integers with commas between")
    return [int(each) for each in text.split(",")]


def _parser() -> argparse.ArgumentParser:
    server = argparse.ArgumentParser(add_help=False)
    group = server.add_argument_group("server", "A token comes from KERNELWIRE_TOKEN.")
    where = group.add_mutually_exclusive_group()
    where.add_argument("--address", help="by default KERNELWIRE_ADDRESS, or 127.0.0.1:50051")
    where.add_argument("--local", action="store_true", help="start a private server")
    group.add_argument("--ca", help="the PEM file of its authority; by default KERNELWIRE_CA")
    group.add_argument("--cert", help="the client's certificate")
    group.add_argument("--key", help="its key")
    group.add_argument("--server-name", help="the name in the server's certificate")

    parser = argparse.ArgumentParser("kernelwire", description="Talk to a kernelwire server.")
    parser.add_argument("--version", action="version", version=f"kernelwire {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")

    status = commands.add_parser("status", parents=[server], help="describe each replica")
    status.add_argument("--json", action="store_true", help="an object for each, a line each")
    status.set_defaults(command=_status)

    run = commands.add_parser("run", parents=[server], help="run an operation on files")
    run.add_argument("operation", help="such as gather_reduce")
    run.add_argument("arguments", nargs="*", help=_ARGUMENTS)
    run.add_argument("-o", "--output", type=Path, required=True, help="a .npy or .npz file")
    run.set_defaults(command=_run)

    sweep = commands.add_parser("load", parents=[server], help="measure latency under load")
    sweep.add_argument("operation", nargs="?", help="by default a tiny gather-reduce")
    sweep.add_argument("arguments", nargs="*", help=_ARGUMENTS)
    sweep.add_argument(
        "--concurrency", type=_counts, default="1,2,4,8,16,32,64", help="the jobs in flight"
    )
    sweep.add_argument("--seconds", type=_positive, default=2.0, help="for each; 2 by default")
    sweep.add_argument("--resident", action="store_true", help="send no tensor with each job")
    sweep.add_argument("--plot", type=Path, help="a picture to write, such as sweep.png")
    sweep.add_argument("--json", action="store_true", help="an object for each row")
    sweep.set_defaults(command=_load)

    for each in run, sweep:
        each.add_argument("--timeout", type=_positive, help="seconds for a job")
    return parser
