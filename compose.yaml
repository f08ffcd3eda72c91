# The server on a GPU, with Prometheus on port 9090 and Grafana on port 3000: see docs/deploy.md.
name: glm-offload

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

services:
  server:
    <<: *confined
    image: glm-offload:0.2.0
    build:
      context: .
      target: gpu
    # The image is not published, so no registry is asked for this name.
    pull_policy: build
    command:
      - --model=${GLM_OFFLOAD_MODEL:?set it in .env, for example to zai-org/GLM-4.5}
      - --revision=${GLM_OFFLOAD_REVISION:-main}
    environment:
      GLM_OFFLOAD_TOKEN: ${GLM_OFFLOAD_TOKEN:?set it in .env, for example to the output of openssl rand -hex 32}
      HF_TOKEN: ${HF_TOKEN:-}
    ports:
      - ${GLM_OFFLOAD_PUBLISH:-127.0.0.1:50051}:50051
    volumes:
      - cache:/cache
    read_only: true
    # The drain takes up to 30 s, and Docker would wait for 10.
    stop_grace_period: 35s
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: 1, capabilities: [gpu]}

  prometheus:
    <<: *confined
    image: docker.io/prom/prometheus:v3.13.3
    command:
      - --config.file=/etc/prometheus/prometheus.yaml
      - --storage.tsdb.path=/prometheus
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/compose/prometheus.yaml:/etc/prometheus/prometheus.yaml:ro
      - ./deploy/helm/glm-offload/monitoring:/etc/prometheus/glm-offload:ro
      - prometheus:/prometheus
    read_only: true

  grafana:
    <<: *confined
    image: docker.io/grafana/grafana:13.2.4
    environment:
      # Anyone on this host may look, and there is no account with a default password.
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_ANONYMOUS_ORG_ROLE: Viewer
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/glm-offload/dashboard.json
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_ANALYTICS_CHECK_FOR_UPDATES: "false"
      GF_ANALYTICS_CHECK_FOR_PLUGIN_UPDATES: "false"
      GF_NEWS_NEWS_FEED_ENABLED: "false"
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/compose/grafana-datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
      - ./deploy/compose/grafana-dashboards.yaml:/etc/grafana/provisioning/dashboards/glm-offload.yaml:ro
      - ./deploy/helm/glm-offload/monitoring:/etc/grafana/glm-offload:ro

volumes:
  cache:
  prometheus:
