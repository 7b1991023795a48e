//! Downloads models from the Hugging Face hub into the cache that its other clients use.
//!
//! ```no_run
//! let path = vkserve::hub::Hub::from_env()?.fetch("Xenova/all-MiniLM-L6-v2", |_| ())?;
//! # Ok::<(), vkserve::Error>(())
//! ```

mod blob;
mod cache;
mod checksum;
mod client;
mod companions;
mod download;
mod model_files;
mod names;
mod proxy;
mod retry;

use std::fmt;
use std::path::PathBuf;
use std::time::Duration;

use cache::RepositoryCache;
use client::{HubClient, RepositoryListing};
use companions::DescribedFolder;
use download::Download;
use names::{Commit, FilePath, ModelReference};
use retry::RetryBackoff;

use crate::charset;
use crate::error::{Error, ErrorKind, Result, bail, ensure, error};

/// The time for which failed requests are retried if a cached copy could serve instead.
const RETRY_TIME_IF_CACHED: Duration = Duration::from_secs(2);

/// A hub, and the folder where its files are kept. Any number of threads and processes may share that folder.
#[derive(Clone)]
pub struct Hub {
    cache: PathBuf,
    endpoint: String,
    token: Option<String>,
    offline: bool,
    timeout: Duration,
    retries: u32,
}

/// The progress of one file's download. The first report of each file has `done` at 0.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Progress<'a> {
    /// The file's path in its repository.
    pub file: &'a str,
    /// Bytes received.
    pub done: u64,
    /// Bytes in all.
    pub total: u64,
}

impl Hub {
    /// The public hub, without a token, cached in the folder `cache`. The `HF_*` variables play no part, but
    /// `HTTPS_PROXY`, `HTTP_PROXY`, `ALL_PROXY` and `NO_PROXY` do.
    pub fn new(cache: impl Into<PathBuf>) -> Self {
        let endpoint = "https://huggingface.co".to_owned();
        Self {
            cache: cache.into(),
            endpoint,
            token: None,
            offline: false,
            timeout: Duration::from_secs(30),
            retries: 5,
        }
    }

    /// Follows `HF_HOME`, `HF_HUB_CACHE`, `HF_ENDPOINT`, `HF_TOKEN`, `HF_TOKEN_PATH`, `HF_HUB_DISABLE_IMPLICIT_TOKEN`,
    /// `HF_HUB_OFFLINE` and `HF_HUB_DOWNLOAD_TIMEOUT`, with the defaults of the hub's Python client.
    pub fn from_env() -> Result<Self> {
        let variable = |name: &str| std::env::var_os(name).filter(|value| !value.is_empty());
        let text = |name| variable(name).map(|value| value.to_string_lossy().into_owned());
        let flag = |name| text(name).is_some_and(|value| matches!(&*value.to_lowercase(), "1" | "on" | "yes" | "true"));
        let path = |name| variable(name).map(|value| expand_tilde(value.into()));

        let user_cache = path("XDG_CACHE_HOME").or_else(|| Some(std::env::home_dir()?.join(".cache")));
        let home = path("HF_HOME").or_else(|| Some(user_cache?.join("huggingface")));
        let in_home = |name| home.as_ref().map(|home| home.join(name));
        let cache = path("HF_HUB_CACHE").or_else(|| in_home("hub"));
        let mut hub = Self::new(cache.ok_or_else(|| error!(Io, "there is no home folder for a cache; set HF_HOME"))?);

        hub.offline = flag("HF_HUB_OFFLINE");
        hub.endpoint = text("HF_ENDPOINT").unwrap_or(hub.endpoint);
        if !flag("HF_HUB_DISABLE_IMPLICIT_TOKEN") {
            let saved = || {
                let file = path("HF_TOKEN_PATH").or_else(|| in_home("token"))?;
                Some(charset::decode(&std::fs::read(file).ok()?)?.into_owned())
            };
            hub.token = text("HF_TOKEN").or_else(saved);
        }
        if let Some(seconds) = text("HF_HUB_DOWNLOAD_TIMEOUT") {
            let Ok(seconds @ 1..) = seconds.parse::<u32>() else {
                bail!(InvalidInput, "HF_HUB_DOWNLOAD_TIMEOUT is \"{seconds}\"; it must be a whole number of seconds")
            };
            hub.timeout = Duration::from_secs(seconds.into());
        }
        Ok(hub)
    }

    /// Downloads from a mirror, such as `https://hub.example.com`.
    pub fn endpoint(self, url: impl Into<String>) -> Self {
        Self { endpoint: url.into(), ..self }
    }

    /// Gives access to private and gated repositories. The token goes to the endpoint alone, never where it redirects.
    pub fn token(self, token: impl Into<String>) -> Self {
        Self { token: Some(token.into()), ..self }
    }

