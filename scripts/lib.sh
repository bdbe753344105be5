# shellcheck shell=bash
# Shared by the scripts here. Sourcing it moves to the top of the checkout.

cd "$(dirname "${BASH_SOURCE[0]}")/.." || exit

missing_packages() {
  local package
  for package; do
    [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] || echo "$package"
  done
}

# Installs those of the named Debian packages that are missing.
install_packages() {
  local missing
  mapfile -t missing < <(missing_packages "$@")
  ((${#missing[@]})) || return 0
  echo "Installing ${missing[*]}" >&2
  apt_get update
  apt_get install --no-install-recommends "${missing[@]}"
}

apt_get() {
  local become_root=()
  ((EUID == 0)) || become_root=(sudo)
  "${become_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get -qq -y -o Acquire::Retries=3 -o DPkg::Lock::Timeout=300 "$@" >/dev/null
}

# The address that apt's lists name. It fetches them if there are none.
debian_mirror() {
  # shellcheck disable=SC2016
  local find=(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian')
  [[ $("${find[@]}") ]] || apt_get update
  "${find[@]}" | sed -n 1p
}

build_packages=(g++ cmake ninja-build pkg-config libibverbs-dev librdmacm-dev ibverbs-providers liburing-dev libfabric-dev
  libunwind-dev libdw-dev libcli11-dev nlohmann-json3-dev libfmt-dev libsimdjson-dev)
need_build_packages() { install_packages "${build_packages[@]}" "$@"; }

need_test_packages() {
  need_build_packages libgtest-dev libgmock-dev librapidcheck-dev libbenchmark-dev libucx-dev \
    gnuplot-nox strace perftest rdmacm-utils python3-pyverbs openmpi-bin libopenmpi-dev netpipe-openmpi \
    dpkg-dev file groff-base python3-mpi4py python3-numpy redis-tools fio \
    libjemalloc-dev libmimalloc2.0 libtcmalloc-minimal4 python3 binutils ibverbs-utils \
    spin valgrind gdb linux-perf git perl nodejs default-jdk-headless chromium chromium-driver python3-selenium \
    qemu-system-x86 kmod cpio xz-utils iproute2 e2fsprogs debian-archive-keyring
}

# Fails with a message if rpmbuild is missing and cannot be installed.
need_rpmbuild() {
  command -v rpmbuild >/dev/null || { ((EUID == 0)) && command -v apt-get >/dev/null && install_packages rpm; } ||
    { echo "rpmbuild was not found, so there is no RPM" >&2; return 1; }
}

# Configures a preset of CMakePresets.json with the tests, and builds it.
build_with_tests() {
  cmake --preset "$1" -D PINWATCH_BUILD_TESTS=ON >/dev/null
  cmake --build --preset "$1"
}

# quiet_build CMAKE FOLDER [OPTION...]: it prints only the parts that are off, unless it fails.
quiet_build() {
  mkdir -p "$2"
  { "$1" -S . -B "$2" "${@:3}" && "$1" --build "$2" -j "$(nproc)"; } >"$2/build.log" 2>&1 || { cat "$2/build.log" >&2; return 1; }
  sed -n 's/^-- \(pinwatch: \)/\1/p' "$2/build.log" >&2
}

# Runs a command. The times of all phases are printed when the script ends, however it does.
phase() {
  local start=$SECONDS
  trap 'printf "%s\n" "${phase_times[@]}" "$(printf "%5d s  in all" "$SECONDS")"' EXIT
  echo "== $1"
  "${@:2}"
  phase_times+=("$(printf '%5d s  %s' $((SECONDS - start)) "$1")")
}
phase_times=()

# Runs tests of the release build, one on each core. A guest runs alone.
run_tests() { ctest --test-dir build/release --output-on-failure --no-tests=error -j "$(nproc)" "$@"; }
