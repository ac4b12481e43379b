# shellcheck shell=bash
# Debian's and Ubuntu's packages.

# What the server and the Python package need.
# shellcheck disable=SC2034  # The scripts that source this use it.
BUILD_PACKAGES=(
  ca-certificates ccache cmake g++ ninja-build pkg-config python3-venv
  libabsl-dev libcivetweb-dev libcli11-dev libdlpack-dev libgrpc++-dev libhwy-dev libjemalloc-dev libprotobuf-dev
  libspdlog-dev libsqlite3-dev libssl-dev libxxhash-dev libzip-dev nlohmann-json3-dev
  prometheus-cpp-dev protobuf-compiler protobuf-compiler-grpc zlib1g-dev
)
# shellcheck disable=SC2034
TEST_PACKAGES=(libgmock-dev libgtest-dev openssl patchelf)

# Installs those of the named packages that are missing.
apt_install() {
  command -v dpkg-query >/dev/null ||
    die "this needs Debian or Ubuntu. Elsewhere, follow docs/building.md."
  local package missing=() as_root=()
  for package; do
    [[ $(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null) == installed* ]] ||
      missing+=("$package")
  done
  ((${#missing[@]})) || return 0

  say "Installing ${missing[*]}"
  if ((EUID != 0)); then
    command -v sudo >/dev/null || die "there is no sudo. Install those packages as root."
    as_root=(sudo)
  fi
  # One broken source needn't stop us: the install says whether anything is really missing.
  "${as_root[@]}" apt-get update -qq || true
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive \
    apt-get install -qqy --no-install-recommends "${missing[@]}" >/dev/null ||
    die "apt failed. attnd needs Debian 12, Ubuntu 24.04 or newer."
}
