//! `vkserve::hub` against a mock: which files it fetches, and where it puts them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use serde_json::json;
use tempfile::TempDir;
use test_macros::test_needing;
use vkserve::hub::Hub;
use vkserve::{ErrorKind, Result};

use crate::mock_hub::{Fault, MockHub, RENAMED, REPOSITORY, etag};

pub const MODEL: &[u8] = b"the content of a model";
/// The timeout for tests in which nothing will ever arrive.
pub const BRIEFLY: Duration = Duration::from_millis(500);

pub struct Setup {
    pub mock: MockHub,
    pub cache: TempDir,
}

impl Setup {
    pub fn new(files: &[(&str, &[u8])]) -> Self {
        Self { mock: MockHub::new(files), cache: TempDir::new().unwrap() }
    }

    /// A client that does not retry.
    pub fn hub(&self) -> Hub {
        Hub::new(self.cache.path()).endpoint(self.mock.url()).retries(0)
    }

    pub fn fetch(&self, model: &str) -> Result<PathBuf> {
        self.hub().fetch(model, |_| ())
    }

    pub fn fetch_offline(&self, model: &str) -> Result<PathBuf> {
        self.hub().offline(true).fetch(model, |_| ())
    }

    pub fn folder(&self) -> PathBuf {
        self.cache.path().join("models--owner--repo")
    }

    pub fn blobs(&self) -> Vec<String> {
        let entries = fs::read_dir(self.folder().join("blobs")).into_iter().flatten();
        entries.map(|entry| entry.unwrap().file_name().into_string().unwrap()).collect()
    }
}

pub fn content(path: Result<PathBuf>) -> Vec<u8> {
    fs::read(path.unwrap()).unwrap()
}

#[track_caller]
pub fn assert_fails(result: Result<PathBuf>, kind: ErrorKind, cause: &str) {
    let failure = result.unwrap_err();
    assert!(failure.kind() == kind && failure.to_string().contains(cause), "{failure:?}");
}

/// The part of an ONNX file that says where a tensor's data is.
fn stored_in(location: &str) -> Vec<u8> {
    [b"\x0a\x08location\x12", &[location.len() as u8][..], location.as_bytes()].concat()
}

#[test]
fn a_file_is_downloaded_once_into_the_usual_layout() {
    let large: Vec<u8> = (0..700_000).map(|index| (index % 251) as u8).collect();
    let setup = Setup::new(&[("onnx/a b#1.onnx", &large)]);
    let mut reports = Vec::new();
    let path = setup.hub().fetch("owner/repo/onnx/a b#1.onnx", |progress| {
        assert_eq!((progress.file, progress.total), ("onnx/a b#1.onnx", 700_000));
        reports.push(progress.done);
    });
    let path = path.unwrap();
    let commit = "a".repeat(40);
    assert_eq!(path, setup.folder().join("snapshots").join(&commit).join("onnx/a b#1.onnx"));
    assert_eq!(fs::read_link(&path).unwrap(), Path::new("../../../blobs").join(etag(&large)));
    assert_eq!(fs::read(&path).unwrap(), large);
    assert_eq!(fs::read_to_string(setup.folder().join("refs/main")).unwrap(), commit);
    assert!(reports.len() > 2 && reports.is_sorted() && reports[0] == 0 && reports.ends_with(&[700_000]));

    assert_eq!(setup.fetch("owner/repo/onnx/a b#1.onnx").unwrap(), path);
    assert_eq!(setup.mock.downloads(), 1);
}

#[test]
fn without_a_file_the_obvious_one_is_chosen_or_the_candidates_are_listed() {
    let usual = Setup::new(&[("onnx/model_quantized.onnx", b"other"), ("onnx/model.onnx", MODEL)]);
    assert_eq!(content(usual.fetch(REPOSITORY)), MODEL);
    let only = Setup::new(&[("README.md", b"other"), ("net.onnx", MODEL)]);
    assert_eq!(content(only.fetch(REPOSITORY)), MODEL);
    assert_eq!(content(only.fetch_offline(REPOSITORY)), MODEL);

    let several = Setup::new(&[("a.onnx", MODEL), ("b.onnx", MODEL), ("README.md", b"other")]);
    assert_fails(several.fetch(REPOSITORY), ErrorKind::InvalidInput, "its ONNX files are a.onnx, b.onnx");
    assert_fails(several.fetch("owner/repo/c.onnx"), ErrorKind::NotFound, "no file c.onnx; its ONNX files are a.onnx");
    assert_fails(Setup::new(&[("README.md", b"other")]).fetch(REPOSITORY), ErrorKind::NotFound, "no ONNX file");
}

#[test]
fn the_choice_of_a_file_is_stored_in_version_1_and_read_back() {
    let setup = Setup::new(&[("net.onnx", MODEL), ("other.bin", b"other")]);
    setup.fetch(REPOSITORY).unwrap();
    let note = setup.folder().join(".vkserve/v1").join("a".repeat(40));
    assert_eq!(fs::read_to_string(&note).unwrap(), "net.onnx");
    let other = setup.fetch("owner/repo/other.bin").unwrap();
    fs::write(&note, "other.bin").unwrap();
    assert_eq!(setup.fetch_offline(REPOSITORY).unwrap(), other);
}

#[test]
fn a_cached_variant_is_not_taken_for_the_model() {
    let setup = Setup::new(&[("model_quantized.onnx", b"other"), ("model.onnx", MODEL)]);
    setup.fetch("owner/repo/model_quantized.onnx").unwrap();
    assert_fails(setup.fetch_offline(REPOSITORY), ErrorKind::NotFound, "name one");
}

#[test]
fn external_weights_come_along_whatever_their_names() {
    let model = [stored_in("model.onnx_data"), stored_in("./layers/bias")].concat();
    let files = [("onnx/model.onnx_data", &b"weights"[..]), ("onnx/layers/bias", b"bias"), ("onnx/unused", b"other")];
    let setup = Setup::new(&[&files[..], &[("onnx/model.onnx", &model)]].concat());
    let path = setup.fetch(REPOSITORY).unwrap();
    assert_eq!(fs::read(path.with_file_name("model.onnx_data")).unwrap(), b"weights");
    assert_eq!(fs::read(path.with_file_name("layers/bias")).unwrap(), b"bias");
    assert_eq!(setup.mock.downloads(), 3);

    fs::remove_file(path.with_file_name("layers/bias")).unwrap();
    assert_fails(setup.fetch_offline(REPOSITORY), ErrorKind::NotFound, "onnx/layers/bias is not in the cache");
}

#[test]
fn the_only_mnn_model_is_chosen_and_brings_its_weights_if_it_has_any() {
    assert_eq!(content(Setup::new(&[("net.mnn", MODEL)]).fetch(REPOSITORY)), MODEL);
    let setup = Setup::new(&[("net.mnn", MODEL), ("net.mnn.weight", b"weights")]);
    assert_eq!(fs::read(setup.fetch(REPOSITORY).unwrap().with_extension("mnn.weight")).unwrap(), b"weights");
}

#[test]
fn an_ncnn_model_comes_with_its_bin() {
    let setup = Setup::new(&[("x2/up.ncnn.param", MODEL), ("x2/up.ncnn.bin", b"weights")]);
    let path = setup.fetch(&format!("{REPOSITORY}/x2/up.ncnn.param")).unwrap();
    assert_eq!(fs::read(path.with_extension("bin")).unwrap(), b"weights");
}

#[test]
fn a_json_file_that_is_no_model_needs_no_weights() {
    let setup = Setup::new(&[("tokenizer.json", b"{}")]);
    assert_eq!(content(setup.fetch("owner/repo/tokenizer.json")), b"{}");
    assert_eq!(content(setup.fetch_offline("owner/repo/tokenizer.json")), b"{}");
}

#[test]
fn the_longest_timeout_is_no_limit() {
    let setup = Setup::new(&[("model.onnx", MODEL)]);
    assert_eq!(content(setup.hub().timeout(Duration::MAX).fetch("owner/repo", |_| ())), MODEL);
}

