{{- $name := include "attnd.name" . }}
{{- range $component := list "server" "proxy" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ $name }}-{{ $component }}
  labels: {{- include "attnd.labels" (list $ $component) | nindent 4 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- include "attnd.selector" (list $ $component) | nindent 6 }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "attnd.labels" (list . "server") | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- include "attnd.selector" (list . "server") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {{- include "attnd.selector" (list . "proxy") | nindent 14 }}
      ports:
        - port: grpc
    - ports:
        - port: metrics
{{- end }}
