//! Loading a model by name, from a hub on loopback.

use std::fs;

use axum::Router;
use axum::extract::Path as Route;
use axum::http::{HeaderMap, StatusCode};
use axum::response::Redirect;
use axum::routing::get;
use common::assert_says;
use common::threads::TIME_LIMIT;
use tokio::net::TcpListener;

use crate::models::LLAMA;

async fn start(routes: Router) -> String {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, routes).into_future());
    address
}

/// A hub with one gated model, which has been renamed, and whose files lie on another server.
async fn hub() -> String {
    let stored = async |Route(file): Route<String>| fs::read(LLAMA.folder().join(file)).unwrap();
    let storage = start(Router::new().route("/{file}", get(stored))).await;
    let renamed = async |Route(file): Route<String>| Redirect::temporary(&format!("/new/{file}"));
    let found = async move |Route(file): Route<String>, headers: HeaderMap| {
        let status = match headers.get("authorization").is_some_and(|it| it == "Bearer made-up") {
            false => StatusCode::UNAUTHORIZED,
            true if LLAMA.folder().join(&file).exists() => StatusCode::FOUND,
            true => StatusCode::NOT_FOUND,
        };
        (status, [("x-repo-commit", "abc123".into()), ("location", format!("{storage}/{file}"))])
    };
    let routes = Router::new().route("/old/name/resolve/main/{file}", get(renamed));
    start(routes.route("/new/{file}", get(found))).await
}

#[test]
fn a_model_is_downloaded_once() {
    let (runtime, home) = (tokio::runtime::Runtime::new().unwrap(), tempfile::tempdir().unwrap());
    let hub = runtime.block_on(hub());
    // It finds that there are too many ranks once it has the model.
    let complaint = |model: &str, variables: &[(&str, &str)]| {
        let mut serve = assert_cmd::Command::new(crate::serve());
        serve.args(["--port", "0", "--ranks", "7", "--model", model]).timeout(TIME_LIMIT);
        serve.env("HF_HOME", home.path()).envs([("HF_ENDPOINT", &*hub), ("NO_PROXY", "127.0.0.1")]);
        serve.env_remove("HF_TOKEN").env_remove("HF_HUB_CACHE").envs(variables.iter().copied());
        String::from_utf8(serve.assert().code(1).get_output().stderr.clone()).unwrap()
    };
    let snapshot = home.path().join("hub/models--old--name/snapshots/abc123");
    let left = snapshot.join(".config.json.unfinished-killed");
    fs::create_dir_all(&snapshot).and_then(|()| fs::write(&left, "{")).unwrap();

    assert_says(complaint("no/such", &[]), &["\"no/such\" is no folder", "404"]);
    assert_says(complaint("old/name", &[]), &["401", "set HF_TOKEN"]);
    assert_says(complaint("old/name", &[("HF_TOKEN", "made-up\n")]), &["downloading", "6 heads"]);
    assert!(snapshot.join("model-00003-of-00003.safetensors").is_file() && !left.exists());
    drop(runtime);
    assert_says(complaint("old/name", &[]), &["6 heads"]);
    let moved = home.path().join("elsewhere");
    fs::rename(home.path().join("hub"), &moved).unwrap();
    assert_says(complaint("old/name", &[("HF_HUB_CACHE", moved.to_str().unwrap())]), &["6 heads"]);
}
