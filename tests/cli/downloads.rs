//! Downloads from a mock hub that go wrong: hashes, retries and resuming.

use std::fs;
use std::path::PathBuf;

use vkserve::{ErrorKind, Result};

use crate::hub::{BRIEFLY, MODEL, Setup, assert_fails, content};
use crate::mock_hub::{Fault, LARGE, REPOSITORY, etag};

fn large() -> Vec<u8> {
    (0..LARGE).map(|index| (index % 251) as u8).collect()
}

fn with_model(model: &[u8]) -> Setup {
    Setup::new(&[("model.onnx", model)])
}

fn fetch_with_retries(setup: &Setup, retries: u32) -> Result<PathBuf> {
    setup.hub().retries(retries).fetch(REPOSITORY, |_| ())
}

fn put_in_blobs(setup: &Setup, name: &str, content: &[u8]) {
    let blobs = setup.folder().join("blobs");
    fs::create_dir_all(&blobs).unwrap();
    fs::write(blobs.join(name), content).unwrap();
}

#[test]
fn a_download_that_goes_wrong_gives_no_model_and_the_next_one_works() {
    for (fault, cause) in [
        (Fault::Short, "broke off at byte 11 of 22"),
        (Fault::Long, "longer than the 22 bytes"),
        (Fault::Loop, "redirects more than 10 times"),
        (Fault::Status(503), "answered 503"),
        (Fault::HangUp, "cannot reach"),
        (Fault::Silence, "timeout"),
        (Fault::Stall, "timeout"),
    ] {
        let setup = with_model(MODEL);
        setup.mock.state().fault = Some(fault);
        let hub = if cause == "timeout" { setup.hub().timeout(BRIEFLY) } else { setup.hub() };
        assert_fails(hub.fetch(REPOSITORY, |_| ()), ErrorKind::Io, cause);
        assert!(!setup.blobs().contains(&etag(MODEL)), "{fault:?}");
        setup.mock.state().fault = None;
        assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
        assert_eq!(setup.blobs(), [etag(MODEL)], "{fault:?}");
    }
}

#[test]
fn a_damaged_download_is_fetched_once_more_and_never_enters_the_cache() {
    for model in [MODEL, &large()] {
        let setup = with_model(model);
        setup.mock.state().fault = Some(Fault::Damage);
        assert_fails(fetch_with_retries(&setup, 5), ErrorKind::Io, &format!("the hub's is {}", etag(model)));
        assert_eq!(setup.mock.offsets(), [0, 0]);
        assert_eq!(setup.blobs(), [""; 0]);

        setup.mock.state().fault = None;
        setup.mock.state().next_faults.push_back(Some(Fault::Damage));
        assert_eq!(content(fetch_with_retries(&setup, 1)), model);
    }
}

#[test]
fn a_damaged_blob_in_the_cache_is_replaced_before_it_is_linked() {
    let setup = with_model(MODEL);
    put_in_blobs(&setup, &etag(MODEL), &MODEL.to_ascii_uppercase());
    assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
}

#[test]
fn the_hubs_hash_counts_and_not_the_stores_etag() {
    let setup = with_model(MODEL);
    setup.mock.state().fault = Some(Fault::NoSize);
    assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
    assert_eq!(setup.blobs(), [etag(MODEL)]);
}

#[test]
fn a_mirror_without_hashes_serves_and_no_unchecked_partial_file_is_resumed() {
    let setup = with_model(MODEL);
    setup.mock.state().fault = Some(Fault::Etag("5f3a-16"));
    put_in_blobs(&setup, "5f3a-16.incomplete", b"junk");
    assert_eq!(content(setup.fetch(REPOSITORY)), MODEL);
}

#[test]
fn an_empty_file_is_fetched() {
    assert_eq!(content(with_model(b"").fetch(REPOSITORY)), b"");
}

#[test]
fn each_request_is_tried_again_after_a_failure_that_may_pass() {
    use Fault::*;
    // The requests to the hub are for the list, the description and the content.
    let scripts: [&[Option<Fault>]; 7] = [
        &[Some(Status(429))],
        &[Some(HangUp)],
        &[Some(CutListing)],
        &[None, Some(Status(503))],
        &[None, None, Some(Status(408))],
        &[Some(StoreStatus(500))],
        &[Some(RetryAfter(0)), None, Some(Status(502)), None, Some(HangUp)],
    ];
    for script in scripts {
        let setup = with_model(MODEL);
        setup.mock.state().next_faults.extend(script);
        assert_eq!(content(fetch_with_retries(&setup, 1)), MODEL, "{script:?}");
        assert!(setup.mock.state().next_faults.is_empty());
    }
}

