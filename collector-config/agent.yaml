# A Collector for each node. Its ranks send to it on loopback, and it passes everything to a gateway
# over one compressed connection, holding it through the gateway's outages.
# It needs GATEWAY_ENDPOINT, and GATEWAY_INSECURE=true for a gateway with no TLS.
receivers:
  otlp:
    protocols:
      grpc:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_GRPC_PORT:-4317}
      http:
        endpoint: ${env:BIND_HOST:-127.0.0.1}:${env:OTLP_HTTP_PORT:-4318}

processors:
  # The node's memory is the job's.
  memory_limiter:
    check_interval: 1s
    limit_mib: 512
  batch:
    timeout: 1s
    send_batch_size: 1024
    send_batch_max_size: 2048

exporters:
  # Send each node to one gateway always: its series must not move between gateways.
  otlp_grpc/gateway:
    endpoint: ${env:GATEWAY_ENDPOINT}
    compression: gzip
    tls:
      insecure: ${env:GATEWAY_INSECURE:-false}
    sending_queue:
      queue_size: 200

service:
  telemetry:
    metrics:
      level: none
  pipelines:
    traces: &forward
      receivers: [otlp]
      processors: [memory_limiter, batch]
      exporters: [otlp_grpc/gateway]
    metrics: *forward
    logs: *forward
