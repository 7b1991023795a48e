//! Several processes write one pipeline cache at the same time.

use crate::child::Backend;
use crate::rig::*;

pub fn check(backend: &Backend) {
    let folder = tempfile::tempdir().unwrap();
    let scenario = format!("cache {}", folder.path().display());
    std::thread::scope(|scope| (0..3).for_each(|_| drop(scope.spawn(|| backend.run(&scenario)))));
    let files: Vec<_> = folder.path().read_dir().unwrap().map(|entry| entry.unwrap().path()).collect();
    let [file] = &files[..] else { panic!("{files:?}") };
    // The file has a magic number and a version, and then the checksum of the rest.
    let bytes = std::fs::read(file).unwrap();
    assert_eq!(bytes[12..16], crc32fast::hash(&bytes[16..]).to_le_bytes());
    backend.run(&scenario);
}

pub fn child(folder: &str, backend: &Backend) {
    let rig = backend.rig();
    let engine = rig.builder().cache_dir(folder).start().unwrap();
    convolve(&engine.load("convolver", convolver(16)).wait().unwrap(), 16, 48).unwrap();
    rig.finish(engine);
}
