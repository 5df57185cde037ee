# Installs what a `./run` command needs and does not find. Sourced by `run`, which sets $root.

apt_as_root() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  ((EUID == 0)) || apt=(sudo "${apt[@]}")
  "${apt[@]}" "$@"
}

install_system_packages() {
  local missing=() package
  for package in "$@"; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
      missing+=("$package")
  done
  ((${#missing[@]} > 0)) || return 0
  echo "Installing with apt: ${missing[*]}"
  apt_as_root update
  apt_as_root install --yes --no-install-recommends "${missing[@]}" >/dev/null
}

# pip_install NAME ARGUMENTS...: once, and again when the requirements or the protocol change.
pip_install() {
  local stamp=$root/.venv/installed-$1 state
  state=$(echo "$root" | cat - "$root/pyproject.toml" "$root"/proto/kernelwire/v1/*.proto | cksum)
  [[ -f $stamp && $(<"$stamp") == "$state" && -f $root/python/kernelwire/v1/job_pb2.py ]] && return
  echo "Installing Python packages in .venv: $1"
  "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check "${@:2}"
  echo "$state" >"$stamp"
}

install_python_packages() {
  [[ -x $root/.venv/bin/pip ]] || python3 -m venv "$root/.venv"
  pip_install client --editable "$root"
  if [[ $1 != client ]]; then
    pip_install pip 'pip>=25.1' # For dependency groups.
    pip_install "$1" --group "$root/pyproject.toml:$1"
  fi
}

# conda_install PREFIX PACKAGE...
conda_install() {
  if ! command -v micromamba >/dev/null; then
    echo "This command needs micromamba, to install from conda-forge: ${*:2}"
    return 1
  fi
  echo "Installing from conda-forge in ${1#"$root/"}: ${*:2}"
  micromamba create --quiet --yes --prefix "$1" --channel conda-forge "${@:2}"
}

# buf lints the protocol, and a test uses grpcurl where it finds it.
install_lint_programs() {
  command -v buf >/dev/null || conda_install "$root/.tools" buf grpcurl
}

deploy_tools=$root/build/deploy-tools

install_deploy_programs() {
  [[ ! -f $deploy_tools/installed ]] || return 0
  rm -rf "$deploy_tools"
  conda_install "$deploy_tools" kubernetes-helm=4 kubernetes-server=1.34 kubernetes-client=1.34 \
    etcd docker-compose grpcurl
  # Unpacked and not installed, which would start a Prometheus as a system service.
  echo "Unpacking in ${deploy_tools#"$root/"}: prometheus from apt, perf_analyzer from PyPI"
  apt_as_root update
  (cd "$deploy_tools" && apt-get -qq download prometheus && dpkg-deb --extract prometheus_*.deb .)
  ln -s ../usr/bin/{prometheus,promtool} "$deploy_tools/bin"
  # Later builds of perf_analyzer need a newer C library than Debian 12 has.
  "$root/.venv/bin/python" -m pip install --quiet --disable-pip-version-check --no-deps \
    --target "$deploy_tools/triton" tritonclient==2.51.0 nvidia-cuda-runtime-cu12
  printf '#!/usr/bin/env bash\nLD_LIBRARY_PATH=%q exec %q "$@"\n' \
    "$deploy_tools"/triton/{nvidia/cuda_runtime/lib,bin/perf_analyzer} |
    install /dev/stdin "$deploy_tools/bin/perf_analyzer"
  touch "$deploy_tools/installed"
}

# set_up [client|examples|test|fuzz|lint|deploy]: the build's packages, and that much of the rest.
set_up() {
  local packages
  mapfile -t packages <"$root/tools/build-packages.txt"
  [[ -z ${1:-} ]] || packages+=(python3-venv)
  [[ ${1:-} != test ]] || packages+=(openssl python3-dev) # torch.compile needs Python's headers.
  [[ ${1:-} != fuzz ]] || packages+=(clang-19 libclang-rt-19-dev llvm-19)
  [[ ${1:-} != lint ]] || packages+=(clang-format-19 clang-tidy-19 git)
  [[ ${1:-} != deploy ]] || packages+=(buildah debootstrap git libb64-0d openssl)
  install_system_packages "${packages[@]}"
  [[ -z ${1:-} ]] || install_python_packages "$1"
  [[ ${1:-} != lint ]] || install_lint_programs
  [[ ${1:-} != deploy ]] || install_deploy_programs
} >&2
