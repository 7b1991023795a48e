//! The names of an output's classes: the forms that their file may have, and whether they fit the output.

use std::collections::BTreeMap;
use std::path::Path;

use serde_json::{Map, Value};

use crate::Result;
use crate::error::{bail, ensure, error};

const JSON_FORMS: &str = "write a list of labels, or an object from each class's number to its label";

pub struct Labels {
    /// The file's name in the configuration.
    pub file: String,
    /// By class. An empty one stands for none.
    pub names: Vec<String>,
}

#[derive(PartialEq, Eq)]
pub enum Fit {
    Yes,
    /// Only a request's sizes can tell.
    Unknown,
    No {
        classes: u64,
    },
}

impl Labels {
    pub fn parse(file: &str, text: &str) -> Result<Self> {
        let is_named_json = Path::new(file).extension().is_some_and(|extension| extension.eq_ignore_ascii_case("json"));
        let names = if is_named_json || looks_like_json(text.trim()) {
            let json = serde_json::from_str(text);
            from_json(json.map_err(|failure| error!(InvalidInput, "the labels are not valid JSON: {failure}"))?)?
        } else {
            text.trim_end().lines().map(|line| line.trim().to_owned()).collect()
        };
        ensure!(!names.is_empty(), InvalidInput, "the file has no labels");
        Ok(Self { file: file.into(), names })
    }

    /// Whether there is a label for each class of an output of `shape`, which has -1 for any size. The classes are the
    /// last axis, or several axes at the end, as in `[N,1000,1,1]`. The first of several axes may be rows.
    pub fn fit(&self, shape: &[i64]) -> Fit {
        let count = self.names.len() as u64;
        let mut classes: u64 = 1;
        // The number of classes that an error names.
        let mut likeliest = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            let may_be_rows = axis == 0 && shape.len() > 1;
            match u64::try_from(size) {
                Ok(size) => classes = classes.saturating_mul(size),
                Err(_) if !may_be_rows && count.is_multiple_of(classes) => return Fit::Unknown,
                Err(_) => break,
            }
            if classes == count && count > 1 {
                return Fit::Yes;
            } else if likeliest == 1 && !may_be_rows {
                likeliest = classes;
            }
        }
        if likeliest == count { Fit::Yes } else { Fit::No { classes: likeliest } }
    }

    pub fn misfit(&self, output: &str, shape: &[i64], classes: u64) -> String {
        let count = self.names.len();
        format!("{:?} has {count} labels, but output {output:?} of shape {shape:?} has {classes} classes", self.file)
    }
}

/// A vocabulary such as `[PAD]` … `[MASK]` also lies in brackets, but closes the first on its own line.
fn looks_like_json(text: &str) -> bool {
    let first_line = text.split_once('\n').map(|(first, _)| first.trim_end());
    let is_wrapped = |(open, close)| {
        text.starts_with(open) && text.ends_with(close) && first_line.is_none_or(|line| !line.contains(close))
    };
    let parses = || text.starts_with(['[', '{']) && serde_json::from_str::<serde::de::IgnoredAny>(text).is_ok();
    [('[', ']'), ('{', '}')].into_iter().any(is_wrapped) || parses()
}

fn from_json(json: Value) -> Result<Vec<String>> {
    match json {
        Value::Array(labels) => labels.into_iter().map(label_of).collect(),
        // The `config.json` of a Hugging Face model has its labels under this key.
        Value::Object(mut object) => match object.remove("id2label") {
            Some(labels) => from_json(labels),
            None => from_object(object),
        },
        _ => bail!(InvalidInput, "{JSON_FORMS}"),
    }
}

/// Takes `{"0": "cat"}`, and `{"cat": 0}` as PyTorch's `class_to_idx` has it.
fn from_object(object: Map<String, Value>) -> Result<Vec<String>> {
    let is_by_label = object.values().all(Value::is_u64);
    let is_ambiguous = is_by_label && object.iter().all(|(key, _)| key.parse::<u64>().is_ok());
    let is_identity = object.iter().all(|(key, value)| key.parse().ok() == value.as_u64());
    ensure!(!is_ambiguous || is_identity, InvalidInput, "both keys and values are numbers; put the labels in a list");

    let mut by_class = BTreeMap::new();
    for (key, value) in object {
        let (class, label) = match value.as_u64() {
            Some(class) if is_by_label => (class, key.trim().into()),
            _ => {
                let class =
                    key.trim().parse().map_err(|_| error!(InvalidInput, "{key:?} is no class; {JSON_FORMS}"))?;
                (class, label_of(value)?)
            }
        };
        ensure!(by_class.insert(class, label).is_none(), InvalidInput, "class {class} has two labels");
    }
    if let Some(missing) = (0..by_class.len() as u64).find(|class| !by_class.contains_key(class)) {
        bail!(InvalidInput, "class {missing} has no label; classes are numbered from 0");
    }
    Ok(by_class.into_values().collect())
}

fn label_of(value: Value) -> Result<String> {
    match value {
        Value::String(label) => Ok(label.trim().into()),
        Value::Number(label) => Ok(label.to_string()),
        // Keras's index of ImageNet has pairs of an identifier and a name.
        Value::Array(mut pair) if pair.len() == 2 && pair.iter().all(Value::is_string) => label_of(pair.remove(1)),
        _ => bail!(InvalidInput, "a label must be a string; {JSON_FORMS}"),
    }
}
