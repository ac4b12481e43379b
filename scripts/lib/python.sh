# shellcheck shell=bash
# The virtual environment: .venv, or $ATTND_VENV.

venv=${ATTND_VENV:-$PWD/.venv}

activate_python() {
  local python
  if [[ ! -x $venv/bin/pip ]]; then
    for python in python3 /usr/bin/python3 ''; do
      [[ $python ]] || die "the scripts need Python 3.11 or newer, with venv."
      "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv "$venv"
  fi
  export PATH=$venv/bin:$PATH
}

# Activates it, with the package and the named extras, such as test,lint, installed.
install_python() {
  local extras=$1
  activate_python

  # Installing generates the stubs, so do it again whenever they would change, or are gone.
  local extra inputs stale=
  inputs=$(sha256sum "$PWD/pyproject.toml" client/python/build_stubs.py proto/attnd/v1/*.proto)
  for extra in ${extras//,/ }; do
    [[ $(cat "$venv/.attnd-$extra" 2>/dev/null) == "$inputs" ]] || stale=yes
  done
  if [[ $stale || ! -f client/python/attnd/v1/tensor_pb2.py ]]; then
    say "Installing the Python package, with '$extras', in $venv"
    pip install --quiet --no-compile --editable ".[$extras]"
    for extra in ${extras//,/ }; do echo "$inputs" >"$venv/.attnd-$extra"; done
  fi
}