#[test]
fn a_paddle_model_is_found_among_other_json_files_and_comes_with_its_weights() {
    let setup = Setup::new(&[("config.json", b"{}"), ("inference.json", MODEL), ("inference.pdiparams", b"weights")]);
    let path = setup.fetch(REPOSITORY).unwrap();
    assert_eq!(fs::read(&path).unwrap(), MODEL);
    assert_eq!(fs::read(path.with_extension("pdiparams")).unwrap(), b"weights");
}

#[test]
fn no_name_leads_out_of_the_cache() {
    let setup = Setup::new(&[("../up.onnx", MODEL), ("model.onnx", &stored_in("../up.onnx"))]);
    for model in [
        "owner",
        "../repo",
        "owner/..",
        "a--b/c",
        "owner/repo/../up.onnx",
        "owner/repo//up",
        "owner/repo/a\\b",
        "owner@v1/repo",
        "owner/repo@",
        "owner/repo@..",
        "owner/repo@..%2F..%2Fup",
        "owner/repo@%2Fup",
        "owner/repo@refs/pr/..",
        "owner/repo@v1/",
    ] {
        assert_fails(setup.fetch(model), ErrorKind::InvalidInput, "is not of the form OWNER/REPO[@REVISION][/FILE]");
    }
    assert!(setup.mock.state().requests.is_empty());

    setup.mock.state().fault = Some(Fault::Etag("../up"));
    assert_fails(setup.fetch(REPOSITORY), ErrorKind::Io, "no valid ETag");
    setup.mock.state().fault = None;
    assert_fails(setup.fetch(REPOSITORY), ErrorKind::InvalidModel, "outside its folder");
    setup.mock.state().commit = "../up".to_owned();
    assert_fails(setup.fetch(REPOSITORY), ErrorKind::Io, "no valid commit");
}

#[test]
fn the_token_follows_redirects_within_the_hub_and_no_others() {
    let setup = Setup::new(&[("model.onnx", MODEL)]);
    setup.mock.state().token = Some("secret");
    assert_fails(setup.fetch(REPOSITORY), ErrorKind::NotFound, "set HF_TOKEN");

    let hub = setup.hub().token("\u{feff}secret\r\n");
    assert_eq!(content(hub.fetch(RENAMED, |_| ())), MODEL);
    let requests = setup.mock.state().requests.clone();
    let to_store = requests.into_iter().filter(|request| request.to_store).map(|request| request.authorization);
    assert_eq!(to_store.collect::<Vec<_>>(), [None]);
    assert!(!format!("{hub:?}").contains("secret"));
}

#[test]
#[cfg(unix)]
fn only_the_user_can_read_what_is_private_or_gated() {
    use std::os::unix::fs::PermissionsExt;

    let mode = |path: &Path| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    for (details, token, is_private) in [
        (json!({ "private": true, "gated": false }), "secret", true),
        (json!({ "private": false, "gated": "manual" }), "secret", true),
        (json!({}), "secret", true),
        (json!({ "private": false, "gated": false }), "secret", false),
        (json!({}), "", false),
    ] {
        let setup = Setup::new(&[("model.onnx", MODEL)]);
        let ordinary = setup.cache.path().join("ordinary");
        fs::write(&ordinary, "").unwrap();
        let expected = if is_private { 0o600 } else { mode(&ordinary) };
        setup.mock.state().details = details;
        setup.mock.state().next_faults.push_back(Some(Fault::Short));
        let fetch = || setup.hub().token(token).fetch(REPOSITORY, |_| ());
        assert_fails(fetch(), ErrorKind::Io, "broke off");
        assert_eq!(mode(&setup.folder().join("blobs").join(&setup.blobs()[0])), expected);
        assert_eq!(mode(&fetch().unwrap()), expected);
    }
}

#[test]
fn the_cached_copy_serves_when_the_hub_is_down_but_not_when_it_refuses() {
    let setup = Setup::new(&[("model.onnx", MODEL)]);
    assert_fails(setup.fetch_offline(REPOSITORY), ErrorKind::NotFound, "offline: the repository is not in the cache");
    assert!(setup.mock.state().requests.is_empty());
    setup.fetch(REPOSITORY).unwrap();
    for fault in [Fault::HangUp, Fault::Status(503), Fault::Status(429)] {
        setup.mock.state().fault = Some(fault);
        assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
    }
    setup.mock.state().fault = Some(Fault::Status(403));
    assert_fails(setup.fetch(REPOSITORY), ErrorKind::NotFound, "answered 403");
}

