//! Checks the output names that a caller selects with `ModelSpec::outputs`.

use std::collections::HashSet;

use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure};

const MAX_HINTS: usize = 8;

/// Checks that each of `outputs` is one of a model's `values`, and is named once.
pub fn check_outputs(outputs: &[String], values: &[&str]) -> Result<()> {
    let known: HashSet<_> = values.iter().copied().collect_small();
    let mut named = HashSet::new();
    for name in outputs {
        ensure!(named.insert(name.as_str()), InvalidInput, "the output \"{name}\" is named twice");
        if !known.contains(name.as_str()) {
            let hints = hints(name, values);
            bail!(
                InvalidInput,
                "the model has no value \"{name}\" to make an output of; among its values are {hints:?}"
            );
        }
    }
    Ok(())
}

/// A few names to suggest: those that contain `name` in any letter case, and then the first of `values`.
fn hints<'a>(name: &str, values: &[&'a str]) -> Vec<&'a str> {
    let name = name.to_lowercase();
    let similar = values.iter().filter(|value| value.to_lowercase().contains(&name));
    let mut hints = Vec::new();
    for &value in similar.chain(values) {
        if hints.len() < MAX_HINTS && !hints.contains(&value) {
            hints.push(value);
        }
    }
    hints
}
