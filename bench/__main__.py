"""Runs the benchmarks on a private server, and prints a row for each."""

import argparse
import importlib.util
import json
import os
import sys
from collections.abc import Iterator
from typing import Any

import kernelwire as kw
from bench import apps, service
from bench.harness import Workload

KERNELS: list[Workload] = [
    workload
    for family in (
        "gather_reduce",
        "tensor_product",
        "indexed_linear",
        "routing",
        "triangle_attention",
        "attention",
        "nufft",
        "linalg",
        "glue",
        "tile",
    )
    if importlib.util.find_spec(f"bench.{family}")
    for workload in importlib.import_module(f"bench.{family}").WORKLOADS
]

RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"

Row = dict[str, Any]


def kernel_row(gpu: kw.Connection, workload: Workload) -> Row:
    """Measure a workload. A wrong result stops the run."""
    measured = workload.measure(gpu)
    if not measured.error <= workload.tolerance:
        sys.exit(f"{workload.name}: the error is {measured.error:.3g}, over {workload.tolerance}")
    device = gpu.info().device
    recorded = workload.recorded_peer_ms if device == RECORDED_DEVICE else None
    return {
        "workload": workload.name,
        "ms": measured.ms,
        "peer": workload.peer,
        "peer_ms": measured.peer_ms or recorded,
        "device": device,
        "peer_measured": measured.peer_ms is not None,
        "prepare_ms": measured.prepare_ms,
        "error": measured.error,
        **measured.extra,
    }


def service_row(servers: service.Servers, workload: service.ServiceWorkload) -> Row:
    """Measure a workload on the wall clock."""
    ours, peer = workload.measure(servers)
    return {
        "workload": workload.name,
        "ms": ours * 1e3,
        "peer": workload.peer,
        "peer_ms": peer and peer * 1e3,
        "device": servers.sharing.info().device,
        "peer_measured": peer is not None,
        **({workload.rate[0]: round(workload.rate[1] / ours, 2)} if workload.rate else {}),
    }


def rows(prefixes: tuple[str, ...], flags: list[str]) -> Iterator[Row]:
    """Measure the workloads whose names start with any of `prefixes`."""
    with kw.local(*flags) as gpu:
        for workload in KERNELS:
            if workload.name.startswith(prefixes):
                yield kernel_row(gpu, workload)
        on_the_wall_clock = [*service.WORKLOADS, *apps.WORKLOADS]
        if chosen := [each for each in on_the_wall_clock if each.name.startswith(prefixes)]:
            with service.servers(gpu, flags) as servers:
                yield from (service_row(servers, each) for each in chosen)


def describe(row: Row) -> str:
    """Return a row as a line for people."""
    line = f"{row['workload']:<26}{row['ms']:10.4f} ms"
    if row["peer_ms"] is not None:
        source = "" if row["peer_measured"] else ", recorded"
        line += (
            f"  {row['peer_ms'] / row['ms']:5.2f}x {row['peer']} ({row['peer_ms']:.4f} ms{source})"
        )
    shown = {"workload", "ms", "peer", "peer_ms", "peer_measured", "device"}
    notes = (
        f"{name} {value:.{2 if name == 'error' else 6}g}"
        if isinstance(value, float)
        else f"{name} {value}"
        for name, value in row.items()
        if name not in shown and value
    )
    return "  ".join([line, *notes])


def main() -> None:
    """Parse the command line and run."""
    parser = argparse.ArgumentParser(
        "./run bench", description=__doc__, epilog="Other flags go to the server."
    )
    parser.add_argument("prefixes", nargs="*", default=[""], help="run only these workloads")
    parser.add_argument("--json", action="store_true", help="print a JSON object for each")
    arguments, flags = parser.parse_known_args()
    # NVRTC has a disk cache of its own, which would hide a compile's time.
    os.environ["CUDA_CACHE_DISABLE"] = "1"
    count = 0
    for count, row in enumerate(rows(tuple(arguments.prefixes), flags), start=1):
        if count == 1 and not arguments.json:
            print(row["device"])
        print(json.dumps(row) if arguments.json else describe(row), flush=True)
    if count == 0:
        parser.error("no workload's name starts like that")


main()
