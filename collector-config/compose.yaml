# docker compose -f collector-config/compose.yaml up
name: tracing-gpu

services:
  collector:
    image: otel/opentelemetry-collector-contrib:0.165.0
    command: ["--config=/etc/collector.yaml"]
    environment:
      BIND_HOST: 0.0.0.0
      JAEGER_HOST: jaeger
    volumes: ["./collector.yaml:/etc/collector.yaml:ro"]
    ports: ["127.0.0.1:4317:4317", "127.0.0.1:4318:4318"]
    depends_on: [jaeger]

  jaeger:
    image: jaegertracing/jaeger:2.12.0
    command: ["--config=/etc/jaeger.yaml"]
    environment:
      BIND_HOST: 0.0.0.0
    volumes: ["./jaeger.yaml:/etc/jaeger.yaml:ro"]
    ports: ["127.0.0.1:16686:16686"]

  prometheus:
    image: prom/prometheus:v3.13.7
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --enable-feature=created-timestamp-zero-ingestion,exemplar-storage
      - --web.enable-otlp-receiver
    volumes:
      - ./prometheus.yaml:/etc/prometheus/prometheus.yml:ro
      - ./rules.yaml:/etc/prometheus/rules.yaml:ro
    ports: ["127.0.0.1:9090:9090"]
    depends_on: [collector]
