groups:
  - name: attnd
    rules:
      - alert: AttndDown
        expr: up{job="attnd"} == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has not answered for 5 minutes."
          description: Its sessions are out of reach. Its log says why it stopped or can't start.

      # Also for a pod that was never scheduled, and so is no target of Prometheus's.
      - alert: AttndUnreachable
        expr: max by (namespace, server) (haproxy_server_status{job="attnd-proxy", state="UP"}) == 0
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: No proxy has reached {{ $labels.server }} for 5 minutes.
          description: Its sessions are out of reach. Look at its pod's events, and at DNS.

      - alert: AttndProxyDown
        expr: up{job="attnd-proxy"} == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The proxy {{ $labels.instance }} has not answered for 5 minutes.
          description: Clients can use only the other proxies.

      - alert: AttndInternalErrors
        expr: increase(attnd_errors_total{code="INTERNAL"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has answered INTERNAL."
          description: Its device may have failed, which takes every session back to its checkpoint. Read its log.

      # A planned restart makes a new pod, whose pod_uid makes a new series.
      - alert: AttndRestarted
        expr: changes(process_start_time_seconds{job="attnd"}[15m]) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has restarted in place."
          description: If it crashed, its sessions went back to their checkpoints. Read the log of its last run.

      # A full pool alone is usual, since it parks the rest. Unclaimed sessions would give way.
      - alert: AttndPoolNearlyFull
        expr: attnd_session_bytes / attnd_capacity_bytes * (attnd_unclaimed_sessions == bool 0) > 0.9
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: The tiers of {{ $labels.instance }} are {{ $value | humanizePercentage }} full.
          description: Add replicas, or raise --state-bytes. With no state folder, raise --host-cache-bytes.

      # A server that is nearly idle may well fetch a layer for most of its few steps.
      - alert: AttndPagingSlow
        expr: >-
          rate(attnd_paging_seconds_total[5m])
          / ignoring (stage) rate(attnd_stage_seconds_sum{stage="total"}[5m])
          * (rate(attnd_paging_seconds_total[5m]) > bool 0.1) > 0.5
        for: 15m
        labels:
          severity: warning
        annotations:
          summary: Steps on {{ $labels.instance }} wait for parked layers {{ $value | humanizePercentage }} of their time.
          description: Its busy sessions don't fit. Add replicas, or raise --pool-bytes or --host-cache-bytes.

      - alert: AttndCheckpointsFailing
        expr: increase(attnd_checkpoints_total{result="failed"}[10m]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has failed to write a checkpoint."
          description: A crash, or a stop, may lose what is new. Its log says what the disk answered.

      - alert: AttndCheckpointsLate
        expr: attnd_checkpoint_lag_seconds > 300
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: A crash of {{ $labels.instance }} would lose {{ $value | humanizeDuration }} of steps.
          description: Its disk doesn't keep up. Give it a faster one, or add replicas.

      - alert: AttndDamagedPages
        expr: increase(attnd_damaged_reads_total[1h]) > 0
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has read a damaged page from its disk."
          description: Its log names the sessions and the file. Check the disk.

      - alert: AttndRefusingWork
        expr: >-
          sum without (code) (rate(attnd_errors_total{code="RESOURCE_EXHAUSTED"}[5m]))
          / sum without (method) (rate(attnd_requests_total[5m])) > 0.01
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} has no room for {{ $value | humanizePercentage }} of its requests."
          description: Each refusal tells its client which limit it met. Raise that, or add replicas.

      - alert: AttndQueueSlow
        expr: histogram_quantile(0.99, rate(attnd_stage_seconds_bucket{stage="queue"}[5m])) > 1
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: Over 1% of requests wait more than a second for the device of {{ $labels.instance }}.
          description: Add replicas, or lower --max-call-work.
