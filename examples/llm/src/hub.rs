//! Files from Hugging Face, in the cache that its other clients use.

use std::env;
use std::io::Write;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use hf_hub::Cache;
use hf_hub::api::tokio::ApiBuilder;
use reqwest::StatusCode;
use reqwest::redirect::Policy;

/// How long the hub may send nothing. A download that makes progress has no time limit.
const STALL_TIMEOUT: Duration = Duration::from_secs(60);

/// hf-hub reads neither `HF_HUB_CACHE` nor `HF_TOKEN`, which the hub's client for Python does.
fn cache() -> Cache {
    variable("HF_HUB_CACHE").map_or_else(Cache::from_env, |path| Cache::new(path.into()))
}

fn token() -> Option<String> {
    variable("HF_TOKEN").or_else(|| Cache::from_env().token())
}

fn variable(name: &str) -> Option<String> {
    Some(env::var(name).ok()?.trim().to_owned()).filter(|it| !it.is_empty())
}

/// The path of a model's file, if that is in the cache.
pub fn cached(model: &str, file: &str) -> Result<Option<PathBuf>> {
    let is_word = |it: &str| !it.is_empty() && !it.starts_with('.');
    let is_name = model.split('/').count() <= 2 && model.split('/').all(is_word);
    ensure!(is_name, "a model's name there looks like distilbert/distilgpt2");
    Ok(cache().model(model.into()).get(file))
}

/// The path of a model's file, which is downloaded if it is not in the cache. It is `None` if the file
/// `is_optional`, and the hub lacks it.
///
/// hf-hub's own `get` reads a file's revision from the answer to a range request, where mirrors and
/// proxies may leave it out. So this asks with HEAD, as the hub's client for Python does.
pub async fn get(model: &str, file: &str, is_optional: bool) -> Result<Option<PathBuf>> {
    if let Some(path) = cached(model, file)? {
        return Ok(Some(path));
    }
    let stored = cache().model(model.into());
    let api = ApiBuilder::from_env().with_token(token()).build()?;
    let url = api.model(model.into()).url(file);
    let Some(revision) = revision(&url, is_optional).await? else { return Ok(None) };
    let folder = stored.pointer_path(&revision);
    std::fs::create_dir_all(&folder)?;

    let mut response = unless_stalled(api.client().get(&url).send()).await?.error_for_status()?;
    let megabytes = response.content_length().unwrap_or(0).div_ceil(1_000_000);
    eprintln!("downloading {url}: {megabytes} MB");
    let mut unfinished = example_support::unfinished::beside(&folder.join(file))?;
    while let Some(chunk) = unless_stalled(response.chunk()).await? {
        unfinished.write_all(&chunk)?;
    }
    unfinished.as_file().sync_all()?;
    unfinished.persist(folder.join(file))?;
    stored.create_ref(&revision)?;
    Ok(Some(folder.join(file)))
}

async fn unless_stalled<T>(step: impl Future<Output = reqwest::Result<T>>) -> Result<T> {
    let stalled = || format!("the hub has sent nothing for {STALL_TIMEOUT:?}. Try again");
    Ok(tokio::time::timeout(STALL_TIMEOUT, step).await.with_context(stalled)??)
}

async fn revision(url: &str, is_optional: bool) -> Result<Option<String>> {
    // The hub redirects to a renamed model by path, and to its storage, which knows no revision.
    let within_the_hub = Policy::custom(|to| match to.previous() {
        [from] | [from, _] if from.origin() == to.url().origin() => to.follow(),
        _ => to.stop(),
    });
    let mut request = reqwest::Client::builder().redirect(within_the_hub).build()?.head(url);
    if let Some(token) = token() {
        request = request.bearer_auth(token);
    }
    let response = unless_stalled(request.send()).await?;
    // Some mirrors refuse a file that they lack.
    if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::FORBIDDEN) && is_optional {
        return Ok(None);
    }
    let status = response.status();
    ensure!(
        !matches!(status, StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN),
        "{url} gives {status}. Check the name, or set HF_TOKEN if the model is gated or private"
    );
    let response = response.error_for_status()?;
    let revision =
        response.headers().get("x-repo-commit").context("it names no revision")?.to_str()?;
    ensure!(revision.bytes().all(|it| it.is_ascii_hexdigit()), "its revision is {revision:?}");
    Ok(Some(revision.into()))
}
