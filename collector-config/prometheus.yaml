global:
  scrape_interval: 2s
  evaluation_interval: 2s

rule_files: [rules.yaml]

scrape_configs:
  - job_name: collector
    # Keep each program's own `job` and `instance` in place of the Collector's.
    honor_labels: true
    static_configs:
      # The compose service. backends.sh puts a loopback address here.
      - targets: ["collector:8889"]
