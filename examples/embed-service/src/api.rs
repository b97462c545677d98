//! `POST /embed` takes `{"texts": […]}` and answers `{"embeddings": […]}` or `{"error": "…"}`.

use std::sync::Arc;
use std::sync::mpsc::SyncSender;

use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, Request, State};
use axum::http::StatusCode;
use axum::middleware::{self, Next};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use opentelemetry_http::HeaderExtractor;
use serde::{Deserialize, Serialize};
use tokio::sync::oneshot;
use tracing::field::Empty;
use tracing::{Instrument, Span, info_span};
use tracing_gpu::opentelemetry::propagation::TextMapPropagator;
use tracing_gpu::opentelemetry_sdk::propagation::TraceContextPropagator;
use tracing_gpu::tracing_opentelemetry::OpenTelemetrySpanExt;

use crate::batcher::{Job, MAX_TEXTS};
use crate::model::{Embedding, Model, Tokens};

const MAX_BODY: usize = 1 << 20;

#[derive(Deserialize)]
struct Texts {
    texts: Vec<String>,
}

#[derive(Serialize)]
struct Embeddings {
    embeddings: Vec<Embedding>,
}

struct Refusal(StatusCode, String);

impl Refusal {
    fn input(message: String) -> Self {
        Self(StatusCode::UNPROCESSABLE_ENTITY, message)
    }

    fn internal(cause: impl ToString) -> Self {
        Self(StatusCode::INTERNAL_SERVER_ERROR, cause.to_string())
    }
}

impl From<JsonRejection> for Refusal {
    fn from(rejection: JsonRejection) -> Self {
        let message = match rejection.status() {
            StatusCode::PAYLOAD_TOO_LARGE => format!("the body is larger than {MAX_BODY} bytes"),
            _ => format!(r#"{}; send {{"texts": ["…"]}}"#, rejection.body_text()),
        };
        Self(rejection.status(), message)
    }
}

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(serde_json::json!({"error": self.1}))).into_response()
    }
}

pub fn router(model: Arc<Model>, queue: SyncSender<Job>) -> Router {
    let only_route = "the route is POST /embed";
    Router::new()
        .route("/embed", post(embed).route_layer(middleware::from_fn(trace)))
        .route("/health", get(async || "ok\n"))
        .fallback(async || Refusal(StatusCode::NOT_FOUND, only_route.into()))
        .method_not_allowed_fallback(async || {
            Refusal(StatusCode::METHOD_NOT_ALLOWED, only_route.into())
        })
        .layer(DefaultBodyLimit::max(MAX_BODY))
        .with_state((model, queue))
}

/// A span for the request, which continues its `traceparent`.
async fn trace(request: Request, next: Next) -> Response {
    let span = info_span!(
        "POST /embed",
        otel.kind = "server",
        otel.status_code = Empty,
        http.request.method = "POST",
        http.route = "/embed",
        http.response.status_code = Empty,
    );
    let headers = HeaderExtractor(request.headers());
    // It fails only when nothing is exported.
    _ = span.set_parent(TraceContextPropagator::new().extract(&headers));
    let response = next.run(request).instrument(span.clone()).await;
    span.record("http.response.status_code", response.status().as_u16());
    span.record("otel.status_code", response.status().is_server_error().then_some("error"));
    response
}

async fn embed(
    State((model, queue)): State<(Arc<Model>, SyncSender<Job>)>,
    body: Result<Json<Texts>, JsonRejection>,
) -> Result<Json<Embeddings>, Refusal> {
    let (Json(Texts { texts }), span) = (body?, info_span!("tokenize"));
    let texts = tokio::task::spawn_blocking(move || span.in_scope(|| tokenize(&model, &texts)));
    let texts = texts.await.map_err(Refusal::internal)??;

    let (reply, answer) = oneshot::channel();
    queue.try_send(Job { texts, request: Span::current(), reply }).map_err(|_| {
        Refusal(StatusCode::SERVICE_UNAVAILABLE, "too many requests are waiting; retry".into())
    })?;
    let embeddings = answer.await.map_err(Refusal::internal)?.map_err(Refusal::internal)?;
    Ok(Json(Embeddings { embeddings }))
}

fn tokenize(model: &Model, texts: &[String]) -> Result<Vec<Tokens>, Refusal> {
    if !(1..=MAX_TEXTS).contains(&texts.len()) {
        return Err(Refusal::input(format!("send 1 to {MAX_TEXTS} texts, not {}", texts.len())));
    }
    let checked = |(index, text): (usize, &String)| {
        let tokens = model.tokenize(text).map_err(Refusal::internal)?;
        let (count, limit) = (tokens.len(), model.max_tokens);
        if count > limit {
            return Err(Refusal::input(format!(
                "text {index} has {count} tokens; the limit is {limit}"
            )));
        }
        Ok(tokens)
    };
    texts.iter().enumerate().map(checked).collect()
}
