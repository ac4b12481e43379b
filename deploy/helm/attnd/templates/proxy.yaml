{{- $name := include "attnd.name" . }}
{{- $proxy := list . "proxy" }}
{{- $config := tpl (.Files.Get "files/haproxy.cfg") . }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "attnd.labels" $proxy | nindent 4 }}
data:
  haproxy.cfg: | {{- $config | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "attnd.labels" $proxy | nindent 4 }}
spec:
  replicas: {{ .Values.proxy.replicas }}
  # All at once, so that proxies disagree on the set of servers as briefly as can be.
  strategy:
    rollingUpdate:
      maxSurge: 100%
      maxUnavailable: 0
  selector:
    matchLabels: {{- include "attnd.selector" $proxy | nindent 6 }}
  template:
    metadata:
      labels: {{- include "attnd.labels" $proxy | nindent 8 }}
      annotations:
        checksum/config: {{ sha256sum $config }}
    spec:
      {{- include "attnd.pod" . | nindent 6 }}
      nodeSelector: {{- toYaml .Values.proxy.nodeSelector | nindent 8 }}
      tolerations: {{- toYaml .Values.proxy.tolerations | nindent 8 }}
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- include "attnd.selector" $proxy | nindent 14 }}
      containers:
        - name: haproxy
          image: {{ .Values.proxy.image | quote }}
          command: [haproxy, -W, -db, -f, /etc/haproxy/haproxy.cfg]
          {{- include "attnd.container" . | nindent 10 }}
          resources: {{- toYaml .Values.proxy.resources | nindent 12 }}
          readinessProbe:
            httpGet:
              path: /healthz
              port: metrics
            initialDelaySeconds: 2 # It looks the servers up meanwhile.
            periodSeconds: 2
          livenessProbe:
            httpGet:
              path: /healthz
              port: metrics
            timeoutSeconds: 5
          lifecycle:
            preStop: # New connections still come until every node knows that it is going.
              exec:
                command: [sleep, "5"]
          volumeMounts:
            - name: config
              mountPath: /etc/haproxy
              readOnly: true
      volumes:
        - name: config
          projected:
            defaultMode: 0440
            sources:
              - configMap:
                  name: {{ $name }}-proxy
              {{- with .Values.tls.secretName }}
              - secret:
                  name: {{ . | quote }}
                  items: # HAProxy looks for a certificate's key under this name.
                    - key: tls.crt
                      path: tls.crt
                    - key: tls.key
                      path: tls.crt.key
              {{- end }}
---
# What clients connect to.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "attnd.labels" (list . "front") | nindent 4 }}
  {{- with .Values.service.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- include "attnd.selector" $proxy | nindent 4 }}
  ports:
    - name: grpc
      port: {{ .Values.service.port }}
      targetPort: grpc
---
# Apart from the above, which may be reachable from outside.
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}-proxy
  labels: {{- include "attnd.labels" $proxy | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "attnd.selector" $proxy | nindent 4 }}
  ports:
    - name: metrics
      port: 8472
