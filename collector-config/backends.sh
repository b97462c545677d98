#!/usr/bin/env bash
# Runs a real Collector, Jaeger and Prometheus on loopback, without Docker.
set -euo pipefail

usage() {
    cat <<'TEXT'
usage: backends.sh install | start | restart | stop

  install  get what is missing; it says first what that needs and how long it takes
  start    install what is missing, start all three and wait until they answer
  restart  start the Collector again, after a change to collector.yaml or a crash
  stop     stop what `start` started

The first start takes 5 to 10 minutes on two cores, and later ones a few seconds. It needs:
  Go                          to build the Collector and Jaeger
  micromamba, mamba or conda  to get Jaeger's web page from conda-forge, with curl
  apt-get, or prometheus      to unpack Debian's Prometheus, without root

Settings, with their defaults:
  BACKENDS_HOME=~/.cache/tracing-gpu/backends  the programs; one placed in its bin/ is used as it is
  BACKENDS_RUN=$BACKENDS_HOME/run              logs, data and process ids
  OTLP_GRPC_PORT=4317  OTLP_HTTP_PORT=4318  JAEGER_PORT=16686  PROMETHEUS_PORT=9090
  JAEGER_OTLP_PORT=14317  JAEGER_GRPC_PORT=16685  SCRAPE_PORT=8889
TEXT
}

readonly COLLECTOR_VERSION=v0.165.0 # as in collector-components.yaml
readonly JAEGER_VERSION=v1.75.0     # the Go module's name for Jaeger 2.12
readonly JAEGER_PAGE_VERSION=1.31   # the one that conda-forge has

config=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=$(realpath -m "${BACKENDS_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/tracing-gpu/backends}")
run=$(realpath -m "${BACKENDS_RUN:-$home/run}")
bin=$home/bin
page=$home/jaeger-page
export BIND_HOST=127.0.0.1 JAEGER_HOST=127.0.0.1
export OTLP_GRPC_PORT=${OTLP_GRPC_PORT:-4317} OTLP_HTTP_PORT=${OTLP_HTTP_PORT:-4318}
export JAEGER_PORT=${JAEGER_PORT:-16686} JAEGER_GRPC_PORT=${JAEGER_GRPC_PORT:-16685}
export JAEGER_OTLP_PORT=${JAEGER_OTLP_PORT:-14317} SCRAPE_PORT=${SCRAPE_PORT:-8889}
PROMETHEUS_PORT=${PROMETHEUS_PORT:-9090}

fail() {
    echo "backends.sh: $*" >&2
    exit 1
}

has() {
    command -v "$1" >/dev/null
}

# Enters an empty folder. Call it in a subshell, whose exit removes the folder.
enter_scratch() {
    scratch=$(mktemp -d)
    trap 'rm -rf "$scratch"' EXIT
    cd "$scratch"
}

# Both programs share Go's cache, and compile much sooner without optimisation or debug information.
prepare_go() {
    export CGO_ENABLED=0 GOFLAGS="${GOFLAGS:-} -trimpath -ldflags=-s '-gcflags=all=-N -l -dwarf=false'"
}

install_collector() (
    echo "Building the Collector."
    enter_scratch
    prepare_go
    GOBIN=$PWD go install "go.opentelemetry.io/collector/cmd/builder@$COLLECTOR_VERSION"
    env "dist.output_path=$PWD/out" ./builder --config "$config/collector-components.yaml"
    mv out/otelcol "$bin/otelcol"
)

install_jaeger() (
    echo "Building Jaeger."
    enter_scratch
    prepare_go
    local package=github.com/jaegertracing/jaeger/cmd/jaeger
    go mod init jaeger-build
    go get -tool "$package@$JAEGER_VERSION"
    go build -o jaeger "$package"
    mv jaeger "$bin/jaeger"
)

# Prints the program that can get Jaeger's page, and fails if there is none.
page_installer() {
    has curl && { command -v micromamba || command -v mamba || command -v conda; }
}

