# shellcheck shell=bash
# Sourced first by the scripts that build, from the repository's root.

# With these, clones in different folders share one compiler cache.
export CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1

say() { printf '\n==> %s\n' "$*"; }

die() {
  echo "$0: $*" >&2
  exit 1
}
