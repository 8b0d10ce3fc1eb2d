# docker compose -f deploy/compose.yaml up -d
# To upgrade and keep the cache: docker compose -f deploy/compose.yaml up -d --build
#
# An engine's container runs as user 1000 on the same GPU, mounts the volume kvkeep_sockets at
# /run/kvkeep, and sets KVKEEP_RUNTIME_DIR to that path.
name: kvkeep

x-confined: &confined
  restart: unless-stopped
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]

x-daemon: &daemon
  <<: *confined
  read_only: true
  # Shutdown writes the disk backlog, and has its own timeout for a stalled disk.
  stop_grace_period: 1h
  deploy:
    resources:
      reservations:
        devices:
          - driver: nvidia
            device_ids: ["0"]
            capabilities: [gpu]

services:
  # Copies the programs to a volume for the keeper's next start, and exits.
  install:
    <<: *confined
    build: ..
    image: kvkeep-install
    restart: "no"
    user: "0"
    entrypoint:
      - sh
      - -ec
      - >-
        cd /programs; rm -rf new; cp -R /opt/kvkeep new; rm -rf current; mv new current
    healthcheck:
      disable: true
    network_mode: none
    environment:
      NVIDIA_VISIBLE_DEVICES: void
    volumes:
      - programs:/programs

  # Holds the cache's memory. Compose replaces a container whose image has changed, so this one has
  # an image that no build changes, and depends on no service. It uses the GPU and the disk only to
  # write the disk backlog, if it is stopped after the server was killed.
  keeper:
    <<: *daemon
    image: nvidia/cuda:13.0.2-base-ubuntu24.04
    user: "1000:1000"
    entrypoint:
      - sh
      - -ec
      - until test -x "$$0"; do sleep 1; done; exec "$$0" "$$@"
      - /programs/current/bin/kvkeepd
    command: [--role, keeper]
    network_mode: none
    environment:
      KVKEEP_RUNTIME_DIR: /run/kvkeep
      STATE_DIRECTORY: /var/cache/kvkeep
    volumes:
      - programs:/programs:ro
      - sockets:/run/kvkeep
      - disk:/var/cache/kvkeep
    healthcheck:
      test: [CMD, test, -S, /run/kvkeep/keeper.sock]
      interval: 5s
      start_period: 1m

  server:
    <<: *daemon
    build: ..
    image: kvkeep
    command: [--role, server, --config, /etc/kvkeep/kvkeep.yaml, --metrics-address, "0.0.0.0:9477"]
    depends_on:
      install:
        condition: service_completed_successfully
      keeper:
        condition: service_healthy
    volumes:
      - sockets:/run/kvkeep
      - disk:/var/cache/kvkeep
      - ./kvkeep.yaml:/etc/kvkeep/kvkeep.yaml:ro

  prometheus:
    <<: *confined
    image: prom/prometheus:v2.53.0
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - metrics:/prometheus

  # Anonymous read-only access on loopback, with login disabled.
  grafana:
    <<: *confined
    image: grafana/grafana:11.6.0
    ports: ["127.0.0.1:3000:3000"]
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_AUTH_DISABLE_LOGIN_FORM: "true"
      GF_SECURITY_DISABLE_INITIAL_ADMIN_CREATION: "true"
      GF_ANALYTICS_REPORTING_ENABLED: "false"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/kvkeep/dashboards/kvkeep.json
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/kvkeep.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/kvkeep.yaml:ro
      - ./grafana/dashboard.json:/etc/kvkeep/dashboards/kvkeep.json:ro

volumes:
  programs:
  sockets:
  disk:
  metrics:
