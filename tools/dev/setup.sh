# shellcheck shell=bash
# Installs what ./dev needs: libraries from the distribution, and Bazel and Python packages into a
# cache outside the checkout.

readonly CACHE=${XDG_CACHE_HOME:-$HOME/.cache}/gradwire
readonly VENV=$CACHE/venv
readonly SERVERS=$CACHE/servers
readonly DUCKDB_HOME=$CACHE/duckdb
# From version 21 clang-tidy skips the system's headers, which is where Debian's spends its time.
readonly CLANG_TIDY_VERSION=22
readonly CLANG_TIDY_HOME=$CACHE/clang-tidy-$CLANG_TIDY_VERSION
# The packed GPU check has the Python package for this version.
readonly PACKED_PYTHON=$CACHE/python-3.12
readonly REQUIREMENTS=$PWD/tools/dev/requirements.txt
readonly CONDA_INSTALL=$PWD/tools/dev/conda_install.py
BAZEL_VERSION=$(<.bazelversion)
readonly BAZEL_VERSION BAZEL_HOME=$CACHE/bazel-$BAZEL_VERSION

declare -rA PACKAGES=(
  [build]="ca-certificates g++ pkg-config protobuf-compiler libprotobuf-dev libgrpc++-dev
    libabsl-dev libc-ares-dev libre2-dev libssl-dev libdnnl-dev libhwy-dev libxxhash-dev zlib1g-dev
    nlohmann-json3-dev libonnx-dev libzip-dev libfast-float-dev libgtest-dev libgmock-dev
    libcpp-httplib-dev libcsv-dev libutf8proc-dev pybind11-dev python3-dev patchelf"
  [data]="dataset-fashion-mnist"
  [testdata]="libonnx-testdata libblas-dev iproute2 openssl curl"
  [clusters]="slurm-wlm munge openmpi-bin iproute2 openssl curl"
  [bench]="libopenmpi-dev openmpi-bin wrk"
  [fresh]="debootstrap git"
  [fuzz]="clang libclang-rt-dev libomp-dev"
  [model]="spin gcc libc6-dev"
  [python]="python3-venv"
  [lint]="clang-format shellcheck git"
)

# The oldest versions with which Gradwire is built, which are Debian 12's.
declare -rA OLDEST=(
  [g++]=12 [libprotobuf-dev]=3.21 [protobuf-compiler]=3.21 [libgrpc++-dev]=1.51
  [libabsl-dev]=20220623 [libssl-dev]=3.0 [libdnnl-dev]=2.6 [libhwy-dev]=1.0 [libonnx-dev]=1.12
  [libcpp-httplib-dev]=0.11 [pybind11-dev]=2.10
)

has() { command -v "$1" >/dev/null; }

installed_version() { dpkg-query -W -f='${Version}\n' "$1" | head -n 1; }

offered_version() {
  LC_ALL=C apt-cache policy "$1" | awk '$1 == "Candidate:" && $2 != "(none)" { print $2; exit }'
}

# Usage: check_versions COMMAND PACKAGE..., where COMMAND prints a package's version.
# Exits if any of the packages is too old.
check_versions() {
  local package version faults=()
  for package in "${@:2}"; do
    if [[ -z ${OLDEST[$package]:-} ]]; then continue; fi
    version=$("$1" "$package") || true
    if ! dpkg --compare-versions "${version#*:}" ge "${OLDEST[$package]}"; then
      faults+=("  $package ${OLDEST[$package]} or later, and this system has ${version:-none}")
    fi
  done
  if ((${#faults[@]} == 0)); then return; fi
  printf '%s\n' "./dev has installed nothing, because Gradwire needs:" "${faults[@]}" \
    "Use Debian 12, Ubuntu 24.04 or a later release, if need be in a container." >&2
  exit 1
}

install_packages() {
  local apt=(env DEBIAN_FRONTEND=noninteractive apt-get -qq)
  if ((EUID != 0)); then apt=(sudo "${apt[@]}"); fi
  "${apt[@]}" update
  check_versions offered_version "$@"
  "${apt[@]}" install -y --no-install-recommends "$@" >/dev/null
}

# Usage: install_conda FOLDER SPEC...
install_conda() {
  rm -rf "$1"
  if has micromamba; then
    micromamba create -y -q -p "$1" --override-channels -c conda-forge "${@:2}"
  else
    /usr/bin/python3 -m venv --clear "$CACHE/rattler"
    "$CACHE/rattler/bin/pip" install -q 'py-rattler==0.30.*'
    "$CACHE/rattler/bin/python" "$CONDA_INSTALL" "$@"
  fi
  touch "$1/complete"
}

# Usage: require_conda FOLDER SPEC...
require_conda() {
  if [[ -e $1/complete ]]; then return; fi
  echo "./dev will install from conda-forge, into $1: ${*:2}" >&2
  install_conda "$@"
}

require_servers() { require_conda "$SERVERS" etcd kubernetes-server kubernetes-client prometheus; }

# The programs start DuckDB's when they are given a Parquet file.
require_duckdb() { require_conda "$DUCKDB_HOME" duckdb-cli; }

# The other two packages hold the compiler's own headers and omp.h.
require_clang_tidy() {
  require_conda "$CLANG_TIDY_HOME" "clang-tools=$CLANG_TIDY_VERSION" "clang-$CLANG_TIDY_VERSION" \
    llvm-openmp
}

require_packed_python() { require_conda "$PACKED_PYTHON" "python=${PACKED_PYTHON##*-}" numpy; }

install_python() {
  if [[ ! -x $VENV/bin/pip ]]; then /usr/bin/python3 -m venv --clear "$VENV"; fi
  "$VENV/bin/pip" install -q -r "$REQUIREMENTS"
  cp "$REQUIREMENTS" "$VENV/requirements.txt"
}

# Usage: require_peers NAME... Each gets an environment of its own, since their needs conflict.
# A peer's packages are in NAME.txt, and any that must come without their own in NAME.no-deps.txt.
require_peers() {
  local name lists home
  for name in "$@"; do
    lists=("tools/bench/peers/$name.txt") home=$CACHE/peers/$name
    if [[ -e ${lists[0]%.txt}.no-deps.txt ]]; then lists+=("${lists[0]%.txt}.no-deps.txt"); fi
    if cat "${lists[@]}" | cmp -s - "$home/requirements.txt"; then continue; fi
    echo "./dev will install $name from PyPI, into $home" >&2
    /usr/bin/python3 -m venv --clear "$home"
    "$home/bin/pip" install -q -r "${lists[0]}"
    if ((${#lists[@]} > 1)); then "$home/bin/pip" install -q --no-deps -r "${lists[1]}"; fi
    cat "${lists[@]}" >"$home/requirements.txt"
  done
}

# Usage: require GROUP..., with the keys of PACKAGES. Says all that it will install, then does.
require() {
  local groups=("$@") present=() missing=() want_bazel='' want_python='' group package
  if ! has dpkg-query; then
    echo "./dev installs packages on Debian and Ubuntu only; see docs/contributing.md." >&2
    exit 1
  fi
  # Bazelisk replaces conda-forge's Bazel, but the linters also need its buildifier.
  if [[ ! -e $BAZEL_HOME/complete ]] && { ! has bazelisk || [[ " $* " == *" lint "* ]]; }; then
    want_bazel=1
    if ! has micromamba && [[ " $* " != *" python "* ]]; then groups+=(python); fi
  fi
  if [[ " $* " == *" python "* ]] && ! cmp -s "$REQUIREMENTS" "$VENV/requirements.txt"; then
    want_python=1
  fi
  for group in "${groups[@]}"; do
    for package in ${PACKAGES[$group]}; do
      if [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) != installed ]]; then
        missing+=("$package")
      else
        present+=("$package")
      fi
    done
  done
  check_versions installed_version "${present[@]}"
  if [[ -z ${missing[*]}$want_bazel$want_python ]]; then return; fi

  {
    echo "./dev will install:"
    if [[ ${missing[*]} ]]; then echo "  with apt-get: ${missing[*]}"; fi
    if [[ $want_bazel ]]; then
      echo "  from conda-forge, into $BAZEL_HOME: Bazel $BAZEL_VERSION and buildifier"
    fi
    if [[ $want_python ]]; then
      echo "  from PyPI, into $VENV: $(grep -o '^[a-z][a-z0-9-]*' "$REQUIREMENTS" | xargs)"
    fi
  } >&2
  mkdir -p "$CACHE"
  if [[ ${missing[*]} ]]; then install_packages "${missing[@]}"; fi
  if [[ $want_bazel ]]; then install_conda "$BAZEL_HOME" "bazel=$BAZEL_VERSION" buildifier; fi
  if [[ $want_python ]]; then install_python; fi
}

# Prints the path of a bazelrc under which all checkouts share what has been compiled. Bazel does not
# see the system's headers and compilers change, so each set of their versions has its own cache.
# Tests always run, and linking is quicker than storing its large outputs.
shared_cache_options() {
  local versions folder
  # shellcheck disable=SC2086
  versions=$({
    dpkg-query -W libc6-dev ${PACKAGES[build]}
    g++ --version
    "${CUDA_HOME:-/usr/local/cuda}/bin/nvcc" --version || nvcc --version || true
  } 2>/dev/null | cksum)
  folder=$CACHE/compiled/${versions%% *}
  if [[ ! -e $folder/bazelrc ]]; then
    rm -rf "$CACHE/compiled"
    mkdir -p "$folder"
    cat >"$folder/bazelrc" <<END
build '--disk_cache=$folder/actions'
build --experimental_guard_against_concurrent_changes
build --experimental_disk_cache_gc_max_size=8G --experimental_disk_cache_gc_idle_delay=10s
build '--modify_execution_info=^(TestRunner|CppLink|CppArchive)$=+no-cache'
END
  fi
  echo "$folder/bazelrc"
}

# conda-forge's `bazel` wrapper splits quoted arguments, its Bazel needs its own JDK, and its folder
# must stay off PATH because it holds another protoc.
bazel() {
  set -- "--bazelrc=$(shared_cache_options)" "$@"
  if has bazelisk; then
    bazelisk "$@"
  else
    local install_base=("$BAZEL_HOME"/share/bazel/install/*/)
    "$BAZEL_HOME/bin/bazel-real" "--output_user_root=$CACHE/output" \
      "--install_base=${install_base[0]%/}" "--server_javabase=$BAZEL_HOME/lib/jvm" "$@"
  fi
}
