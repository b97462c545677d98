#!/usr/bin/env bash
# Runs a real Collector, Jaeger and Prometheus on loopback, without Docker.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: backends.sh install | start | restart | stop

  install  build the Collector and Jaeger with Go, and unpack Debian's Prometheus
  start    install what is missing, start all three and wait until they answer
  restart  start the Collector again, after a change to collector.yaml or a crash
  stop     stop what `start` started

Settings, with their defaults:
  BACKENDS_HOME=~/.cache/tracing-gpu/backends  the programs; one placed in its bin/ is used as it is
  BACKENDS_RUN=$BACKENDS_HOME/run              logs, data and process ids
  OTLP_GRPC_PORT=4317  OTLP_HTTP_PORT=4318  JAEGER_PORT=16686  PROMETHEUS_PORT=9090
  JAEGER_OTLP_PORT=14317  JAEGER_GRPC_PORT=16685  SCRAPE_PORT=8889
TEXT
}

readonly COLLECTOR_VERSION=v0.165.0 # as in collector-components.yaml
readonly JAEGER_VERSION=v1.75.0     # the Go module's name for Jaeger 2.12

config=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=$(realpath -m "${BACKENDS_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/tracing-gpu/backends}")
run=$(realpath -m "${BACKENDS_RUN:-$home/run}")
bin=$home/bin
export BIND_HOST=127.0.0.1 JAEGER_HOST=127.0.0.1
export OTLP_GRPC_PORT=${OTLP_GRPC_PORT:-4317} OTLP_HTTP_PORT=${OTLP_HTTP_PORT:-4318}
export JAEGER_PORT=${JAEGER_PORT:-16686} JAEGER_GRPC_PORT=${JAEGER_GRPC_PORT:-16685}
export JAEGER_OTLP_PORT=${JAEGER_OTLP_PORT:-14317} SCRAPE_PORT=${SCRAPE_PORT:-8889}
PROMETHEUS_PORT=${PROMETHEUS_PORT:-9090}

fail() {
    echo "backends.sh: $*" >&2
    exit 1
}

need() {
    command -v "$1" >/dev/null || fail "$1 is not installed; $2"
}

# Enters an empty folder. Call it in a subshell, whose exit removes the folder.
enter_scratch() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
}

install_collector() (
    need go "the Collector is built with it (or put a release binary at $bin/otelcol)"
    echo "Building the Collector; this takes a few minutes, once."
    enter_scratch
    GOBIN=$PWD go install "go.opentelemetry.io/collector/cmd/builder@$COLLECTOR_VERSION"
    env "dist.output_path=$PWD/out" ./builder --config "$config/collector-components.yaml"
    mv out/otelcol "$bin/otelcol"
)

install_jaeger() (
    need go "Jaeger is built with it (or put a release binary at $bin/jaeger)"
    echo "Building Jaeger; this takes a few minutes, once."
    enter_scratch
    local package=github.com/jaegertracing/jaeger/cmd/jaeger
    go mod init jaeger-build
    go get -tool "$package@$JAEGER_VERSION"
    CGO_ENABLED=0 go build -trimpath -o jaeger "$package"
    mv jaeger "$bin/jaeger"
)

install_prometheus() (
    if command -v prometheus >/dev/null; then
        ln -sf "$(command -v prometheus)" "$bin/prometheus"
        if command -v promtool >/dev/null; then ln -sf "$(command -v promtool)" "$bin/promtool"; fi
        return
    fi
    need apt-get "install Prometheus yourself, on PATH or as $bin/prometheus"
    # Unpacked, not installed: that needs no root and starts no system service.
    enter_scratch
    apt-get download prometheus || fail "could not download Prometheus; run apt-get update first"
    dpkg-deb --extract prometheus_*.deb .
    mv usr/bin/prometheus usr/bin/promtool "$bin/"
)

install() {
    mkdir -p "$bin"
    [[ -x $bin/otelcol ]] || install_collector
    [[ -x $bin/jaeger ]] || install_jaeger
    [[ -x $bin/prometheus ]] || install_prometheus
}

listening() {
    (exec 3<>"/dev/tcp/127.0.0.1/$1") 2>/dev/null
}

# Process ids are reused, so one from an old file counts only if it still runs our program.
running() {
    [[ -f $run/$1.pid && $(ps -ww -o args= -p "$(<"$run/$1.pid")") == "$bin/$1 "* ]]
}

launch() {
    local name=$1 port=$2 pid
    shift 2
    nohup "$bin/$name" "$@" >"$run/$name.log" 2>&1 </dev/null &
    pid=$!
    echo "$pid" >"$run/$name.pid"
    for _ in {1..600}; do
        listening "$port" && return
        kill -0 "$pid" 2>/dev/null || break
        sleep 0.1
    done
    tail -n 20 "$run/$name.log" >&2
    stop
    fail "$name did not start; its log is $run/$name.log"
}

start() {
    local setting
    for setting in OTLP_GRPC_PORT OTLP_HTTP_PORT JAEGER_PORT JAEGER_GRPC_PORT JAEGER_OTLP_PORT \
        SCRAPE_PORT PROMETHEUS_PORT; do
        [[ ${!setting} =~ ^[0-9]{1,5}$ ]] || fail "$setting=${!setting} is not a port number"
        if listening "${!setting}"; then
            fail "port ${!setting} is in use; run 'backends.sh stop', or set $setting to a free port"
        fi
    done
    if running otelcol || running jaeger || running prometheus; then
        fail "already started; run 'backends.sh stop' first, or set BACKENDS_RUN to another folder"
    fi
    install
    mkdir -p "$run"
    sed "s/collector:8889/127.0.0.1:$SCRAPE_PORT/" "$config/prometheus.yaml" >"$run/prometheus.yaml"
    cp "$config/rules.yaml" "$run/"
    launch jaeger "$JAEGER_OTLP_PORT" --config "$config/jaeger.yaml"
    restart
    launch prometheus "$PROMETHEUS_PORT" --config.file "$run/prometheus.yaml" \
        --storage.tsdb.path "$run/prometheus-data" --web.listen-address "127.0.0.1:$PROMETHEUS_PORT"
    cat <<TEXT
Send to it:  export OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:$OTLP_HTTP_PORT
Jaeger:      http://127.0.0.1:$JAEGER_PORT/api/services
Prometheus:  http://127.0.0.1:$PROMETHEUS_PORT/api/v1/label/__name__/values
Logs:        $run
TEXT
}

restart() {
    running jaeger || fail "not started; run 'backends.sh start' first"
    end otelcol
    launch otelcol "$OTLP_HTTP_PORT" --config "$config/collector.yaml"
}

stop() {
    end otelcol jaeger prometheus
}

end() {
    local name
    for name in "$@"; do
        if running "$name"; then
            kill "$(<"$run/$name.pid")"
            for _ in {1..100}; do
                running "$name" || break
                sleep 0.1
            done
            if running "$name"; then kill -KILL "$(<"$run/$name.pid")"; fi
        fi
        rm -f "$run/$name.pid"
    done
}

case "${1:-}" in
    install | start | restart | stop) "$1" ;;
    -h | --help) usage ;;
    *)
        usage >&2
        exit 2
        ;;
esac
