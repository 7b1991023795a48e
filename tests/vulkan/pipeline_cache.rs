//! The pipeline cache on disk, whole and damaged.

use super::*;
use test_macros::test_needing;
use vkserve::Precision;

fn serve_with(cache_dir: &Path) {
    let mut runner = open(TestOverrides::default(), Some(cache_dir)).load(doubler(), Precision::F32).unwrap();
    assert_doubles(&mut runner, 5);
}

#[test_needing(vulkan)]
fn a_damaged_file_is_replaced() {
    let folder = tempfile::tempdir().unwrap();
    serve_with(folder.path());
    let files: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [file] = &files[..] else { panic!("{files:?}") };
    let whole = std::fs::read(file).unwrap();

    // The last passes our own checks, so the driver sees it.
    let other = [0xa5; 64];
    let foreign = [&whole[..12], &crc32fast::hash(&other).to_le_bytes(), &other].concat();
    for damaged in [&whole[..whole.len() - 1], b"<html>", &foreign] {
        std::fs::write(file, damaged).unwrap();
        serve_with(folder.path());
        let replaced = std::fs::read(file).unwrap();
        // Our mark and version, and after our checksum the driver's own header.
        assert_eq!((&replaced[..12], &replaced[16..48]), (&whole[..12], &whole[16..48]));
    }
}

#[test_needing(vulkan)]
fn a_folder_that_cannot_be_written_costs_only_the_cache() {
    let file = tempfile::NamedTempFile::new().unwrap();
    serve_with(&file.path().join("below a file"));
}
