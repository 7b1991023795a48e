//! Reads a fixture: a model file, and for each case `CASE/inputs/NAME.npy` and the reference engine's
//! `CASE/outputs/NAME.npy`.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use vkserve::Tensor;

pub struct Fixture {
    folder: PathBuf,
}

pub struct Case {
    pub name: String,
    pub inputs: BTreeMap<String, Tensor>,
    pub outputs: BTreeMap<String, Tensor>,
}

impl Case {
    /// A large case takes minutes on a software driver. It has a name such as `large-1x640x640`, or a text of over 32
    /// tokens.
    pub fn is_large(&self) -> bool {
        self.name.starts_with("large-") || self.inputs.get("input_ids").is_some_and(|ids| ids.shape()[1] > 32)
    }
}

impl Fixture {
    pub fn named(name: &str) -> Self {
        Self::at(&super::fixture(name))
    }

    pub fn at(folder: &Path) -> Self {
        Self { folder: folder.into() }
    }

    pub fn model(&self) -> PathBuf {
        let others = ["model.param", "model.mnn", "model.pdmodel", "model.json"].map(|name| self.folder.join(name));
        others.into_iter().find(|path| path.exists()).unwrap_or(self.folder.join("model.onnx"))
    }

    pub fn cases(&self) -> Vec<Case> {
        let tensors = |folder: PathBuf| {
            entries_by_stem(&folder).into_iter().map(|(name, file)| (name, read_npy(&file))).collect()
        };
        let folders = entries_by_stem(&self.folder).into_iter().filter(|(_, path)| path.is_dir());
        folders
            .map(|(name, case)| Case {
                name,
                inputs: tensors(case.join("inputs")),
                outputs: tensors(case.join("outputs")),
            })
            .collect()
    }
}

/// The entries of a folder, by their stems, in which `%2F` stands for a slash.
fn entries_by_stem(folder: &Path) -> BTreeMap<String, PathBuf> {
    let paths = folder.read_dir().unwrap().map(|entry| entry.unwrap().path());
    paths.map(|path| (path.file_stem().unwrap().to_str().unwrap().replace("%2F", "/"), path)).collect()
}

fn read_npy(path: &Path) -> Tensor {
    let bytes = std::fs::read(path).unwrap();
    let file = npyz::NpyFile::new(&bytes[..]).unwrap();
    let shape: Vec<_> = file.shape().iter().map(|&size| size as usize).collect();
    let tensor = match file.dtype().descr().trim_matches(['\'', '<', '|']) {
        "f4" => Tensor::new(shape, file.into_vec::<f32>().unwrap()),
        "i4" => Tensor::new(shape, file.into_vec::<i32>().unwrap()),
        "u1" => Tensor::new(shape, file.into_vec::<u8>().unwrap()),
        _ => Tensor::new(shape, file.into_vec::<i64>().unwrap()),
    };
    tensor.unwrap()
}
