//! Options as TOML spells them, for a benchmark's scenario and a served model's configuration.

use std::str::FromStr;
use std::time::Duration;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer};

use crate::error::{bail, error};
use crate::{Error, Precision, Result};

/// Declares a table with these fields and a model's options, and `configure` to apply the latter. serde's `flatten`
/// would let a misspelt key pass.
macro_rules! with_model_options {
    ($(#[$attribute:meta])* pub struct $name:ident { $($fields:tt)* }) => {
        $(#[$attribute])*
        #[derive(Clone, Debug, Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub struct $name {
            $($fields)*

            #[serde(deserialize_with = "crate::options::text::precision")]
            pub precision: Option<$crate::Precision>,
            #[serde(deserialize_with = "crate::options::text::by_name")]
            pub device: Option<$crate::DeviceChoice>,
            pub max_batch: Option<usize>,
            #[serde(deserialize_with = "crate::options::text::duration")]
            pub batch_delay: Option<Duration>,
            pub independent_rows: Option<bool>,
            pub pad: BTreeMap<String, $crate::options::text::Padding>,
            pub length_buckets: Option<Vec<usize>>,
            pub token_budget: Option<usize>,
            pub queue_capacity: Option<usize>,
            pub queue_bytes: Option<ByteSize>,
            pub warm_up: Vec<BTreeMap<String, Vec<usize>>>,
            pub pinned: Option<bool>,
            pub replicas: Option<usize>,
        }

        impl $name {
            pub fn configure(&self, mut spec: ModelSpec) -> ModelSpec {
                spec = self.precision.into_iter().fold(spec, ModelSpec::precision);
                spec = self.device.iter().cloned().fold(spec, ModelSpec::device);
                spec = self.max_batch.into_iter().fold(spec, ModelSpec::max_batch);
                spec = self.batch_delay.into_iter().fold(spec, ModelSpec::batch_delay);
                spec = self.independent_rows.into_iter().fold(spec, ModelSpec::independent_rows);
                spec = self.pad.iter().fold(spec, |spec, (input, padding)| spec.pad(input, padding.axis, padding.fill));
                spec = self.length_buckets.iter().cloned().fold(spec, ModelSpec::length_buckets);
                spec = self.token_budget.into_iter().fold(spec, ModelSpec::token_budget);
                spec = self.queue_capacity.into_iter().fold(spec, ModelSpec::queue_capacity);
                spec = self.queue_bytes.iter().map(ByteSize::as_u64).fold(spec, ModelSpec::queue_bytes);
                spec = self.warm_up.iter().cloned().fold(spec, ModelSpec::warm_up);
                spec = self.pinned.into_iter().fold(spec, ModelSpec::pinned);
                self.replicas.into_iter().fold(spec, ModelSpec::replicas)
            }
        }
    };
}

pub(crate) use with_model_options;

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Padding {
    pub axis: usize,
    pub fill: f64,
}

/// Reads a file whose format is at `version`. `what` is the format's name.
pub fn read<T: DeserializeOwned>(text: &str, what: &str, version: i64) -> Result<T> {
    #[derive(Deserialize)]
    struct Heading {
        version: Option<i64>,
    }
    // First, because the keys of another version would be reported as unknown.
    match from_toml::<Heading>(text)?.version {
        Some(found) if found == version => from_toml(text),
        Some(other) => bail!(Unsupported, "the {what} has version {other}; this vkserve reads version {version}"),
        None => bail!(InvalidInput, "a {what} must begin with `version = {version}`"),
    }
}

/// The error takes one line.
fn from_toml<T: DeserializeOwned>(text: &str) -> Result<T> {
    toml::from_str(text).map_err(|failure| {
        let before = failure.span().and_then(|span| text.as_bytes().get(..span.start)).unwrap_or_default();
        let line = before.iter().filter(|&&byte| byte == b'\n').count() + 1;
        let hint = text.lines().nth(line - 1).and_then(pasting_hint).unwrap_or_default();
        error!(InvalidInput, "line {line}: {}{hint}", failure.message().trim().replace('\n', "; "))
    })
}

/// Names what a web page or a word processor has left in a line, which TOML's own error does not.
fn pasting_hint(line: &str) -> Option<&'static str> {
    if line.starts_with("```") {
        Some("; remove the Markdown fence")
    } else if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
        Some("; the line has a no-break or other unusual space")
    } else {
        line.contains(['“', '”', '‘', '’']).then_some("; the line has curly quotes")
    }
}

pub fn duration<'de, D: Deserializer<'de>, T: From<Duration>>(source: D) -> Result<T, D::Error> {
    let hint = || D::Error::custom("write a time in quotes and with its unit, as in \"10s\" or \"50ms\"");
    let text = String::deserialize(source).map_err(|_| hint())?;
    humantime::parse_duration(&text).map(T::from).map_err(|_| hint())
}

/// Reads a string as a type that parses from its name.
pub fn by_name<'de, D: Deserializer<'de>, T: FromStr<Err = Error>>(source: D) -> Result<Option<T>, D::Error> {
    String::deserialize(source)?.parse().map(Some).map_err(D::Error::custom)
}

pub fn precision<'de, D: Deserializer<'de>>(source: D) -> Result<Option<Precision>, D::Error> {
    match String::deserialize(source)?.as_str() {
        "f32" => Ok(Some(Precision::F32)),
        "f16" => Ok(Some(Precision::F16)),
        other => Err(D::Error::unknown_variant(other, &["f32", "f16"])),
    }
}
