//! Class labels: parses a text or JSON file of labels, and checks that an output has as many classes.

use std::path::Path;

use serde_json::{Map, Value};

use crate::Result;
use crate::collections::CollectSmall;
use crate::error::{bail, ensure, error};

const JSON_FORMS: &str = "write a list of labels, or an object from each class's number to its label";

pub struct Labels {
    /// The file's name in the configuration.
    pub file: String,
    /// Indexed by class. An empty string means that the class has no label.
    pub names: Vec<String>,
}

#[derive(PartialEq, Eq)]
pub enum LabelFit {
    Yes,
    /// The number of classes is dynamic, so each request must be checked.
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
            from_json(json.map_err(|error| error!(InvalidInput, "the labels are not valid JSON: {error}"))?)?
        } else {
            text.trim_end().lines().map(|line| line.trim().to_owned()).collect_small()
        };
        ensure!(!names.is_empty(), InvalidInput, "the file has no labels");
        Ok(Self { file: file.into(), names })
    }

    /// Checks that there is one label for each class of an output. -1 in `shape` is a dynamic axis. The classes are the
    /// last axis, or several trailing axes, as in `[N,1000,1,1]`. The first of several axes may be the batch axis.
    pub fn fit(&self, shape: &[i64]) -> LabelFit {
        let count = self.names.len() as u64;
        let mut classes: u64 = 1;
        // The best guess at the number of classes, for the error message.
        let mut reported_classes = 1;
        for (axis, &size) in shape.iter().enumerate().rev() {
            let may_be_rows = axis == 0 && shape.len() > 1;
            match u64::try_from(size) {
                Ok(size) => classes = classes.saturating_mul(size),
                Err(_) if !may_be_rows && count.is_multiple_of(classes) => return LabelFit::Unknown,
                Err(_) => break,
            }
            if classes == count && count > 1 {
                return LabelFit::Yes;
            } else if reported_classes == 1 && !may_be_rows {
                reported_classes = classes;
            }
        }
        if reported_classes == count { LabelFit::Yes } else { LabelFit::No { classes: reported_classes } }
    }

    pub fn mismatch_message(&self, output: &str, shape: &[i64], classes: u64) -> String {
        let count = self.names.len();
        format!("{:?} has {count} labels, but output {output:?} of shape {shape:?} has {classes} classes", self.file)
    }
}

/// A vocabulary that runs from `[PAD]` to `[MASK]` also starts and ends with a bracket. Unlike JSON that spans lines, it
/// closes its first bracket on its first line.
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
        Value::Array(values) => {
            let mut labels = Vec::new();
            for value in values {
                labels.push(label_of(value)?);
            }
            Ok(labels)
        }
        // The `config.json` of a Hugging Face model has its labels under this key.
        Value::Object(mut object) => match object.remove("id2label") {
            Some(labels) => from_json(labels),
            None => from_object(object),
        },
        _ => bail!(InvalidInput, "{JSON_FORMS}"),
    }
}

/// Reads `{"0": "cat"}`, or the reverse, `{"cat": 0}`, which PyTorch's `class_to_idx` has.
fn from_object(object: Map<String, Value>) -> Result<Vec<String>> {
    let is_by_label = object.values().all(Value::is_u64);
    let is_ambiguous = is_by_label && object.iter().all(|(key, _)| key.parse::<u64>().is_ok());
    let is_identity = object.iter().all(|(key, value)| key.parse().ok() == value.as_u64());
    ensure!(!is_ambiguous || is_identity, InvalidInput, "both keys and values are numbers; put the labels in a list");

    let mut by_class = vec![None::<String>; object.len()];
    for (key, value) in object {
        let (class, label) = match value.as_u64() {
            Some(class) if is_by_label => (class, key.trim().into()),
            _ => {
                let class =
                    key.trim().parse().map_err(|_| error!(InvalidInput, "{key:?} is no class; {JSON_FORMS}"))?;
                (class, label_of(value)?)
            }
        };
        // A class beyond the number of labels leaves a gap below it, which is reported after the loop.
        if let Some(place) = usize::try_from(class).ok().and_then(|class| by_class.get_mut(class)) {
            ensure!(place.replace(label).is_none(), InvalidInput, "class {class} has two labels");
        }
    }
    let mut labels = Vec::new();
    for (class, label) in by_class.into_iter().enumerate() {
        labels.push(
            label.ok_or_else(|| error!(InvalidInput, "class {class} has no label; classes are numbered from 0"))?,
        );
    }
    Ok(labels)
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