#[test]
fn retries_end_and_a_refusal_or_a_long_wait_gets_none() {
    for (fault, kind, cause, requests) in [
        (Fault::Status(503), ErrorKind::Io, "answered 503", 3),
        (Fault::Status(404), ErrorKind::NotFound, "answered 404", 1),
        (Fault::Status(400), ErrorKind::Io, "answered 400", 1),
        (Fault::RetryAfter(3600), ErrorKind::Io, "asks for a wait of 3600 s", 1),
    ] {
        let setup = with_model(MODEL);
        setup.mock.state().fault = Some(fault);
        assert_fails(fetch_with_retries(&setup, 2), kind, cause);
        assert_eq!(setup.mock.state().requests.len(), requests, "{fault:?}");
    }
}

#[test]
fn a_cached_copy_spares_a_long_wait_for_the_hub() {
    let setup = with_model(MODEL);
    setup.fetch(REPOSITORY).unwrap();
    setup.mock.state().requests.clear();
    setup.mock.state().next_faults.push_back(Some(Fault::RetryAfter(30)));
    assert_eq!(content(fetch_with_retries(&setup, 5)), MODEL);
    assert_eq!(setup.mock.state().requests.len(), 1);
}

#[test]
fn a_download_resumes_for_as_long_as_it_gets_further() {
    let setup = with_model(&large());
    setup.mock.state().fault = Some(Fault::Cut(300));
    let mut reports = Vec::new();
    assert_eq!(content(setup.hub().retries(1).fetch(REPOSITORY, |progress| reports.push(progress.done))), large());
    assert_eq!(setup.mock.offsets(), [0, 300, 600, 900]);
    assert!(reports.is_sorted_by(|a, b| a < b) && reports[0] == 0 && reports.ends_with(&[1000]), "{reports:?}");

    let setup = with_model(&large());
    setup.mock.state().fault = Some(Fault::Short);
    assert_fails(fetch_with_retries(&setup, 1), ErrorKind::Io, "broke off at byte 500");
    assert_eq!(setup.mock.offsets(), [0, 500]);
}

#[test]
fn a_later_download_resumes_where_one_broke_off() {
    let setup = with_model(&large());
    setup.mock.state().fault = Some(Fault::Cut(400));
    for cause in ["at byte 400", "at byte 800"] {
        assert_fails(setup.fetch(REPOSITORY), ErrorKind::Io, cause);
        assert_eq!(setup.blobs().len(), 1);
    }
    assert_eq!(content(setup.fetch(REPOSITORY)), large());
    assert_eq!(setup.mock.offsets(), [0, 400, 800]);
    assert_eq!(setup.blobs(), [etag(&large())]);
}

#[test]
fn a_store_that_does_not_send_the_range_is_asked_for_the_whole_file() {
    for (fault, offsets) in
        [(Fault::NoRanges, &[0, 400][..]), (Fault::WrongRange, &[0, 400, 0]), (Fault::StoreStatus(416), &[0, 400, 0])]
    {
        let setup = with_model(&large());
        setup.mock.state().next_faults.extend([Some(Fault::Cut(400)), Some(fault)]);
        assert_eq!(content(fetch_with_retries(&setup, 1)), large());
        assert_eq!(setup.mock.offsets(), offsets, "{fault:?}");
    }
}

#[test]
fn a_partial_file_that_is_not_the_files_start_is_discarded() {
    for (partial, offsets) in [(&b"junk"[..], &[4, 0][..]), (&[0; 22], &[0]), (&[0; 23], &[0])] {
        let setup = with_model(MODEL);
        put_in_blobs(&setup, &format!("{}.incomplete", etag(MODEL)), partial);
        assert_eq!(content(fetch_with_retries(&setup, 1)), MODEL);
        assert_eq!(setup.mock.offsets(), offsets);
        assert_eq!(setup.blobs(), [etag(MODEL)]);
    }
}