    /// Uses the cache alone.
    pub fn offline(self, offline: bool) -> Self {
        Self { offline, ..self }
    }

    /// Sets how long a connection, or another process that downloads the same file, may stall. The default is 30 s.
    pub fn timeout(self, timeout: Duration) -> Self {
        // `Duration::MAX` would overflow the deadlines that are made from it.
        Self { timeout: timeout.min(Duration::from_secs(u32::MAX.into())), ..self }
    }

    /// Sets how many times in a row a request is retried after a transient failure. The default is 5. The count
    /// restarts whenever a download makes progress.
    pub fn retries(self, retries: u32) -> Self {
        Self { retries, ..self }
    }

    /// Brings `OWNER/REPO[@REVISION][/FILE]` into the cache, and returns its path there. A model comes with its weights,
    /// and with the files that say how it takes text or pictures.
    ///
    /// `REVISION` is a branch, a tag or a commit, and `main` by default. Without `FILE` the model is `model.onnx`,
    /// `onnx/model.onnx`, the repository's only ONNX, MNN or Paddle model, or else its checkpoint. `FILE` may also be any
    /// other file.
    ///
    /// A download is checked against the hub's hash, and one that breaks off is resumed. If the hub cannot be reached, a
    /// cached copy is used and a warning is logged. The call blocks: keep it off an executor's threads.
    pub fn fetch(&self, model: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        let fetched = self.fetch_reference(&ModelReference::parse(model)?, &mut progress);
        fetched.map_err(|failure| failure.context(format_args!("hf:{model}")))
    }

    /// As [`Self::fetch`], but prefers the repository's checkpoint if vkserve has its architecture. A checkpoint packs its
    /// texts, and so is faster than an ONNX file.
    pub fn fetch_for_text(&self, model: &str, mut progress: impl FnMut(Progress<'_>)) -> Result<PathBuf> {
        let mut reference = ModelReference::parse(model)?;
        if reference.file.is_none() {
            for name in companions::CHECKPOINT_FILES {
                reference.file = FilePath::new(name);
                match self.fetch_reference(&reference, &mut progress) {
                    Ok(path) => return Ok(path),
                    Err(failure) if failure.kind() == ErrorKind::NotFound => {}
                    Err(failure) => {
                        tracing::warn!("the checkpoint of {} is not used: {failure}", reference.repository);
                        break;
                    }
                }
            }
        }
        self.fetch(model, progress)
    }

    fn fetch_reference(&self, reference: &ModelReference, progress: &mut dyn FnMut(Progress)) -> Result<PathBuf> {
        let cache = RepositoryCache::new(&self.cache, &reference.repository);
        if self.offline {
            return find_cached(reference, &cache).map_err(|missing| missing.context("offline"));
        }
        self.download(reference, &cache, progress).or_else(|failure| fall_back(reference, &cache, failure))
    }

    fn download(
        &self,
        reference: &ModelReference,
        cache: &RepositoryCache,
        progress: &mut dyn FnMut(Progress),
    ) -> Result<PathBuf> {
        let client = HubClient::new(&self.endpoint, self.token.as_deref(), self.timeout, &reference.repository)?;
        let mut backoff = RetryBackoff::new(self.retries);
        if cached_model(reference, cache).is_ok() {
            backoff = backoff.within(RETRY_TIME_IF_CACHED);
        }
        let RepositoryListing { commit, files, permissions } = backoff.run(|| client.list(&reference.revision))?;
        let mut fetch_file = |file: &FilePath| {
            if !files.contains(file) {
                bail!(
                    NotFound,
                    "the repository has no file {file}{}{}",
                    revision_hint(file),
                    model_files::candidates(&files)
                );
            }
            let path = cache.file(&commit, file);
            if !path.is_file() {
                let blob = &RetryBackoff::new(self.retries).run(|| client.describe(&commit, file))?;
                let open = &|offset| client.open(&commit, file, offset);
                let report = &mut |done| progress(Progress { file: file.as_str(), done, total: blob.size });
                let download = Download { cache, blob, permissions, open, report };
                download.run(self.timeout, RetryBackoff::new(self.retries)).map_err(|failure| failure.context(file))?;
                cache.link(&commit, file, blob)?;
            }
            Ok(path)
        };
        let model = reference.file.clone().map_or_else(|| model_files::default_model(&files), Ok)?;
        // Optional weights come before the model, because the cache alone cannot tell that they are missing.
        if let Some(weights) = model_files::optional_weights(&model, &files).filter(|_| files.contains(&model)) {
            fetch_file(&weights)?;
        }
        let exists = |file: &FilePath| files.contains(file);
        let folder = DescribedFolder::of(&model, &exists).filter(|_| exists(&model));
        let snapshot = cache.snapshot(&commit);
        if let Some(folder) = &folder {
            for file in folder.settings() {
                fetch_file(&file)?;
            }
            #[cfg(feature = "text")]
            if let Some(config) = folder.find(companions::CONFIG).filter(|_| companions::is_checkpoint(&model)) {
                crate::check_architecture(crate::options::files::folder_of(&cache.file(&commit, &config)))?;
            }
            for file in folder.modules_and_tokenizer(&snapshot) {
                fetch_file(&file)?;
            }
        }
        let path = fetch_file(&model)?;
        let shards = folder.as_ref().map(|folder| folder.shards(&model, &snapshot)).unwrap_or_default();
        for weights in model_files::external_data(&model, &path)?.into_iter().chain(shards) {
            fetch_file(&weights)?;
        }
        let modules = folder.and_then(|folder| folder.path(companions::MODULES));
        let absent = modules.filter(|modules| companions::is_checkpoint(&model) && !exists(modules));
        // The commit is recorded last, so that an interrupted update leaves the older commit in use. A read-only cache
        // still serves.
        let recorded = absent.map_or(Ok(()), |file| cache.record_absence(&commit, &file));
        let choice = reference.file.is_none().then_some(&model);
        if let Err(failure) = recorded.and_then(|()| cache.record(&reference.revision, &commit, choice)) {
            tracing::warn!("the model may not be found offline: {failure}");
        }
        Ok(path)
    }
}

/// Hides the token.
impl fmt::Debug for Hub {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Hub");
        fields.field("cache", &self.cache).field("endpoint", &self.endpoint).field("offline", &self.offline);
        fields.finish_non_exhaustive()
    }
}

