# Servers, each with one GPU.
replicas: 2
# cuda, or cpu with the image's cpu target.
device: cuda

image:
  # Where you pushed the image. Required.
  repository: ""
  # Defaults to the chart's appVersion.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# More of attnd's flags, without their dashes, such as pool-bytes: 40GiB or log-format: json.
flags: {}

auth:
  # With false, whoever reaches the proxy can use every session.
  enabled: true
  # A Secret of yours. Its key `tokens` has a token on each line, with any name and quotas.
  secretName: attnd-tokens

tls:
  # A Secret of the type kubernetes.io/tls, with which the proxy serves TLS.
  secretName: ""

state:
  # With false, a restart loses every session.
  enabled: true
  # Each server's volume. Its sessions may take nine tenths of it, in all the tiers together.
  # Kubernetes refuses an upgrade that changes this or the class.
  size: 100Gi
  # Defaults to the cluster's.
  storageClassName: ""

# The longest that a server may take to save what is new of its sessions.
restartSeconds: 600
# The pause between two servers' restarts. Keep it above the time for which the cluster's DNS caches.
# Kubernetes 1.34 honours it, but older ones may not, since these pods start in parallel.
minReadySeconds: 35

# What a server asks for, once, to get its GPU.
gpuResource: nvidia.com/gpu
# The rest. A server's defaults for host memory follow its memory limit, and together fit it.
# Its host cache gets about a tenth of a small limit and a quarter of a large one, unless `flags` has
# host-cache-bytes.
resources:
  requests:
    cpu: 2
    memory: 16Gi
  limits:
    memory: 16Gi
runtimeClassName: ""
nodeSelector: {}
affinity: {}
tolerations:
  - key: nvidia.com/gpu
    operator: Exists
    effect: NoSchedule
podAnnotations: {}

proxy:
  replicas: 2
  image: haproxy:2.6
  # Each proxy's. A client that stripes has up to ten.
  maxConnections: 4000
  clusterDomain: cluster.local
  resources:
    requests:
      cpu: 1
      memory: 512Mi
  nodeSelector: {}
  tolerations: []

service:
  type: ClusterIP
  port: 8471
  annotations: {}

networkPolicy:
  # Lets only the proxy reach a server's gRPC port, which has no TLS.
  enabled: true

monitoring:
  # A ServiceMonitor and a PrometheusRule, for the Prometheus Operator, and the dashboard as a
  # ConfigMap, for Grafana's sidecar.
  enabled: false
  # Those by which your Prometheus selects them, such as release: kube-prometheus-stack.
  labels: {}
  interval: 15s
