# Laid over compose.yaml, for a host with no GPU.
services:
  attnd:
    build:
      target: cpu
    image: attnd:cpu
    deploy: !reset null
