{{/* It begins each pod's name, and so each session's id, whose first dot must be its last. */}}
{{- define "attnd.name" -}}
{{- $name := ternary .Release.Name (print .Release.Name "-attnd") (contains "attnd" .Release.Name) -}}
{{- $name | replace "." "-" | trunc 52 | trimSuffix "-" -}}
{{- end -}}

{{/* These two take a list of the root and a component. */}}
{{- define "attnd.selector" -}}
app.kubernetes.io/name: attnd
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end -}}

{{- define "attnd.labels" -}}
{{ include "attnd.selector" . }}
app.kubernetes.io/version: {{ (first .).Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ (first .).Release.Service }}
{{- end -}}

{{/* What both kinds of pod have. It meets the Restricted Pod Security Standard. */}}
{{- define "attnd.pod" -}}
automountServiceAccountToken: false
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  runAsGroup: 10001
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.imagePullSecrets }}
imagePullSecrets: {{- toYaml . | nindent 2 }}
{{- end }}
{{- end -}}

{{- define "attnd.container" -}}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
ports:
  - name: grpc
    containerPort: 8471
  - name: metrics
    containerPort: 8472
{{- end -}}

{{/* Takes a list of a key of `flags` and its value. */}}
{{- define "attnd.flag" -}}
{{- $flag := first . }}
{{- $owned := "listen metrics device replica token-file allow-unauthenticated state-dir shutdown-grace" }}
{{- if or (has $flag (splitList " " $owned)) (hasPrefix "tls-" $flag) }}
{{- fail (printf "flags has %s, which the chart decides. See device, auth, tls, state and restartSeconds." $flag) }}
{{- end }}
{{- /* Helm reads a number as a float, and would print 1000000 as 1e+06. */}}
{{- printf "--%s=%v" $flag (ternary (last .) (int64 (last .)) (kindIs "string" (last .))) }}
{{- end -}}
