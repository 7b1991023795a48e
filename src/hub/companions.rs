//! The files that go with a model's own: a checkpoint's shards, and the files that say how it takes text or pictures.

use std::path::Path;

use serde_json::Value;

use super::names::FilePath;
use crate::charset;
use crate::collections::{CollectSmall, sort};

pub const CONFIG: &str = "config.json";
pub const MODULES: &str = "modules.json";
/// The files that stand for a checkpoint: its weights, or the list of their shards.
pub const CHECKPOINT_FILES: [&str; 2] = ["model.safetensors", "model.safetensors.index.json"];
const SETTINGS: [&str; 6] = [
    CONFIG,
    "config_sentence_transformers.json",
    MODULES,
    "preprocessor_config.json",
    "sentence_bert_config.json",
    "tokenizer_config.json",
];
/// Only the first that exists is read.
const TOKENIZERS: [&str; 2] = ["tokenizer.json", "vocab.txt"];

/// The folder of a repository whose files describe one model.
pub struct DescribedFolder<'a> {
    /// Is empty, or ends in a slash.
    prefix: &'a str,
    exists: &'a dyn Fn(&FilePath) -> bool,
}

impl<'a> DescribedFolder<'a> {
    /// Gives `None` for a model in a format that the hub has no such files for.
    pub fn of(model: &'a FilePath, exists: &'a dyn Fn(&FilePath) -> bool) -> Option<Self> {
        let own = model.as_str().trim_end_matches(|character| character != '/');
        let around = own.strip_suffix("onnx/").filter(|around| around.is_empty() || around.ends_with('/'));
        let around = around.map(|prefix| Self { prefix, exists }).filter(|around| around.find(CONFIG).is_some());
        (is_checkpoint(model) || model.as_str().ends_with(".onnx"))
            .then(|| around.unwrap_or(Self { prefix: own, exists }))
    }

    pub fn path(&self, name: &str) -> Option<FilePath> {
        FilePath::new(&format!("{}{name}", self.prefix))
    }

    pub fn find(&self, name: &str) -> Option<FilePath> {
        self.path(name).filter(self.exists)
    }

    pub fn settings(&self) -> Vec<FilePath> {
        SETTINGS.iter().filter_map(|name| self.find(name)).collect_small()
    }

    /// The files that [`Self::settings`] lead to, once those are in the `snapshot`. The tokenizer is last, so that a
    /// download that is interrupted never leaves it without the pooling.
    pub fn modules_and_tokenizer(&self, snapshot: &Path) -> Vec<FilePath> {
        let modules = self.find(MODULES).map(|file| read_json(snapshot, &file)).unwrap_or_default();
        let folders = modules.as_array().into_iter().flatten().filter_map(|module| module["path"].as_str());
        let mut files = Vec::new();
        for folder in folders.filter(|folder| !folder.is_empty()) {
            files
                .extend([CONFIG, CHECKPOINT_FILES[0]].iter().filter_map(|name| self.find(&format!("{folder}/{name}"))));
        }
        files.extend(TOKENIZERS.iter().find_map(|name| self.find(name)));
        files
    }

    /// The shards that `model` lists, if it is an index and is in the `snapshot`.
    pub fn shards(&self, model: &FilePath, snapshot: &Path) -> Vec<FilePath> {
        let index = if model.as_str().ends_with(".index.json") { read_json(snapshot, model) } else { Value::Null };
        let names = index["weight_map"].as_object().into_iter().flat_map(|map| map.values());
        let mut shards: Vec<_> = names.filter_map(|name| self.path(name.as_str()?)).collect_small();
        sort(&mut shards);
        shards.dedup();
        shards
    }
}

pub fn is_checkpoint(model: &FilePath) -> bool {
    model.as_str().rsplit('/').next().is_some_and(|name| CHECKPOINT_FILES.contains(&name))
}

/// The file that stands for the checkpoint at the top of a repository.
pub fn checkpoint(exists: &dyn Fn(&FilePath) -> bool) -> Option<FilePath> {
    let top = DescribedFolder { prefix: "", exists };
    top.find(CONFIG).and(CHECKPOINT_FILES.iter().find_map(|name| top.find(name)))
}

/// A file that is not JSON leads to no others. The importer reports it.
fn read_json(snapshot: &Path, file: &FilePath) -> Value {
    let bytes = std::fs::read(snapshot.join(file.as_str())).unwrap_or_default();
    serde_json::from_str(&charset::decode_lossy(&bytes)).unwrap_or_default()
}
