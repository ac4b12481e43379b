"""The Helm chart, as helm renders it."""

import os
import subprocess

import yaml

from servers import ROOT

CHART = ROOT / "deploy/helm/attnd"


class HelmError(Exception):
    pass


def render(*settings, release="attnd", values=os.devnull):
    """The objects, by kind and name. Each setting is as for --set."""
    command = ["helm", "template", release, CHART, "--namespace", "test", "--values", values]
    command += ["--set", ",".join(["image.repository=attnd", *settings])]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode:
        raise HelmError(done.stderr)
    return {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(done.stdout) if x}


def pod(workload):
    return workload["spec"]["template"]["spec"]


def container(workload):
    (only,) = pod(workload)["containers"]
    return only
