//! The HTTP side, on rank 0: it checks each query, scatters it to the shards, and gathers their hits.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use axum::body::Bytes;
use axum::extract::rejection::BytesRejection;
use axum::extract::{DefaultBodyLimit, State};
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures::StreamExt;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::shard::{Hit, LARGEST, Query, Search, Shape, nearest};

const DEFAULT_K: i64 = 10;
const LARGEST_K: usize = 10_000;
const USAGE: &str = r#"POST {"vector": [finite numbers], "k": a whole number} to /search"#;

pub struct Frontend {
    pub search: Search,
    pub shape: Shape,
    pub shards: usize,
    pub deadline: Duration,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Request {
    vector: Vec<f64>,
    k: Option<i64>,
}

#[derive(Serialize)]
struct Answer {
    hits: Vec<Hit>,
    /// Whether shards are missing, so that nearer rows may exist.
    partial: bool,
    missing: Vec<MissingShard>,
}

#[derive(Serialize)]
struct MissingShard {
    shard: usize,
    reason: String,
}

struct Refusal(StatusCode, String);

impl IntoResponse for Refusal {
    fn into_response(self) -> Response {
        (self.0, Json(json!({ "error": self.1 }))).into_response()
    }
}

impl Frontend {
    pub fn into_router(self) -> Router {
        let Shape { rows, dimensions } = self.shape;
        let index = json!({ "rows": rows, "dimensions": dimensions, "shards": self.shards, "usage": USAGE });
        Router::new()
            .route("/", get(Json(index)))
            .route("/search", post(search))
            .fallback(async || Refusal(StatusCode::NOT_FOUND, USAGE.into()))
            .method_not_allowed_fallback(async || {
                Refusal(StatusCode::METHOD_NOT_ALLOWED, USAGE.into())
            })
            .layer(DefaultBodyLimit::max(self.body_limit()))
            .with_state(Arc::new(self))
    }

    /// Enough bytes for a vector with every digit and generous indentation.
    fn body_limit(&self) -> usize {
        (64 << 10) + 64 * self.shape.dimensions
    }

    /// The content type is not checked, so that a plain `curl -d` works.
    fn parse(&self, body: &[u8]) -> Result<Query, String> {
        let Request { vector, k } = serde_json::from_slice(body)
            .map_err(|error| format!("the body is not a query: {error}. {USAGE}"))?;
        let (len, dimensions, k) = (vector.len(), self.shape.dimensions, k.unwrap_or(DEFAULT_K));
        if len != dimensions {
            return Err(format!(
                "the vector has {len} dimensions, and the file's have {dimensions}"
            ));
        }
        if let Some(value) = vector.iter().find(|value| value.abs() > LARGEST) {
            return Err(format!("the vector holds {value:e}. Values must be within ±{LARGEST:e}"));
        }
        match usize::try_from(k) {
            Ok(k @ 1..=LARGEST_K) => Ok(Query { vector, k, shape: self.shape }),
            _ => Err(format!("k is {k}, and must be from 1 to {LARGEST_K}")),
        }
    }

    /// A shard that is down, late or broken is left out. If the client disconnects, axum drops this
    /// future, which cancels the calls on all ranks.
    async fn scatter_and_gather(&self, query: &Query) -> Answer {
        let absent = |shard| (shard, "its rank is not in the job".to_owned());
        let (mut hits, mut missing) =
            (Vec::new(), BTreeMap::from_iter((0..self.shards).map(absent)));
        let mut replies = self.search.call_all(query).deadline(self.deadline);
        while let Some((shard, reply)) = replies.next().await {
            match reply.map_err(|error| error.to_string()).flatten() {
                Ok(found) => {
                    hits.extend(found);
                    missing.remove(&shard)
                }
                Err(reason) => missing.insert(shard, reason),
            };
        }
        Answer {
            hits: nearest(hits.into_iter(), query.k),
            partial: !missing.is_empty(),
            missing: missing
                .into_iter()
                .map(|(shard, reason)| MissingShard { shard, reason })
                .collect(),
        }
    }
}

async fn search(
    State(frontend): State<Arc<Frontend>>,
    body: Result<Bytes, BytesRejection>,
) -> Result<Json<Answer>, Refusal> {
    let body = body.map_err(|rejection| match rejection.status() {
        status @ StatusCode::PAYLOAD_TOO_LARGE => {
            Refusal(status, format!("the body has more than {} bytes", frontend.body_limit()))
        }
        status => Refusal(status, rejection.body_text()),
    })?;
    let query = frontend.parse(&body).map_err(|error| Refusal(StatusCode::BAD_REQUEST, error))?;
    Ok(Json(frontend.scatter_and_gather(&query).await))
}
