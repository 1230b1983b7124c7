# One machine of everything. Name your model server in deploy/fleetmeter.toml, then:
#
#   docker compose up --detach --wait
#   docker compose exec api fleetmeter key create --role admin
#   docker compose exec api fleetmeter key create --tenant acme
name: fleetmeter

x-health: &health
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60s

x-pipeline-health: &pipeline-health
  <<: *health
  test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://api:8401/healthz')"]

x-fleetmeter: &fleetmeter
  build: .
  init: true
  restart: unless-stopped
  # Time for the shipper's drain and the last commit.
  stop_grace_period: 30s
  environment:
    FLEETMETER_CONFIG: /etc/fleetmeter/fleetmeter.toml
    FLEETMETER_DATA: /data

x-settings: &settings ./deploy/fleetmeter.toml:/etc/fleetmeter/fleetmeter.toml:ro

services:
  kafka:
    image: apache/kafka:4.4.0
    restart: unless-stopped
    environment:
      KAFKA_NODE_ID: 1
      KAFKA_PROCESS_ROLES: broker,controller
      KAFKA_LISTENERS: PLAINTEXT://0.0.0.0:9092,CONTROLLER://127.0.0.1:9093
      KAFKA_ADVERTISED_LISTENERS: PLAINTEXT://kafka:9092
      KAFKA_LISTENER_SECURITY_PROTOCOL_MAP: PLAINTEXT:PLAINTEXT,CONTROLLER:PLAINTEXT
      KAFKA_CONTROLLER_LISTENER_NAMES: CONTROLLER
      KAFKA_CONTROLLER_QUORUM_VOTERS: 1@127.0.0.1:9093
      KAFKA_LOG_DIRS: /var/lib/kafka/data
      KAFKA_AUTO_CREATE_TOPICS_ENABLE: "false"
      KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR: 1
      KAFKA_OFFSETS_TOPIC_NUM_PARTITIONS: 1
      KAFKA_GROUP_INITIAL_REBALANCE_DELAY_MS: 0
      # With no replica, only the disk stands between an acknowledged record and a power cut.
      KAFKA_LOG_FLUSH_INTERVAL_MESSAGES: 1
    volumes:
      - kafka:/var/lib/kafka/data
    healthcheck:
      <<: *health
      test: [CMD, /opt/kafka/bin/kafka-broker-api-versions.sh, --bootstrap-server, "kafka:9092"]

  # Makes the proxy's key and Prometheus's at the first start. Nothing listens beyond loopback without keys.
  keys:
    <<: *fleetmeter
    restart: "no"
    command:
      - sh
      - -ec
      - |
        test -s /keys/node/key || fleetmeter key create --role node --name proxy > /keys/node/key
        test -s /keys/metrics/metrics_key || fleetmeter key create --role read-only --name prometheus > /keys/metrics/metrics_key
    volumes:
      - *settings
      - ledger:/data
      - node-key:/keys/node
      - metrics-key:/keys/metrics
    depends_on:
      kafka: {condition: service_healthy}

  worker:
    <<: *fleetmeter
    command: [fleetmeter, worker]
    volumes:
      - *settings
      - ledger:/data
    healthcheck: *pipeline-health
    depends_on:
      keys: {condition: service_completed_successfully}

  api:
    <<: *fleetmeter
    command: [fleetmeter, api]
    ports:
      - ${FLEETMETER_LISTEN:-127.0.0.1}:8401:8401
    volumes:
      - *settings
      - ledger:/data
    healthcheck: *pipeline-health
    depends_on:
      keys: {condition: service_completed_successfully}

  proxy:
    <<: *fleetmeter
    command: [sh, -ec, "FLEETMETER_NODE_KEY=$$(cat /keys/node/key) exec fleetmeter proxy"]
    # It exits as soon as its last call has ended.
    stop_grace_period: 61m
    ports:
      - ${FLEETMETER_LISTEN:-127.0.0.1}:8400:8400
    extra_hosts:
      - host.docker.internal:host-gateway
    volumes:
      - *settings
      - spool:/data
      - node-key:/keys/node:ro
    healthcheck:
      <<: *health
      test: [CMD, python, -c, "import urllib.request; urllib.request.urlopen('http://proxy:8400/healthz')"]
    depends_on:
      api: {condition: service_healthy}

  prometheus:
    image: prom/prometheus:v3.5.0
    restart: unless-stopped
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=0.0.0.0:9090
    # It asks for no key, so it stays on loopback.
    ports:
      - 127.0.0.1:9090:9090
    volumes:
      - ./deploy/prometheus:/etc/prometheus:ro
      - metrics-key:/run/secrets:ro
      - prometheus:/prometheus
    healthcheck:
      <<: *health
      test: [CMD, wget, --quiet, --spider, "http://prometheus:9090/-/ready"]
    depends_on:
      keys: {condition: service_completed_successfully}

  grafana:
    image: grafana/grafana:12.0.0
    restart: unless-stopped
    ports:
      - 127.0.0.1:3000:3000
    volumes:
      - ./deploy/grafana/provisioning:/etc/grafana/provisioning:ro
      - ./deploy/grafana/dashboards:/etc/grafana/dashboards:ro
      - grafana:/var/lib/grafana
    healthcheck:
      <<: *health
      test: [CMD, wget, --quiet, --spider, "http://grafana:3000/api/health"]

volumes:
  grafana:
  kafka:
  ledger:
  metrics-key:
  node-key:
  prometheus:
  spool:
