# shellcheck shell=bash
# A server on a free port, which lasts as long as the calling shell.

# Takes attnd's path and flags. Exports ATTND_ADDRESS once it is ready.
start_server() {
  server_log=$(mktemp)
  "$@" --listen 127.0.0.1:0 --metrics off >"$server_log" 2>&1 &
  server_pid=$!
  trap stop_server EXIT
  until grep -q '^attnd: ready' "$server_log"; do
    kill -0 "$server_pid" 2>/dev/null || die "attnd didn't start: $(cat "$server_log")"
    sleep 0.1
  done
  ATTND_ADDRESS=$(sed -n 's/^attnd: listening on //p' "$server_log")
  export ATTND_ADDRESS
}

stop_server() {
  kill "$server_pid" 2>/dev/null || true
  wait "$server_pid" || cat "$server_log" >&2
  rm -f "$server_log"
}
