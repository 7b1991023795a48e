//! A folder in the layout of the Hugging Face hub, and the JSON files of settings in it.

use std::path::{Component, Path};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::file::{self, ModelFile};
use crate::charset;
use crate::error::{Error, Result, ensure, error};
use crate::options::FileLog;
use crate::options::files::folder_of;

/// The size of a file of settings. A classifier's labels make the largest.
const MAX_SETTINGS_BYTES: u64 = 16 << 20;

/// Every file is opened through this, so that it lies inside the folder, and is recorded.
#[derive(Clone, Copy)]
pub struct ModelFolder<'a> {
    pub path: &'a Path,
    pub log: &'a FileLog,
}

impl<'a> ModelFolder<'a> {
    /// The folder whose files describe the `model` file. For an export in `onnx/`, that is the repository around it, if
    /// the repository has a `config.json`.
    pub fn around(model: &'a Path, log: &'a FileLog) -> Self {
        let own = folder_of(model);
        let is_export = own.ends_with("onnx") && folder_of(own).join("config.json").is_file();
        Self { path: if is_export { folder_of(own) } else { own }, log }
    }

    pub fn has(self, name: &str) -> bool {
        let path = self.path.join(name);
        self.log.record(&path);
        path.exists()
    }

    /// Returns the file with its length. `name` may come from another of the folder's files.
    pub fn open(self, name: &str) -> Result<(std::fs::File, u64)> {
        check_inside(name)?;
        ModelFile { path: &self.path.join("config.json"), log: self.log }.open_companion(&self.path.join(name))
    }

    pub fn read_text(self, name: &str, max_bytes: u64) -> Result<String> {
        let (file, length) = self.open(name)?;
        ensure!(length <= max_bytes, Unsupported, "{name} has {length} bytes; the limit is {max_bytes}");
        let bytes = file::read_part(&file, length).map_err(|error| file::read_error(Path::new(name), &error))?;
        file::refuse_non_model(&bytes).map_err(|error| error.context(name))?;
        Ok(charset::decode_lossy(&bytes).into_owned())
    }

    pub fn read_json<T: DeserializeOwned>(self, name: &str) -> Result<T> {
        let text = self.read_text(name, MAX_SETTINGS_BYTES)?;
        serde_json::from_str(&text).map_err(|error| error!(InvalidModel, "{name}: {error}"))
    }

    /// Reads a JSON object. A missing file has no settings.
    pub fn settings(self, name: &str) -> Result<Settings> {
        let values = if self.has(name) { self.read_json(name)? } else { Map::new() };
        Ok(Settings { file: name.into(), values })
    }
}

/// Refuses a path that could lead out of a model's folder.
pub fn check_inside(name: &str) -> Result<()> {
    let is_inside = Path::new(name).components().all(|part| matches!(part, Component::Normal(_) | Component::CurDir));
    ensure!(is_inside, InvalidModel, "{name:?} is not a path inside the model's folder");
    Ok(())
}

/// A setting that is `null` counts as absent.
pub struct Settings {
    file: String,
    values: Map<String, Value>,
}

impl Settings {
    /// `key` may lead into nested objects, as `size/height` does.
    pub fn value(&self, key: &str) -> Option<&Value> {
        let mut keys = key.split('/');
        let first = self.values.get(keys.next()?)?;
        keys.try_fold(first, |value, key| value.get(key)).filter(|value| !value.is_null())
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>> {
        let parse = |value| T::deserialize(value).map_err(|error| self.invalid(key, &error));
        self.value(key).map(parse).transpose()
    }

    pub fn get_or<T: DeserializeOwned>(&self, key: &str, default: T) -> Result<T> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    pub fn require<T: DeserializeOwned>(&self, key: &str) -> Result<T> {
        self.get(key)?.ok_or_else(|| self.invalid(key, &"it is missing"))
    }

    /// Refuses a setting that changes the results, unless it is absent or has the one value that is `implemented`.
    pub fn allow_only(&self, key: &str, implemented: impl Into<Value>) -> Result<()> {
        let implemented = implemented.into();
        match self.value(key) {
            Some(value) if *value != implemented => Err(self.unsupported(key)),
            _ => Ok(()),
        }
    }

    pub fn unsupported(&self, key: &str) -> Error {
        let value = self.value(key).unwrap_or(&Value::Null).to_string();
        error!(Unsupported, "{}: \"{key}\": {value:.200} is not supported", self.file)
    }

    pub fn invalid(&self, key: &str, cause: &dyn std::fmt::Display) -> Error {
        error!(InvalidModel, "{}: \"{key}\": {cause}", self.file)
    }
}
