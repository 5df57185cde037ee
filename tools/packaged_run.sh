#!/usr/bin/env bash
# `./run` in the tests archive, unpacked over the server's. It installs and builds nothing: python3
# must have NumPy, grpcio, protobuf and ml_dtypes, and for the tests pytest, PyTorch and e3nn.
set -euo pipefail
cd "$(dirname "$(readlink -f "$0")")"
export PATH="$PWD/bin:$PATH" PYTHONPATH="$PWD/python:$PWD${PYTHONPATH:+:$PYTHONPATH}"

command=${1:-}
shift || true
case "$command" in
  demo) exec python3 examples/demo.py "$@" ;;
  bench) exec python3 -m bench "$@" ;;
  python) exec python3 "$@" ;;
  test)
    for program in bin/*_tests; do "$program" --gtest_brief=1; done
    exec python3 -m pytest "$@"
    ;;
  memcheck | racecheck)
    # A pool hides overruns, so it is off.
    export KERNELWIRE_REQUIRE_GPU=1 KERNELWIRE_TEST_FLAGS=--nopool_memory
    # Under the checker a server is started by a full fork, which gRPC's fork handlers can abort.
    export GRPC_ENABLE_FORK_SUPPORT=0
    check=(compute-sanitizer --tool "$command" --target-processes all --error-exitcode 1)
    if [[ $command == racecheck ]]; then
      # It is slow, so it keeps to the kernels whose warps hand stages of shared memory round.
      chosen="cuda and attention"
    else
      # Under the checker, the soak's server hangs on the driver's locks.
      chosen="cuda and not soak"
      "${check[@]}" bin/kernel_tests --gtest_brief=1 --gtest_filter='*/cuda*'
    fi
    exec "${check[@]}" python3 -m pytest -k "$chosen" -m "not large" "$@"
    ;;
  *)
    echo "usage: ./run demo | test | memcheck | racecheck | bench | python [ARGUMENTS]" >&2
    exit 2
    ;;
esac
