# This file runs Shapward with PostgreSQL, Redis and an S3 server. See docs/service.md to generate the passwords in .env.
name: shapward

x-service-defaults: &service-defaults
  restart: unless-stopped
  # Enable log rotation: by default, Docker does not limit the log size.
  logging:
    driver: local
    options: {max-size: 100m, max-file: "10"}

x-shapward: &shapward
  <<: *service-defaults
  build: .
  init: true
  read_only: true
  tmpfs: [/tmp]
  cap_drop: [ALL]
  security_opt: ["no-new-privileges:true"]
  stop_grace_period: 40s
  env_file:
    - path: shapward.env
      required: false
  environment:
    SHAPWARD_DATABASE_URL: postgresql://shapward:${POSTGRES_PASSWORD:?set it in .env}@postgres:5432/shapward
    SHAPWARD_BROKER_URL: redis://:${REDIS_PASSWORD:?set it in .env}@redis:6379/0
    SHAPWARD_STORE_URL: s3://shapward:${S3_PASSWORD:?set it in .env}@shapward?endpoint=http://s3:8333&region=us-east-1
    # Docker passes the host's HTTP proxy settings to containers. Clear them so that S3 requests bypass the proxy.
    http_proxy: ""
  depends_on:
    postgres: {condition: service_healthy}
    redis: {condition: service_healthy}
    s3: {condition: service_healthy}

x-healthcheck-defaults: &healthcheck-defaults
  interval: 10s
  timeout: 10s
  retries: 3
  start_period: 60s

services:
  gateway:
    <<: *shapward
    command: [gateway, --port, "8000"]
    ports: ["${GATEWAY_ADDRESS:-127.0.0.1:8000}:8000"]
    networks: [inside, outside]
    volumes: ["gateway:/data"]
    healthcheck:
      <<: *healthcheck-defaults
      test:
        - CMD
        - python
        - -c
        - |
          from http.client import HTTPConnection
          gateway = HTTPConnection("127.0.0.1:8000")
          gateway.request("GET", "/readyz")
          raise SystemExit(gateway.getresponse().status != 200)

  worker:
    <<: *shapward
    command: [worker]
    networks: [inside]
    volumes: ["worker:/data"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD-SHELL, "find /data/alive -mmin -1 | grep -q ."]

  postgres:
    <<: *service-defaults
    image: postgres:17
    command: [postgres, -p, "5432"]
    environment:
      POSTGRES_USER: shapward
      POSTGRES_DB: shapward
      POSTGRES_PASSWORD: ${POSTGRES_PASSWORD:?set it in .env}
    networks: [inside]
    volumes: ["postgres:/var/lib/postgresql/data"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, pg_isready, -h, 127.0.0.1, -p, "5432", -U, shapward]

  # Redis persistence is disabled, because lost task messages are dispatched again.
  redis:
    <<: *service-defaults
    image: redis:7.2
    command: [redis-server, --port, "6379", --save, "", --requirepass, "${REDIS_PASSWORD:?set it in .env}"]
    environment:
      REDISCLI_AUTH: ${REDIS_PASSWORD:?set it in .env}
    networks: [inside]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, redis-cli, -e, -p, "6379", ping]

  s3:
    <<: *service-defaults
    image: chrislusf/seaweedfs:4.18
    command:
      - server
      - -dir=/data
      # The SeaweedFS components other than the S3 API have no authentication, so bind them to the loopback interface.
      - -ip=127.0.0.1
      - -ip.bind=127.0.0.1
      - -s3
      - -s3.ip.bind=0.0.0.0
      - -s3.port=8333
      - -s3.port.iceberg=0
      - -master.peers=none
      - -master.telemetry=false
      - -master.volumePreallocate=false
      - -master.volumeSizeLimitMB=256
      # Deleted data remains in a volume until compaction. The default threshold is a garbage fraction of 0.3.
      - -master.garbageThreshold=0.000000001
      - -volume.max=0
      - -volume.preStopSeconds=0
    environment:
      AWS_ACCESS_KEY_ID: shapward
      AWS_SECRET_ACCESS_KEY: ${S3_PASSWORD:?set it in .env}
      http_proxy: ""
    networks: [inside]
    volumes: ["s3:/data"]
    healthcheck:
      <<: *healthcheck-defaults
      test: [CMD, wget, -q, -O, /dev/null, "http://127.0.0.1:8333/healthz"]

networks:
  inside: {internal: true}
  outside:

volumes:
  gateway:
  worker:
  postgres:
  s3:
