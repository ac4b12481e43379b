{{- $name := include "attnd.name" . }}
{{- $server := list . "server" }}
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: {{ $name }}
  labels: {{- include "attnd.labels" $server | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  serviceName: {{ $name }}-servers
  # Servers don't know of each other, so they start together. Updates still go one at a time.
  podManagementPolicy: Parallel
  minReadySeconds: {{ .Values.minReadySeconds }}
  selector:
    matchLabels: {{- include "attnd.selector" $server | nindent 6 }}
  template:
    metadata:
      labels: {{- include "attnd.labels" $server | nindent 8 }}
      {{- with .Values.podAnnotations }}
      annotations: {{- toYaml . | nindent 8 }}
      {{- end }}
    spec:
      {{- include "attnd.pod" . | nindent 6 }}
      # Longer than --shutdown-grace, so that the server itself reports what it couldn't save.
      terminationGracePeriodSeconds: {{ add .Values.restartSeconds 10 }}
      {{- with .Values.runtimeClassName }}
      runtimeClassName: {{ . | quote }}
      {{- end }}
      nodeSelector: {{- toYaml .Values.nodeSelector | nindent 8 }}
      affinity: {{- toYaml .Values.affinity | nindent 8 }}
      tolerations: {{- toYaml .Values.tolerations | nindent 8 }}
      containers:
        - name: attnd
          {{- $repository := required "Set image.repository to where you pushed attnd's image." .Values.image.repository }}
          image: {{ printf "%s:%s" $repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          {{- include "attnd.container" . | nindent 10 }}
          env:
            - name: POD_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.name
          args:
            - --listen=0.0.0.0:8471
            - --metrics=0.0.0.0:8472
            - --replica=$(POD_NAME)
            - --device={{ .Values.device }}
            {{- if .Values.auth.enabled }}
            - --token-file=/etc/attnd/tokens
            {{- else }}
            - --allow-unauthenticated
            {{- end }}
            {{- if .Values.state.enabled }}
            - --state-dir=/var/lib/attnd
            {{- $unit := regexFind "[MGT]i?$" .Values.state.size }}
            {{- if and $unit (not (hasKey .Values.flags "state-bytes")) }}
            - --state-bytes={{ trimSuffix $unit .Values.state.size | float64 | mulf 0.9 }}{{ $unit }}B
            {{- end }}
            - --shutdown-grace={{ .Values.restartSeconds }}s
            {{- else }}
            - --state-dir=off
            {{- end }}
            {{- range $flag, $value := .Values.flags }}
            - {{ include "attnd.flag" (list $flag $value) | quote }}
            {{- end }}
          {{- $resources := deepCopy (.Values.resources | default dict) }}
          {{- if eq .Values.device "cuda" }}
          {{- $resources = mergeOverwrite $resources (dict "limits" (dict .Values.gpuResource 1)) }}
          {{- end }}
          resources: {{- toYaml $resources | nindent 12 }}
          # The port opens once the saved sessions are listed, or a folder of format 1 is migrated.
          startupProbe:
            grpc:
              port: 8471
            periodSeconds: 1
            failureThreshold: {{ add .Values.restartSeconds 60 }}
          readinessProbe:
            grpc:
              port: 8471
            periodSeconds: 5
            timeoutSeconds: 5
          # A server whose GPU fails exits by itself, and a busy one is better left alone.
          livenessProbe:
            grpc:
              port: 8471
            periodSeconds: 20
            timeoutSeconds: 10
            failureThreshold: 15
          volumeMounts:
            {{- if .Values.auth.enabled }}
            - name: tokens
              mountPath: /etc/attnd
              readOnly: true
            {{- end }}
            {{- if .Values.state.enabled }}
            - name: state
              mountPath: /var/lib/attnd
            {{- end }}
      {{- if .Values.auth.enabled }}
      volumes:
        - name: tokens
          secret:
            secretName: {{ .Values.auth.secretName | quote }}
            defaultMode: 0440
            items:
              - key: tokens
                path: tokens
      {{- end }}
  {{- if .Values.state.enabled }}
  volumeClaimTemplates:
    - metadata:
        name: state
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .Values.state.storageClassName }}
        storageClassName: {{ . | quote }}
        {{- end }}
        resources:
          requests:
            storage: {{ .Values.state.size | quote }}
  {{- end }}
---
# Gives each server the name by which the proxy finds it.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-servers
  labels: {{- include "attnd.labels" $server | nindent 4 }}
spec:
  clusterIP: None
  # So a restarted server's new address has spread by the time that it has loaded its sessions.
  publishNotReadyAddresses: true
  selector: {{- include "attnd.selector" $server | nindent 4 }}
  ports:
    - name: grpc
      port: 8471
    - name: metrics
      port: 8472
