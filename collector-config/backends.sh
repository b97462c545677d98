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

The first start takes 10 to 15 minutes on two cores, and later ones a few seconds. It needs:
  Go                          to build the Collector, Jaeger and, unless PATH has release 3, Prometheus
  micromamba, mamba or conda  to get their web pages, with curl

Settings, with their defaults:
  BACKENDS_HOME=~/.cache/tracing-gpu/backends  the programs; one placed in its bin/ is used as it is
  BACKENDS_RUN=$BACKENDS_HOME/run              logs, data and process ids
  OTLP_GRPC_PORT=4317  OTLP_HTTP_PORT=4318  JAEGER_PORT=16686  PROMETHEUS_PORT=9090
  JAEGER_OTLP_PORT=14317  JAEGER_GRPC_PORT=16685  SCRAPE_PORT=8889
TEXT
}

readonly COLLECTOR_VERSION=v0.165.0  # as in collector-components.yaml
readonly JAEGER_VERSION=v1.75.0      # the Go module's name for Jaeger 2.12
readonly JAEGER_PAGE_VERSION=1.31    # the one that conda-forge has
readonly PROMETHEUS_VERSION=v0.313.7 # the Go module's name for Prometheus 3.13.7

config=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
home=$(realpath -m "${BACKENDS_HOME:-${XDG_CACHE_HOME:-$HOME/.cache}/tracing-gpu/backends}")
run=$(realpath -m "${BACKENDS_RUN:-$home/run}")
bin=$home/bin
jaeger_page=$home/jaeger-page
prometheus_page=$home/prometheus-page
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

# The programs share Go's cache, and compile much sooner without optimisation or debug information.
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

# Prints the program that can get the web pages, and fails if there is none.
page_installer() {
    has curl && { command -v micromamba || command -v mamba || command -v conda; }
}

# Jaeger's Go module has no web page. An older release has one built in, which works with today's
# API, so that release runs for a moment and its files are saved.
install_jaeger_page() (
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
    mv page "$jaeger_page"
)

# Debian's release 2 cannot count a series' first value; see prometheus.yaml.
is_usable_prometheus() {
    has "$1" && [[ $("$1" --version 2>&1) != *", version "[12].* ]]
}

# Only a Prometheus that was built here has no version, and no page of its own.
lacks_prometheus_page() {
    [[ ! -d $prometheus_page && $("$bin/prometheus" --version) == *", version  "* ]]
}

# Prints the folder of Prometheus's source, which is read-only.
prometheus_source() {
    local module=github.com/prometheus/prometheus@$PROMETHEUS_VERSION
    go mod download "$module"
    echo "$(go env GOMODCACHE)/$module"
}

install_prometheus() (
    if is_usable_prometheus prometheus; then
        ln -sf "$(command -v prometheus)" "$bin/prometheus"
        if has promtool; then ln -sf "$(command -v promtool)" "$bin/promtool"; fi
        return
    fi
    echo "Building Prometheus."
    enter_scratch
    prepare_go
    local source
    source=$(prometheus_source)
    # The tag leaves out the clients of every cloud, which would take most of the time.
    GOWORK=off go -C "$source" build -tags remove_all_sd -o "$PWD/" ./cmd/prometheus ./cmd/promtool
    mv promtool prometheus "$bin/"
)

# The Go module has the page's source and lock file. This is its own build, less the type check.
install_prometheus_page() (
    echo "Building Prometheus's web page."
    enter_scratch
    "$(page_installer)" create --yes --quiet --prefix "$PWD/node" --override-channels \
        --channel conda-forge pnpm=10
    PATH=$PWD/node/bin:$PATH
    cp -R "$(prometheus_source)/web/ui" ui
    chmod -R u+w ui
    cd ui
    pnpm install --frozen-lockfile --ignore-scripts --store-dir ../store --reporter append-only
    bash build_ui.sh --build-module
    pnpm --filter @prometheus-io/mantine-ui exec vite build --outDir "$scratch/page/static/mantine-ui"
    mv "$scratch/page" "$prometheus_page"
)

# Everything is checked before the first build, so that nobody waits minutes to hear of a tool.
announce() {
    if [[ ! -x $bin/otelcol || ! -x $bin/jaeger ]] ||
        ! { is_usable_prometheus "$bin/prometheus" || is_usable_prometheus prometheus; }; then
        has go || fail "Go is not installed; the Collector, Jaeger and Prometheus 3 are built with" \
            "it (or put their release binaries in $bin, as otelcol, jaeger and prometheus)"
        echo "Building with Go into $home. This takes up to 15 minutes on two cores, once."
    fi
    if [[ ! -d $jaeger_page || ! -d $prometheus_page ]] && ! page_installer >/dev/null; then
        echo "The web pages need curl, and micromamba, mamba or conda. Until you install them and" \
            "start again, a Jaeger or Prometheus that was built here has only its API."
    fi
}

# Runs the function that installs this program's page. The rest works without it.
try_page() {
    page_installer >/dev/null || return 0
    # As a job it still stops at its first error, which it would not do before `||`.
    "$2" &
    wait $! || echo "$1's web page could not be had, so it has only its API." >&2
}

install() {
    announce
    mkdir -p "$bin"
    [[ -d $jaeger_page ]] || try_page Jaeger install_jaeger_page
    [[ -x $bin/otelcol ]] || install_collector
    [[ -x $bin/jaeger ]] || install_jaeger
    is_usable_prometheus "$bin/prometheus" || install_prometheus
    if lacks_prometheus_page; then try_page Prometheus install_prometheus_page; fi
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
    if [[ -d $jaeger_page ]]; then export JAEGER_PAGE=$jaeger_page; fi
    launch jaeger "$JAEGER_OTLP_PORT" --config "$config/jaeger.yaml"
    restart
    # Prometheus looks for its page in the working directory.
    if [[ -d $prometheus_page ]]; then cd "$prometheus_page"; fi
    launch prometheus "$PROMETHEUS_PORT" --config.file "$run/prometheus.yaml" \
        --enable-feature created-timestamp-zero-ingestion,exemplar-storage --web.enable-otlp-receiver \
        --storage.tsdb.path "$run/prometheus-data" --web.listen-address "127.0.0.1:$PROMETHEUS_PORT"
    cat <<TEXT
Logs:        $run
Prometheus:  http://127.0.0.1:$PROMETHEUS_PORT/query?g0.expr=hw_temperature_celsius&g0.tab=graph&g0.range_input=5m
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
