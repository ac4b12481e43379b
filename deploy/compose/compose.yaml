# One server on one GPU, with Prometheus and Grafana. Every port is on the host's loopback alone.
# Add `-f cpu.yaml` where there is no GPU.
name: attnd

services:
  attnd:
    build:
      context: ../..
      target: cuda
    image: attnd:cuda
    pull_policy: build
    restart: unless-stopped
    environment:
      ATTND_TOKEN_FILE: /run/secrets/token
      # The three tiers. Unless your shell sets these, they follow what is free.
      ATTND_POOL_BYTES:
      ATTND_HOST_CACHE_BYTES:
      ATTND_STATE_BYTES:
      ATTND_LOG_LEVEL:
      ATTND_LOG_FORMAT:
    secrets:
      - source: token
        mode: 0444 # The file is root's, and some releases of Compose would let no one else read it.
    volumes: ["state:/var/lib/attnd"]
    ports: ["127.0.0.1:8471:8471"]
    # Time to save the sessions, after which Docker kills the server.
    stop_grace_period: 10m
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    deploy:
      resources:
        reservations:
          devices:
            - driver: nvidia
              count: 1
              capabilities: [gpu]

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ../helm/attnd/files/alerts.yaml:/etc/prometheus/alerts.yaml:ro
      - prometheus:/prometheus
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    restart: unless-stopped
    depends_on: [prometheus]
    environment: # Anyone on the host may look, and no one can log in.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/attnd.json
    volumes:
      - ./grafana-source.yaml:/etc/grafana/provisioning/datasources/attnd.yaml:ro
      - ./grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/attnd.yaml:ro
      - ../helm/attnd/files/dashboard.json:/etc/grafana/dashboards/attnd.json:ro
    ports: ["127.0.0.1:3000:3000"]

secrets:
  token:
    environment: ATTND_TOKEN

volumes:
  state:
  prometheus:
