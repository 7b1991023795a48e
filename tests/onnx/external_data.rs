//! ONNX external data: weights in separate files.

use std::fs;
use std::path::{Path, PathBuf};

use prost::Message;
use vkserve::ErrorKind::{InvalidModel, NotFound, Unsupported};
use vkserve::{ModelSpec, Result, Tensor};

use crate::build::*;

fn external(name: &str, count: i64, entries: &[(&str, &str)]) -> TensorProto {
    let external_data =
        entries.iter().map(|&(key, value)| StringEntry { key: key.into(), value: value.into() }).collect();
    TensorProto {
        name: name.into(),
        dims: vec![count],
        data_type: F32,
        data_location: 1,
        external_data,
        ..Default::default()
    }
}

fn adding(initializer: Vec<TensorProto>) -> ModelProto {
    model(18, GraphProto { initializer, ..x_to_y(vec![node("y = Add x w")]) })
}

/// Writes a model that adds two floats, and beside it `weights.bin` with 1, 2, 3 and 4.
fn write(folder: &Path, entries: &[(&str, &str)]) -> PathBuf {
    fs::create_dir_all(folder).unwrap();
    fs::write(folder.join("weights.bin"), floats(&[1.0, 2.0, 3.0, 4.0]).as_bytes()).unwrap();
    fs::write(folder.join("model.onnx"), adding(vec![external("w", 2, entries)]).encode_to_vec()).unwrap();
    folder.join("model.onnx")
}

fn addend(path: &Path) -> Result<Tensor> {
    with_model(cpu(), ModelSpec::file(path), |model| Ok(infer(model, &[floats(&[0.0; 2])])?.remove(0)))
}

#[test]
fn weights_are_found_beside_the_model() {
    let folder = tempfile::tempdir().unwrap();
    let read = |entries| addend(&write(folder.path(), entries)).unwrap();
    assert_eq!(read(&[("location", "weights.bin")]), floats(&[1.0, 2.0]));
    assert_eq!(read(&[("location", "./weights.bin"), ("offset", "8"), ("length", "8")]), floats(&[3.0, 4.0]));
}

#[cfg(unix)]
#[test]
fn weights_are_found_through_a_hub_caches_links() {
    use std::os::unix::fs::symlink;
    let cache = tempfile::tempdir().unwrap();
    let blobs = cache.path().join("blobs");
    let snapshot = cache.path().join("snapshot");
    write(&blobs, &[("location", "weights.bin")]);
    fs::create_dir(&snapshot).unwrap();
    symlink("../blobs/model.onnx", snapshot.join("model.onnx")).unwrap();
    assert_eq!(addend(&snapshot.join("model.onnx")).unwrap(), floats(&[1.0, 2.0]));

    fs::rename(blobs.join("weights.bin"), blobs.join("5d41402a")).unwrap();
    symlink("../blobs/5d41402a", snapshot.join("weights.bin")).unwrap();
    assert_eq!(addend(&snapshot).unwrap(), floats(&[1.0, 2.0]));
}

/// The hub's Python client keeps large files in a store that all repositories share, each under a prefix of its hash.
#[cfg(unix)]
#[test]
fn weights_are_found_in_a_hub_caches_shared_store() {
    use std::os::unix::fs::symlink;
    let cache = tempfile::tempdir().unwrap();
    let path = |name: &str| cache.path().join(name);
    write(&path("models--a--b/blobs"), &[("location", "weights.bin")]);
    for folder in ["models--a--b/snapshots/c/onnx", "blobs/5d", "blobs/7e"] {
        fs::create_dir_all(path(folder)).unwrap();
    }
    fs::write(path("blobs/.huggingface-shared-blobs"), "1\n").unwrap();
    let snapshot = path("models--a--b/snapshots/c/onnx");
    for name in ["model.onnx", "weights.bin"] {
        symlink(format!("../../../blobs/{name}"), snapshot.join(name)).unwrap();
    }
    for (name, shared) in [("weights.bin", "blobs/5d/5d41"), ("model.onnx", "blobs/7e/7e02")] {
        let blob = path("models--a--b/blobs").join(name);
        fs::rename(&blob, path(shared)).unwrap();
        symlink(format!("../../{shared}"), blob).unwrap();
        assert_eq!(addend(&snapshot).unwrap(), floats(&[1.0, 2.0]));
    }

    fs::write(path("token"), "not for models").unwrap();
    fs::remove_file(snapshot.join("weights.bin")).unwrap();
    symlink(path("token"), snapshot.join("weights.bin")).unwrap();
    assert_refused(ModelSpec::file(snapshot), InvalidModel, "leads outside the model's folder");
}

#[cfg(unix)]
#[test]
fn weights_are_found_through_a_kubernetes_volumes_links() {
    use std::os::unix::fs::symlink;
    let volume = tempfile::tempdir().unwrap();
    write(&volume.path().join("..2026_01_01"), &[("location", "weights.bin")]);
    symlink("..2026_01_01", volume.path().join("..data")).unwrap();
    for name in ["model.onnx", "weights.bin"] {
        symlink(format!("..data/{name}"), volume.path().join(name)).unwrap();
    }
    assert_eq!(addend(volume.path()).unwrap(), floats(&[1.0, 2.0]));
}

#[cfg(unix)]
#[test]
fn links_that_lead_outside_the_folder_are_refused() {
    use std::os::unix::fs::symlink;
    let root = tempfile::tempdir().unwrap();
    // This folder's name has the name of the model's folder as a prefix.
    write(&root.path().join("inner-private"), &[]);
    let inner = root.path().join("inner");
    fs::create_dir(&inner).unwrap();
    symlink("../inner-private/weights.bin", inner.join("file")).unwrap();
    symlink(root.path().join("inner-private"), inner.join("folder")).unwrap();
    symlink("file", inner.join("chain")).unwrap();
    for location in ["file", "folder/weights.bin", "chain"] {
        let path = write(&inner, &[("location", location)]);
        assert_refused(ModelSpec::file(path), InvalidModel, "leads outside the model's folder");
    }

    symlink("weights.bin", inner.join("alias")).unwrap();
    assert_eq!(addend(&write(&inner, &[("location", "alias")])).unwrap(), floats(&[1.0, 2.0]));

    fs::write(inner.join("net.param"), "7767517\n1 1\nMemoryData w 0 1 w 0=4\n").unwrap();
    symlink("file", inner.join("net.bin")).unwrap();
    assert_refused(ModelSpec::file(inner.join("net.param")), InvalidModel, "net.bin is a link that leads outside");
}

#[test]
fn locations_outside_the_folder_are_refused() {
    let root = tempfile::tempdir().unwrap();
    let outside = write(root.path(), &[]).with_file_name("weights.bin");
    for location in ["../weights.bin", "sub/../../weights.bin", outside.to_str().unwrap(), ""] {
        let path = write(&root.path().join("inner"), &[("location", location)]);
        assert_refused(ModelSpec::file(path), InvalidModel, "not a path inside the model's folder");
    }
}

#[test]
fn ranges_must_fit_the_file_and_the_tensor() {
    let folder = tempfile::tempdir().unwrap();
    for (entry, words) in [
        (("offset", "9"), "past the end"),
        (("offset", "18446744073709551615"), "past the end"),
        (("offset", "-8"), "is no count"),
        (("length", "16"), "takes 8 bytes, not 16"),
    ] {
        assert_refused(
            ModelSpec::file(write(folder.path(), &[("location", "weights.bin"), entry])),
            InvalidModel,
            words,
        );
    }
}

#[test]
fn a_missing_file_of_weights_or_a_pointer_to_it_is_named() {
    let folder = tempfile::tempdir().unwrap();
    let path = write(folder.path(), &[("location", "other.bin")]);
    assert_refused(ModelSpec::file(&path), NotFound, "other.bin: no such file");
    assert_refused(ModelSpec::bytes(fs::read(&path).unwrap()), Unsupported, "by its path");
    for (contents, words) in
        [("version https://git-lfs.github.com/spec/v1\n", "LFS pointer"), ("<!DOCTYPE html>", "HTML")]
    {
        fs::write(folder.path().join("other.bin"), contents).unwrap();
        assert_refused(ModelSpec::file(&path), InvalidModel, words);
    }
}

#[test]
fn one_range_cannot_be_read_into_memory_without_end() {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("w"), vec![0; 1 << 20]).unwrap();
    let copies = (0..10_000).map(|index| external(&format!("w{index}"), 1 << 18, &[("location", "w")]));
    fs::write(folder.path().join("model.onnx"), adding(copies.collect()).encode_to_vec()).unwrap();
    assert_refused(ModelSpec::file(folder.path()), Unsupported, "repeats its weights");
}
