//! `@REVISION`, against a mock hub.

use std::fs;

use vkserve::ErrorKind;

use crate::hub::{MODEL, Setup, assert_fails, content};
use crate::mock_hub::{Fault, MockHub, REPOSITORY};
use crate::shell::{Shell, demo_file};

const OLDER: &[u8] = b"an older model";
const COMMIT: &str = "0123456789abcdef0123456789abcdef01234567";

fn add_revision(mock: &MockHub, name: &'static str, model: &[u8]) {
    mock.state().revisions.insert(name, (COMMIT.to_owned(), [("net.onnx".to_owned(), model.to_vec())].into()));
}

/// A hub with `MODEL` on its main branch, and `OLDER` at the revision `name`.
fn with_revision(name: &'static str) -> Setup {
    let setup = Setup::new(&[("model.onnx", MODEL), ("model@2x.onnx", b"twice")]);
    add_revision(&setup.mock, name, OLDER);
    setup
}

#[test]
fn a_branch_or_tag_is_fetched_and_then_found_offline_by_its_name_and_its_commit() {
    for (name, written) in [("v1.0", "v1.0"), ("refs/pr/3", "refs/pr/3"), ("release/2", "release%2F2"), ("a#b", "a#b")]
    {
        let setup = with_revision(name);
        let model = format!("{REPOSITORY}@{written}");
        assert_fails(setup.fetch_offline(&model), ErrorKind::NotFound, &format!("at the revision {name}"));
        assert_eq!(content(setup.fetch(&model)), OLDER);
        assert_eq!(fs::read_to_string(setup.folder().join("refs").join(name)).unwrap(), COMMIT);
        assert_fails(setup.fetch_offline(REPOSITORY), ErrorKind::NotFound, "at the revision main");

        assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
        for model in [format!("{model}/net.onnx"), format!("{REPOSITORY}@{COMMIT}"), model] {
            assert_eq!(content(setup.fetch_offline(&model)), OLDER);
        }
    }
}

#[test]
fn a_commit_is_fetched_by_its_hash_and_needs_no_ref() {
    let setup = with_revision("v1");
    for written in [COMMIT, &COMMIT.to_uppercase()] {
        assert_eq!(content(setup.fetch(&format!("{REPOSITORY}@{written}"))), OLDER);
        assert_eq!(content(setup.fetch_offline(&format!("{REPOSITORY}@{written}"))), OLDER);
    }
    assert!(!setup.folder().join("refs").exists());
    assert_eq!(content(setup.fetch("owner/repo@0123456")), OLDER);
    assert_eq!(content(setup.fetch_offline("owner/repo@0123456")), OLDER);
}

#[test]
fn no_other_revision_stands_in_for_the_one_that_is_named() {
    let setup = with_revision("v1");
    let pinned = format!("{REPOSITORY}@{COMMIT}");
    setup.fetch(REPOSITORY).unwrap();
    assert_fails(setup.fetch("owner/repo@v2"), ErrorKind::NotFound, "check the name and the revision");
    assert_fails(setup.fetch_offline(&pinned), ErrorKind::NotFound, "not in the cache at the revision");
    setup.mock.state().fault = Some(Fault::IgnoredRevision);
    assert_fails(setup.fetch(&pinned), ErrorKind::Io, "answered with another commit");
    setup.mock.state().fault = Some(Fault::Status(503));
    assert_fails(setup.fetch("owner/repo@v1"), ErrorKind::Io, "answered 503");
}

#[test]
fn an_at_sign_in_a_files_name_is_no_revision() {
    let setup = with_revision("v1");
    assert_eq!(content(setup.fetch("owner/repo/model@2x.onnx")), b"twice");
    assert_eq!(content(setup.fetch("owner/repo@main/model@2x.onnx")), b"twice");
    assert_fails(setup.fetch("owner/repo/net.onnx@v1"), ErrorKind::NotFound, "a revision goes before the file");
}

#[test]
fn a_commit_whose_weights_did_not_arrive_is_not_served_offline() {
    let setup = Setup::new(&[("net.mnn", MODEL), ("net.mnn.weight", &[7; 100])]);
    let pinned = format!("{REPOSITORY}@{}/net.mnn", "a".repeat(40));
    setup.mock.state().fault = Some(Fault::Cut(50));
    assert_fails(setup.fetch(&pinned), ErrorKind::Io, "net.mnn.weight: the download broke off");
    assert_fails(setup.fetch_offline(&pinned), ErrorKind::NotFound, "not in the cache");
}

#[test]
fn the_command_line_takes_a_revision() {
    let mock = MockHub::new(&[("model.onnx", &fs::read(demo_file("digits.onnx")).unwrap())]);
    add_revision(&mock, "v1", &fs::read(demo_file("wine.onnx")).unwrap());
    let shell = Shell::new().with("HF_ENDPOINT", mock.url());
    assert!(shell.succeeds("inspect hf:owner/repo@v1 --device cpu").contains("f32[N,13]"));
}