#[test]
fn a_new_commit_takes_over_only_when_it_is_whole() {
    let setup = Setup::new(&[("model.onnx", MODEL), ("same.onnx", b"same")]);
    setup.fetch(REPOSITORY).unwrap();
    setup.fetch("owner/repo/same.onnx").unwrap();
    setup.mock.state().commit = "b".repeat(40);
    setup.mock.state().files.insert("model.onnx".to_owned(), b"newer".to_vec());

    setup.mock.state().fault = Some(Fault::Short);
    assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
    setup.mock.state().fault = None;
    assert_eq!(content(setup.fetch(REPOSITORY)), b"newer");
    assert_eq!(content(setup.fetch_offline(REPOSITORY)), b"newer");

    let downloads = setup.mock.downloads();
    assert_eq!(content(setup.fetch("owner/repo/same.onnx")), b"same");
    assert_eq!(setup.mock.downloads(), downloads, "content that did not change was downloaded again");
}

#[test]
fn a_stuck_or_killed_download_holds_nobody_up() {
    let setup = Setup::new(&[("model.onnx", MODEL)]);
    let locks = setup.cache.path().join(".locks/models--owner--repo");
    fs::create_dir_all(&locks).unwrap();
    let lock = fs::File::create(locks.join(format!("{}.lock", etag(MODEL)))).unwrap();
    lock.lock().unwrap();
    assert_eq!(content(setup.hub().timeout(4 * BRIEFLY).fetch(REPOSITORY, |_| ())), MODEL);

    lock.unlock().unwrap();
    let blob = setup.folder().join("blobs").join(etag(MODEL));
    fs::rename(&blob, blob.with_extension("x.incomplete")).unwrap();
    assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
    assert_eq!(setup.blobs(), [etag(MODEL)]);
}

#[test_needing(python)]
fn the_cache_is_shared_with_the_python_client_both_ways() {
    let setup = Setup::new(&[("ours/a.onnx", MODEL), ("theirs/b.bin", b"theirs")]);
    let tagged = [("tagged.bin".to_owned(), b"tagged".to_vec())].into();
    setup.mock.state().revisions.insert("refs/pr/3", ("b".repeat(40), tagged));
    let ours = setup.fetch(REPOSITORY).unwrap();
    setup.fetch("owner/repo@refs/pr/3/tagged.bin").unwrap();
    let script = "from huggingface_hub import hf_hub_download as get, scan_cache_dir\n\
        print(get('owner/repo', 'ours/a.onnx', local_files_only=True))\n\
        get('owner/repo', 'theirs/b.bin')\n\
        get('owner/repo', 'tagged.bin', revision='refs/pr/3', local_files_only=True)\n\
        scan = scan_cache_dir()\n\
        print(scan.size_on_disk, scan.warnings)";
    let mut python = Command::new("python3");
    python.args(["-c", script]).env("HF_HOME", setup.cache.path()).env("HF_HUB_CACHE", setup.cache.path());
    python.env("HF_ENDPOINT", setup.mock.url()).env("HF_HUB_DISABLE_TELEMETRY", "1");
    let run = python.env_remove("HF_HUB_OFFLINE").env_remove("HF_TOKEN").output().unwrap();
    let expected = format!("{}\n{} []\n", ours.display(), MODEL.len() + b"theirs".len() + b"tagged".len());
    assert_eq!(String::from_utf8_lossy(&run.stdout), expected, "{}", String::from_utf8_lossy(&run.stderr));

    let downloads = setup.mock.downloads();
    assert_eq!(content(setup.fetch_offline("owner/repo/theirs/b.bin")), b"theirs");
    assert_eq!(content(setup.fetch("owner/repo/theirs/b.bin")), b"theirs");
    assert_eq!(setup.mock.downloads(), downloads);
}
