apiVersion: v2
name: attnd
description: Servers that hold attention state on GPUs, behind a proxy that routes to each session's owner
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.27.0-0" # For gRPC probes.
