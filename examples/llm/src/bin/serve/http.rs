//! The HTTP routes, and shutting down on a signal.

use std::fmt::Display;
use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::rejection::JsonRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::routing::{get, post};
use axum::{Json, Router};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::oneshot;
use unisono_llm::pretrained::Pretrained;

use crate::rounds::{Queue, Request};

const MAX_BODY_BYTES: usize = 256 << 10;
const DEFAULT_MAX_TOKENS: usize = 32;
/// How long requests may take to finish after a signal.
const GRACE: Duration = Duration::from_secs(60);

struct Service {
    pretrained: Pretrained,
    queue: Queue,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Generate {
    prompt: String,
    max_tokens: Option<usize>,
}

type ErrorResponse = (StatusCode, Json<Value>);

/// Serves until SIGINT, SIGTERM or the end of the leader, and then finishes the requests that it has taken.
pub async fn serve(
    listener: TcpListener,
    pretrained: Pretrained,
    queue: Queue,
    processes: &[u32],
    leader_ended: oneshot::Receiver<()>,
) -> anyhow::Result<()> {
    let (mut interrupt, mut terminate) =
        (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    let mut signalled = async || {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    };
    println!("ranks: {}, in processes {processes:?}", processes.len());
    println!("listening on http://{}", listener.local_addr()?);

    let routes = Router::new()
        .route("/generate", post(generate))
        .route("/health", get(health))
        .layer(DefaultBodyLimit::max(MAX_BODY_BYTES))
        .with_state(Arc::new(Service { pretrained, queue }));
    listener.set_nonblocking(true)?;
    let (stop, stopped) = oneshot::channel();
    let serving = axum::serve(tokio::net::TcpListener::from_std(listener)?, routes)
        .with_graceful_shutdown(async { stopped.await.unwrap_or(()) });
    let forced_stop = async {
        tokio::select! {
            () = signalled() => {}
            _ = leader_ended => {}
        }
        let _ = stop.send(());
        eprintln!("serve: finishing the requests under way. A second signal drops them");
        let _ = tokio::time::timeout(GRACE, signalled()).await;
    };
    tokio::select! {
        served = serving => Ok(served?),
        () = forced_stop => anyhow::bail!("dropped the requests that were left"),
    }
}

async fn health(State(service): State<Arc<Service>>) -> Result<Json<Value>, ErrorResponse> {
    match &*service.queue.failure.lock().expect("no thread panics") {
        Some(cause) => Err(unavailable(cause)),
        None => Ok(Json(json!({ "status": "ok" }))),
    }
}

/// If the client goes, this future is dropped, and the leader finds that nobody awaits its answer.
async fn generate(
    State(service): State<Arc<Service>>,
    body: Result<Json<Generate>, JsonRejection>,
) -> Result<Json<Value>, ErrorResponse> {
    let Json(body) = body.map_err(|it| error_response(it.status(), it.body_text()))?;
    let (text, max_tokens) = (body.prompt, body.max_tokens.unwrap_or(DEFAULT_MAX_TOKENS));

    let (shared, copy) = (service.clone(), text.clone());
    let encoding = tokio::task::spawn_blocking(move || shared.pretrained.tokenizer.encode(&copy));
    let mut prompt = encoding.await.map_err(internal)?.map_err(internal)?;
    if prompt.is_empty() {
        prompt.push(service.pretrained.config.start_of_text);
    }
    let (len, positions) = (prompt.len(), service.pretrained.config.positions);
    if len.saturating_add(max_tokens) > positions {
        let problem = format!(
            "the prompt has {len} tokens and max_tokens is {max_tokens}, but the model takes \
             {positions} in all. Shorten the prompt, or lower max_tokens"
        );
        return Err(error_response(StatusCode::UNPROCESSABLE_ENTITY, problem));
    }
    let tokens =
        if max_tokens == 0 { Vec::new() } else { service.ask(prompt.clone(), max_tokens).await? };
    let continuation = service.pretrained.tokenizer.decode_after(&prompt, &tokens);
    Ok(Json(json!({ "text": text + &continuation.map_err(internal)? })))
}

impl Service {
    async fn ask(&self, prompt: Vec<u32>, max_tokens: usize) -> Result<Vec<u32>, ErrorResponse> {
        let (answer, answered) = oneshot::channel();
        if self.queue.requests.try_send(Request { prompt, max_tokens, answer }).is_ok()
            && let Ok(tokens) = answered.await
        {
            return tokens.map_err(|cause| unavailable(&cause));
        }
        Err(error_response(
            StatusCode::TOO_MANY_REQUESTS,
            "too many requests are waiting. Try again later",
        ))
    }
}

fn unavailable(cause: &str) -> ErrorResponse {
    error_response(StatusCode::SERVICE_UNAVAILABLE, format!("{cause}. Try again later"))
}

fn error_response(status: StatusCode, problem: impl Display) -> ErrorResponse {
    (status, Json(json!({ "error": problem.to_string() })))
}

fn internal(error: impl Display) -> ErrorResponse {
    error_response(StatusCode::INTERNAL_SERVER_ERROR, error)
}