/// Uses the cached copy if the hub is unreachable, but not if the hub refused the request.
fn fall_back(reference: &ModelReference, cache: &RepositoryCache, failure: Error) -> Result<PathBuf> {
    let cached = (failure.kind() == ErrorKind::Io).then(|| find_cached(reference, cache).ok()).flatten();
    let Some(path) = cached else { return Err(failure) };
    tracing::warn!("using the cached copy of {}: {failure}", reference.repository);
    Ok(path)
}

/// The model's path, if the cache has both the model and its weights.
fn find_cached(reference: &ModelReference, cache: &RepositoryCache) -> Result<PathBuf> {
    let (commit, model) = cached_model(reference, cache)?;
    let path = cache.file(&commit, &model);
    let mut needed = model_files::external_data(&model, &path)?;
    let is_cached = |file: &FilePath| cache.file(&commit, file).is_file();
    if let Some(folder) = DescribedFolder::of(&model, &is_cached).filter(|_| companions::is_checkpoint(&model)) {
        // Another client may have fetched the weights alone. Without its modules a model would pool otherwise.
        needed.extend(folder.path(companions::MODULES).filter(|modules| !cache.is_absent(&commit, modules)));
        needed.extend(folder.shards(&model, &cache.snapshot(&commit)));
    }
    for file in needed {
        ensure!(is_cached(&file), NotFound, "{file} is not in the cache");
    }
    Ok(path)
}

/// The commit and the file that `reference` means, if the cache has that file.
fn cached_model(reference: &ModelReference, cache: &RepositoryCache) -> Result<(Commit, FilePath)> {
    let revision = &reference.revision;
    let missing = || error!(NotFound, "the repository is not in the cache at the revision {revision}");
    let commit = cache.commit(revision).filter(|commit| cache.snapshot(commit).is_dir()).ok_or_else(missing)?;
    let is_cached = |file: &FilePath| cache.file(&commit, file).is_file();
    // The cache holds only part of a repository, so its only ONNX file need not be the one that the hub would give.
    let model =
        reference.file.clone().or_else(|| cache.choice(&commit)).or_else(|| model_files::conventional_onnx(is_cached));
    let model = model.or_else(|| companions::checkpoint(&is_cached));
    let model = model.ok_or_else(|| error!(NotFound, "the cache does not say which file is the model; name one"))?;
    ensure!(is_cached(&model), NotFound, "{model} is not in the cache{}", revision_hint(&model));
    Ok((commit, model))
}

/// A suffix for the message about a missing `file`, in case the user wrote a revision after the file's name.
fn revision_hint(file: &FilePath) -> &'static str {
    if file.as_str().contains('@') { "; a revision goes before the file, as in OWNER/REPO@REVISION/FILE" } else { "" }
}

fn expand_tilde(path: PathBuf) -> PathBuf {
    match (path.strip_prefix("~"), std::env::home_dir()) {
        (Ok(rest), Some(home)) => home.join(rest),
        _ => path,
    }
}
