//! A served model's TOML file. docs/serving.md describes each key.

use std::time::Duration;

use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::config::{FromOptionValue, MODEL_OPTIONS, OptionValue, Overrides, ValueData, toml};
use crate::{ModelSpec, Result};

const VERSION: u64 = 1;

#[derive(Default)]
pub struct ModelToml {
    /// The model's file, relative to its version's folder.
    pub file: Option<String>,
    /// The numbered folder that serves.
    pub model_version: Option<u64>,
    pub labels: Option<LabelFiles>,
    /// The timeout of requests that set none.
    pub timeout: Option<Duration>,
    pub options: Overrides<ModelSpec>,
}

/// The names of the files that hold class labels.
pub enum LabelFiles {
    ForAll(String),
    ByOutput(SortedMap<String, String>),
}

impl ModelToml {
    pub fn parse(text: &str) -> Result<Self> {
        let mut table = toml::read_versioned(text, "configuration", VERSION)?;
        let parsed = Self {
            file: table.get("file")?,
            model_version: table.get("model_version")?,
            labels: table.get("labels")?,
            timeout: table.get("timeout")?,
            options: Overrides::read(MODEL_OPTIONS, &mut table)?,
        };
        table.finish()?;
        Ok(parsed)
    }
}

impl LabelFiles {
    /// Pairs each output with its file. A file for all outputs has `None` as its output.
    pub fn files(&self) -> Vec<(Option<&String>, &String)> {
        match self {
            Self::ForAll(file) => vec![(None, file)],
            Self::ByOutput(files) => files.iter().map(|(output, file)| (Some(output), file)).collect_small(),
        }
    }
}

impl FromOptionValue for LabelFiles {
    fn parse(value: &OptionValue) -> Result<Self> {
        match &value.data {
            ValueData::String(file) => Ok(Self::ForAll(file.clone())),
            ValueData::Table(_) => Ok(Self::ByOutput(SortedMap::parse(value)?)),
            _ => Err(value.is_not("a file of labels; write a file's name, or a table with one for each output")),
        }
    }
}
