"""The chart's pods as processes: real servers behind a real HAProxy, all on loopback.

The proxy's config and the servers' arguments are those that the chart renders, with only addresses
and paths changed. As in Kubernetes, a server that restarts gets a new address.
"""

import contextlib
import itertools
import os
import re
import signal
import socket
import subprocess
import time
import urllib.request

import attnd
from chart import container, render
from names import serve_names
from servers import BIN, run

TOKEN = "a-token-for-these-tests"
REPLICAS = ["attnd-0", "attnd-1", "attnd-2"]
_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
# Of all clusters, since two may draw the same port.
_unused_hosts = (f"127.0.1.{n}" for n in itertools.count(1))


def fetch(url):
    with _direct.open(url, timeout=30) as reply:
        return reply.read().decode()


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)
        ]
        return [x.getsockname()[1] for x in sockets]


def wait_for(condition, what):
    """Gives the condition's first true value. Until then it may fail to connect."""
    deadline = time.monotonic() + 60
    while time.monotonic() < deadline:
        with contextlib.suppress(OSError):
            if value := condition():
                return value
        time.sleep(0.05)
    raise TimeoutError(f"A minute went by without {what}.")


def certify(certificate, key):
    """Makes a self-signed certificate for 127.0.0.1."""
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=attnd"
    more = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", certificate, "-keyout", key]
    subprocess.run([*command.split(), *more], check=True, capture_output=True)


def substitute(text, changes):
    for old, new in changes.items():
        assert old in text, f"the chart no longer has {old}"
        text = text.replace(old, str(new))
    return text


@contextlib.contextmanager
def background(*command):
    with subprocess.Popen(command) as process:
        try:
            yield process
        finally:
            process.terminate()


class Cluster(contextlib.ExitStack):
    def __init__(self, folder, *settings):
        super().__init__()
        self.folder = folder
        self._objects = render("replicas=3", "device=cpu", "flags.pool-bytes=256MiB", *settings)
        self._grpc_port, self._metrics_port, front, metrics = free_ports(4)
        self.address, self.proxy_metrics = f"127.0.0.1:{front}", f"127.0.0.1:{metrics}"
        self._hosts, self._servers = {}, {}

    def start(self):
        (self.folder / "tokens").write_text(TOKEN)
        for replica in REPLICAS:
            (self.folder / replica / "lost+found").mkdir(parents=True)  # As on a new volume.
            self.start_server(replica)
        config = self._objects["ConfigMap", "attnd-proxy"]["data"]["haproxy.cfg"]
        changes = {
            "parse-resolv-conf": f"nameserver dns {self.enter_context(serve_names(self._hosts))}",
            "bind :8471": f"bind {self.address}",
            "bind :8472": f"bind {self.proxy_metrics}",
            ":8471\n": f":{self._grpc_port}\n",
        }
        config = substitute(config, changes).replace("/etc/haproxy", str(self.folder))
        (self.folder / "haproxy.cfg").write_text(config)
        subprocess.run(["haproxy", "-c", "-f", self.folder / "haproxy.cfg"], check=True)
        self._start_proxy()
        return self

    def start_server(self, replica):
        host = self._hosts[self._name(replica)] = next(_unused_hosts)
        changes = {
            "0.0.0.0:8471": f"{host}:{self._grpc_port}",
            "0.0.0.0:8472": f"{host}:{self._metrics_port}",
            "$(POD_NAME)": replica,
            "/etc/attnd": self.folder,
            "/var/lib/attnd": self.folder / replica,
        }
        arguments = "\n".join(container(self._objects["StatefulSet", "attnd"])["args"])
        command = [BIN / "attnd", *substitute(arguments, changes).split("\n")]
        self._servers[replica], _ = self.enter_context(run(command))

    def freeze_server(self, replica):
        self._servers[replica].send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self._servers[replica].pid, os.WSTOPPED)  # For all its threads.

    def stop_server(self, replica, how=signal.SIGTERM):
        """Gives its exit status."""
        self._servers[replica].send_signal(how)
        status = self._servers[replica].wait()
        del self._hosts[self._name(replica)]
        return status

    def restart_server(self, replica):
        assert self.stop_server(replica) == 0
        self.start_server(replica)
        self.wait_until_reached(replica)

    def wait_until_reached(self, *replicas):
        """The proxy may still take a server to be up at its old address."""
        for replica in replicas:
            wait_for(lambda r=replica: self.attnctl("info", replica=r).returncode == 0, replica)
        wait_for(lambda: self.up() >= set(replicas), "the proxy finding its servers healthy")

    def restart_proxy(self):
        self._proxy.terminate()
        self._proxy.wait()
        self._start_proxy()

    def up(self):
        """The servers that the proxy takes to be."""
        page = fetch(f"http://{self.proxy_metrics}/metrics")
        return set(re.findall(r'haproxy_server_status\{.*server="(.*)",state="UP"\} 1', page))

    def metrics_address(self, replica):
        return f"{self._hosts[self._name(replica)]}:{self._metrics_port}"

    def requests(self, method):
        """How many each server has had since it started."""
        pages = {x: fetch(f"http://{self.metrics_address(x)}/metrics") for x in REPLICAS}
        pattern = re.compile(rf'attnd_requests_total\{{method="{method}"\}} (\d+)')
        return {replica: int(pattern.search(page)[1]) for replica, page in pages.items()}

    def connect(self, **options):
        """As from another host, where there is no local socket to bypass the proxy."""
        return attnd.connect(self.address, **{"path": "striped", "token": TOKEN} | options)

    def attnctl(self, *arguments, replica=""):
        variables = {"ADDRESS": self.address, "PATH": "striped", "TOKEN": TOKEN, "REPLICA": replica}
        if (authority := self.folder / "tls.crt").exists():
            variables["TLS_CA"] = str(authority)
        environment = os.environ | {f"ATTND_{name}": value for name, value in variables.items()}
        command = [BIN / "attnctl", *arguments]
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)

    def _name(self, replica):
        service = self._objects["StatefulSet", "attnd"]["spec"]["serviceName"]
        return f"{replica}.{service}.test.svc.cluster.local"

    def _start_proxy(self):
        *command, _ = container(self._objects["Deployment", "attnd-proxy"])["command"]
        self._proxy = self.enter_context(background(*command, self.folder / "haproxy.cfg"))
        wait_for(lambda: fetch(f"http://{self.proxy_metrics}/healthz"), "the proxy")
        self.wait_until_reached(*REPLICAS)
