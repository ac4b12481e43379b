{{- if .Values.monitoring.enabled }}
{{- $name := include "attnd.name" . }}
{{- $labels := merge (include "attnd.labels" (list . "monitoring") | fromYaml) .Values.monitoring.labels }}
{{- range $component, $job := dict "server" "attnd" "proxy" "attnd-proxy" }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "attnd.selector" (list $ $component) | nindent 6 }}
  endpoints:
    - port: metrics
      interval: {{ $.Values.monitoring.interval }}
      relabelings:
        # The alerts know their targets by this.
        - targetLabel: job
          replacement: {{ $job }}
        # A server keeps its name through a restart, but not its address.
        - targetLabel: instance
          sourceLabels: [__meta_kubernetes_namespace, __meta_kubernetes_pod_name]
          separator: /
        # A rollout replaces the pod, and a crash doesn't. AttndRestarted tells them apart by this.
        - targetLabel: pod_uid
          sourceLabels: [__meta_kubernetes_pod_uid]
{{- end }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  labels: {{- toYaml $labels | nindent 4 }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  labels:
    grafana_dashboard: "1"
    {{- include "attnd.labels" (list . "monitoring") | nindent 4 }}
data:
  attnd.json: | {{- .Files.Get "files/dashboard.json" | nindent 4 }}
{{- end }}
