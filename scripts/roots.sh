# shellcheck shell=bash
# Makes conda environments and the root file systems of other platforms in build/roots, and runs commands in them. It is for
# scripts that have sourced lib.sh. A root is made again when its list of packages has changed.

roots=$PWD/build/roots

# Runs the rest of the arguments unless the folder was made by the same ones. They must fill it.
make_once() {
  local folder=$1
  [[ $(cat "$folder.made" 2>/dev/null) == "$*" ]] && return
  echo "Making $folder" >&2
  rm -rf "$folder" "$folder.made" && mkdir -p "${folder%/*}"
  "${@:2}" >"$folder.log" 2>&1 || { cat "$folder.log" >&2; return 1; }
  echo "$*" >"$folder.made"
}

# A user's micromamba is often a shell function, which sets this variable.
micromamba=${MAMBA_EXE:-micromamba}
has_micromamba() { command -v "$micromamba" >/dev/null; }

# conda_env NAME PACKAGE...
conda_env() {
  has_micromamba || { echo "This needs micromamba, which is not installed" >&2; return 1; }
  make_once "$roots/$1" "$micromamba" create -y --override-channels -c conda-forge -p "$roots/$1" "${@:2}"
}

# conda_compilers NAME: sets `compilers` to the options with which CMake uses that environment. Its GCC
# would put the environment first in the run path of everything that it links, so that is taken out.
conda_compilers() {
  local env=$roots/$1 tools
  tools=$env/bin/$(uname -m)-conda-linux-gnu
  sed -i 's/%{!static:-rpath [^}]*}//' "$env"/lib/gcc/*/*/specs
  # shellcheck disable=SC2034
  compilers=(-D CMAKE_C_COMPILER="$tools-gcc" -D CMAKE_CXX_COMPILER="$tools-g++"
    -D CMAKE_PREFIX_PATH="$env" -DCMAKE_{EXE,SHARED}_LINKER_FLAGS="-Wl,-rpath-link,$env/lib")
}

# The environment "portable", which builds against glibc 2.28. Later builds of libfabric lack its headers.
portable_tools() {
  local platform=linux-64
  [[ $(uname -m) == x86_64 ]] || platform=linux-$(uname -m)
  conda_env portable "gxx_$platform=12" "sysroot_$platform=2.28" cmake ninja rdma-core liburing libfabric=1.22 libunwind elfutils \
    cli11 fmt nlohmann_json simdjson
}

# portable_build FOLDER [CMAKE OPTION...]: what it installs does not depend on that environment.
portable_build() {
  local compilers
  conda_compilers portable
  quiet_build "$roots/portable/bin/cmake" "$1" -G Ninja -D CMAKE_MAKE_PROGRAM="$roots/portable/bin/ninja" "${compilers[@]}" \
    -D CMAKE_BUILD_TYPE=Release -D CMAKE_CXX_FLAGS_RELEASE='-O2 -DNDEBUG' -D PINWATCH_PORTABLE=ON -D PINWATCH_REQUIRE_ALL=ON "${@:2}"
}

# debian_root NAME SUITE ARCHITECTURE PACKAGE...
# A root of another architecture is only unpacked, because its programs cannot run here. With a suite
# of backports, a package comes from there only if it is given as NAME/SUITE.
debian_root() {
  local variant=apt mirrors=("$(debian_mirror)")
  [[ $2 != *-backports ]] || mirrors+=("deb ${mirrors[0]} $2 main")
  [[ $3 == "$(dpkg --print-architecture)" ]] || variant=extract
  install_packages mmdebstrap bubblewrap debian-archive-keyring
  # A mirror's copy of a suite may be past its date. Its signature is still checked.
  make_once "$roots/$1" mmdebstrap --variant=$variant --architectures="$3" --include="libc6 ${*:4}" \
    --aptopt='Acquire::Check-Valid-Until "false"' --keyring=/usr/share/keyrings/debian-archive-keyring.gpg \
    "${2%-backports}" "$roots/$1" "${mirrors[@]}"
}

# kernel_root SUITE: the root kernel-SUITE, with the headers of that suite's kernel and their compiler.
kernel_root() { debian_root "kernel-$1" "$1" amd64 "linux-headers-amd64/$1" gcc make perl dkms openssl rpm; }

# sysroot_root NAME ENV: the glibc that the environment builds against, with its programs as /usr/bin.
# conda-forge takes that glibc from a rebuild of RHEL.
sysroot_root() {
  install_packages bubblewrap
  rm -rf "${roots:?}/$1" && mkdir -p "$roots/$1"/{usr,etc,var/tmp}
  cp -a "$roots/$2"/x86_64-conda-linux-gnu/sysroot/{lib64,sbin} "$roots/$1/"
  ln -s "$roots/$2/bin" "$roots/$1/bin"
  ln -s ../bin "$roots/$1/usr/bin"
  ln -sf bash "$roots/$2/bin/sh"
  ln -sf x86_64-conda-linux-gnu-gcc "$roots/$2/bin/cc"
}

# in_root NAME [BWRAP OPTION...] COMMAND...: the checkout is there too, at the same path.
in_root() {
  mkdir -p "$roots/$1$PWD"
  bwrap --bind "$roots/$1" / --dev-bind /dev /dev --proc /proc --ro-bind /sys /sys --perms 1777 --tmpfs /tmp \
    --bind "$PWD" "$PWD" --die-with-parent --clearenv --setenv PATH /usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    --setenv HOME /tmp --setenv LANG C.UTF-8 "${@:2}"
}
