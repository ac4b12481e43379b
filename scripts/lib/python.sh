# shellcheck shell=bash
# The virtual environment: .venv, or $ATTND_VENV.

# Activates it, with the package and the named extra installed.
install_python() {
  local extra=$1 venv=${ATTND_VENV:-$PWD/.venv} python
  if [[ ! -x $venv/bin/pip ]]; then
    for python in python3 /usr/bin/python3 ''; do
      [[ $python ]] || die "the Python package needs Python 3.11 or newer, with venv."
      "$python" -c 'import ensurepip, sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
    done
    "$python" -m venv "$venv"
  fi
  export PATH=$venv/bin:$PATH

  # Installing generates the stubs, so do it again whenever they would change, or are gone.
  local stamp=$venv/.attnd-$extra inputs
  inputs=$(sha256sum "$PWD/pyproject.toml" client/python/build_stubs.py proto/attnd/v1/*.proto)
  if [[ $(cat "$stamp" 2>/dev/null) != "$inputs" || ! -f client/python/attnd/v1/tensor_pb2.py ]]; then
    say "Installing the Python package, with its extra '$extra', in $venv"
    pip install --quiet --no-compile --editable ".[$extra]"
    echo "$inputs" >"$stamp"
  fi
}
