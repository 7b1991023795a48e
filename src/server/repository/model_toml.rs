//! A served model's TOML file. docs/serving.md describes each key.

use std::time::Duration;

use super::version_policy::VersionPolicy;
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::config::{FromOptionValue, MODEL_OPTIONS, OptionValue, Overrides, ValueData, toml};
use crate::error::ensure;
use crate::{ChainStep, ModelSpec, Result};

const VERSION: u64 = 1;

#[derive(Clone, Default)]
pub struct ModelToml {
    /// The model's file, relative to its version's folder.
    pub file: Option<String>,
    /// Set for a chain, which has no file.
    pub steps: Option<Vec<ChainStep>>,
    /// The numbered folder that serves.
    pub model_version: Option<u64>,
    pub version_policy: Option<VersionPolicy>,
    /// The version for the requests that name none. It serves whatever the policy says.
    pub default_version: Option<u64>,
    pub labels: Option<LabelFiles>,
    /// The timeout of requests that set none.
    pub timeout: Option<Duration>,
    pub options: Overrides<ModelSpec>,
}

/// The names of the files that hold class labels.
#[derive(Clone)]
pub enum LabelFiles {
    ForAll(String),
    ByOutput(SortedMap<String, String>),
}

impl ModelToml {
    pub fn parse(text: &str) -> Result<Self> {
        let mut table = toml::read_versioned(text, "configuration", VERSION)?;
        let parsed = Self {
            file: table.get("file")?,
            steps: table.get("step")?,
            model_version: table.get("model_version")?,
            version_policy: table.get("version_policy")?,
            default_version: table.get("default_version")?,
            labels: table.get("labels")?,
            timeout: table.get("timeout")?,
            options: Overrides::read(MODEL_OPTIONS, &mut table)?,
        };
        table.finish()?;
        let has_policy = parsed.version_policy.is_some() || parsed.default_version.is_some();
        ensure!(
            !(has_policy && parsed.model_version.is_some()),
            InvalidInput,
            "`model_version` serves one version alone; remove it to use `version_policy` or `default_version`"
        );
        Ok(parsed)
    }

    /// The versions that this file asks for, if it says.
    pub fn policy(&self) -> Option<VersionPolicy> {
        self.version_policy.clone().or(self.model_version.map(|number| VersionPolicy::specific(vec![number])))
    }

    /// Applies the file of one `version` on top of this one.
    pub fn override_with(&mut self, version: Self) -> Result<()> {
        ensure!(
            version.version_policy.is_none() && version.default_version.is_none(),
            InvalidInput,
            "`version_policy` and `default_version` go in config.toml, beside the model's numbered folders"
        );
        ensure!(version.steps.is_none(), InvalidInput, "a chain's `step` goes in config.toml, in a folder of its own");
        self.file = version.file.or(self.file.take());
        self.labels = version.labels.or(self.labels.take());
        self.timeout = version.timeout.or(self.timeout);
        self.options.extend(&version.options);
        Ok(())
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