# Jaeger's Go module has no web page. An older release has one built in, which works with today's
# API, so that release runs for a moment and its files are saved.
install_page() (
    echo "Getting Jaeger's web page."
    enter_scratch
    "$(page_installer)" create --yes --quiet --no-deps --prefix "$PWD/old" --override-channels \
        --channel conda-forge "jaeger-query=$JAEGER_PAGE_VERSION"
    SPAN_STORAGE_TYPE=memory old/bin/jaeger-query --admin.http.host-port 127.0.0.1:0 \
        --query.grpc-server.host-port 127.0.0.1:0 --query.http-server.host-port 127.0.0.1:0 \
        >old.log 2>&1 &
    server=$!
    trap 'kill "$server"; rm -rf "$scratch"' EXIT
    local port="" file
    for _ in {1..600}; do
        port=$(sed -n 's/.*"Starting HTTP server","port":\([0-9]*\).*/\1/p' old.log)
        [[ -z $port ]] || break
        sleep 0.1
    done
    [[ -n $port ]] || fail "the Jaeger that has the page did not start: $(tail -n 5 old.log)"
    save() {
        curl --silent --show-error --fail --noproxy '*' --create-dirs --output "page/$1" \
            "http://127.0.0.1:$port/$2"
    }
    save index.html ""
    grep -o 'static/[^"]*' page/index.html | while read -r file; do save "$file" "$file"; done
    mv page "$page"
)

install_prometheus() (
    if has prometheus; then
        ln -sf "$(command -v prometheus)" "$bin/prometheus"
        if has promtool; then ln -sf "$(command -v promtool)" "$bin/promtool"; fi
        return
    fi
    # Unpacked, not installed: that needs no root and starts no system service.
    enter_scratch
    apt-get download prometheus || fail "could not download Prometheus; run apt-get update first"
    dpkg-deb --extract prometheus_*.deb .
    mv usr/bin/prometheus usr/bin/promtool "$bin/"
)

# Everything is checked before the first build, so that nobody waits minutes to hear of a tool.
announce() {
    if [[ ! -x $bin/otelcol || ! -x $bin/jaeger ]]; then
        has go || fail "Go is not installed; the Collector and Jaeger are built with it" \
            "(or put their release binaries at $bin/otelcol and $bin/jaeger)"
        echo "Building with Go into $home. This takes 5 to 10 minutes on two cores, once."
    fi
    if [[ ! -x $bin/prometheus ]] && ! has prometheus && ! has apt-get; then
        fail "apt-get is not installed; install Prometheus yourself, on PATH or as $bin/prometheus"
    fi
    if [[ ! -d $page ]] && ! page_installer >/dev/null; then
        echo "Jaeger's web page needs curl, and micromamba, mamba or conda. Until you install" \
            "them and start again, a Jaeger that was built here has only its API."
    fi
}

# The quick parts come first, so that they also fail first.
install() {
    announce
    mkdir -p "$bin"
    [[ -x $bin/prometheus ]] || install_prometheus
    if [[ ! -d $page ]] && page_installer >/dev/null; then
        # As a job it still stops at its first error, which it would not do before `||`.
        install_page &
        wait $! || echo "Jaeger's web page could not be had, so it has only its API." >&2
    fi
    [[ -x $bin/otelcol ]] || install_collector
    [[ -x $bin/jaeger ]] || install_jaeger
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
    if [[ -d $page ]]; then export JAEGER_PAGE=$page; fi
    launch jaeger "$JAEGER_OTLP_PORT" --config "$config/jaeger.yaml"
    restart
    launch prometheus "$PROMETHEUS_PORT" --config.file "$run/prometheus.yaml" \
        --storage.tsdb.path "$run/prometheus-data" --web.listen-address "127.0.0.1:$PROMETHEUS_PORT"
    cat <<TEXT
Logs:        $run
Prometheus:  http://127.0.0.1:$PROMETHEUS_PORT/api/v1/label/__name__/values
Send to it:  OTEL_EXPORTER_OTLP_ENDPOINT=http://127.0.0.1:$OTLP_HTTP_PORT cargo run --release --example train -- --device sim
Then open:   http://127.0.0.1:$JAEGER_PORT/search?service=train&operation=step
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
