# For `promtool test rules`. In each case `a` should fire, and `b` should not.
# test_chart.py has the cases of AttndRestarted, which depend on the chart's labels.
rule_files: [../../deploy/helm/attnd/files/alerts.yaml]

tests:
  - name: an outage, and a restart
    interval: 1m
    input_series:
      - {series: 'up{job="attnd", instance="a"}', values: 0x20}
      - {series: 'up{job="attnd", instance="b"}', values: 1x17 0 0 0}
      - {series: 'up{job="attnd-proxy", instance="a"}', values: 0x20}
      - {series: 'up{job="other", instance="b"}', values: 0x20}
    promql_expr_test:
      - expr: &firing count by (alertname, instance, server) (ALERTS{alertstate="firing"})
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AttndDown", instance="a"}', value: 1}
          - {labels: '{alertname="AttndProxyDown", instance="a"}', value: 1}

  - name: a server that no proxy reaches, and one that one does
    interval: 1m
    input_series:
      - {series: 'haproxy_server_status{job="attnd-proxy", instance="p", server="a", state="UP"}', values: 0x20}
      - {series: 'haproxy_server_status{job="attnd-proxy", instance="p", server="a", state="MAINT"}', values: 1x20}
      - {series: 'haproxy_server_status{job="attnd-proxy", instance="p", server="b", state="UP"}', values: 0x20}
      - {series: 'haproxy_server_status{job="attnd-proxy", instance="q", server="b", state="UP"}', values: 1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AttndUnreachable", server="a"}', value: 1}]

  - name: a fault of the server's, and many of its clients'
    interval: 1m
    input_series:
      - {series: 'attnd_errors_total{instance="a", code="INTERNAL"}', values: 0x15 1x4}
      - {series: 'attnd_errors_total{instance="b", code="NOT_FOUND"}', values: 0+100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AttndInternalErrors", instance="a"}', value: 1}]

  - name: tiers above and below nine tenths, and full of what is unclaimed
    interval: 1m
    input_series:
      - {series: 'attnd_capacity_bytes{instance="a"}', values: 100x20}
      - {series: 'attnd_capacity_bytes{instance="b"}', values: 100x20}
      - {series: 'attnd_capacity_bytes{instance="c"}', values: 100x20}
      - {series: 'attnd_session_bytes{instance="a"}', values: 95x20}
      - {series: 'attnd_session_bytes{instance="b"}', values: 85x20}
      - {series: 'attnd_session_bytes{instance="c"}', values: 95x20}
      - {series: 'attnd_unclaimed_sessions{instance="a"}', values: 0x20}
      - {series: 'attnd_unclaimed_sessions{instance="b"}', values: 0x20}
      - {series: 'attnd_unclaimed_sessions{instance="c"}', values: 3x20}
    alert_rule_test:
      - alertname: AttndPoolNearlyFull
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: The tiers of a are 95% full.
              description: Add replicas, or raise --state-bytes. With no state folder, raise --host-cache-bytes.

  - name: steps that mostly wait for parked layers, that seldom do, and that are few
    interval: 1m
    input_series:
      - {series: 'attnd_paging_seconds_total{instance="a"}', values: 0+40x20}
      - {series: 'attnd_paging_seconds_total{instance="b"}', values: 0+20x20}
      - {series: 'attnd_paging_seconds_total{instance="c"}', values: 0+1x20}
      - {series: 'attnd_stage_seconds_sum{instance="a", stage="total"}', values: 0+60x20}
      - {series: 'attnd_stage_seconds_sum{instance="b", stage="total"}', values: 0+60x20}
      - {series: 'attnd_stage_seconds_sum{instance="c", stage="total"}', values: 0+1x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AttndPagingSlow", instance="a"}', value: 1}]

  - name: a disk that fails, lags and damages, and one that works
    interval: 1m
    input_series:
      - {series: 'attnd_checkpoints_total{instance="a", result="failed"}', values: 0x15 1x4}
      - {series: 'attnd_checkpoints_total{instance="b", result="committed"}', values: 0+100x20}
      - {series: 'attnd_checkpoint_lag_seconds{instance="a"}', values: 0+60x20}
      - {series: 'attnd_checkpoint_lag_seconds{instance="b"}', values: 60x20}
      - {series: 'attnd_damaged_reads_total{instance="a"}', values: 0x15 1x4}
      - {series: 'attnd_damaged_reads_total{instance="b"}', values: 0x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples:
          - {labels: '{alertname="AttndCheckpointsFailing", instance="a"}', value: 1}
          - {labels: '{alertname="AttndCheckpointsLate", instance="a"}', value: 1}
          - {labels: '{alertname="AttndDamagedPages", instance="a"}', value: 1}

  - name: refusals of 2% and of 0.5% of all requests
    interval: 1m
    input_series:
      - {series: 'attnd_errors_total{instance="a", code="RESOURCE_EXHAUSTED"}', values: 0+20x20}
      - {series: 'attnd_errors_total{instance="b", code="RESOURCE_EXHAUSTED"}', values: 0+5x20}
      - {series: 'attnd_requests_total{instance="a", method="Step"}', values: 0+1000x20}
      - {series: 'attnd_requests_total{instance="b", method="Step"}', values: 0+990x20}
      - {series: 'attnd_requests_total{instance="b", method="Forward"}', values: 0+10x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AttndRefusingWork", instance="a"}', value: 1}]

  - name: long waits, and long kernels
    interval: 1m
    input_series:
      - {series: 'attnd_stage_seconds_bucket{instance="a", stage="queue", le="1"}', values: 0+95x20}
      - {series: 'attnd_stage_seconds_bucket{instance="a", stage="queue", le="2.5"}', values: 0+100x20}
      - {series: 'attnd_stage_seconds_bucket{instance="a", stage="queue", le="+Inf"}', values: 0+100x20}
      - {series: 'attnd_stage_seconds_bucket{instance="b", stage="kernel", le="2.5"}', values: 0x20}
      - {series: 'attnd_stage_seconds_bucket{instance="b", stage="kernel", le="+Inf"}', values: 0+100x20}
    promql_expr_test:
      - expr: *firing
        eval_time: 20m
        exp_samples: [{labels: '{alertname="AttndQueueSlow", instance="a"}', value: 1}]
