//! A model's options, in the shape of its TOML file. docs/serving.md describes each key.

use std::collections::BTreeMap;
use std::time::Duration;

use bytesize::ByteSize;
use serde::Deserialize;

use crate::options::text::{self, by_name, duration, with_model_options};
use crate::{CropRounding, ModelSpec, Picture, Pooling, ResizeFilter, Result};

const VERSION: i64 = 1;

with_model_options! {
    pub struct Config {
        pub version: i64,
        pub file: Option<String>,
        pub model_version: Option<u64>,
        pub labels: Option<LabelFiles>,
        #[serde(deserialize_with = "duration")]
        pub timeout: Option<Duration>,

        pub outputs: Option<Vec<String>>,
        pub picture: BTreeMap<String, PictureConfig>,
        pub pool: BTreeMap<String, PoolConfig>,
        pub lazy: Option<bool>,
        pub cpu_fallback: Option<bool>,
        #[serde(deserialize_with = "duration")]
        pub load_timeout: Option<Duration>,
    }
}

/// The names of the files that hold labels.
#[derive(Clone, Debug, Deserialize)]
#[serde(untagged, expecting = "write a file's name, or a table with one for each output")]
pub enum LabelFiles {
    ForAll(String),
    ByOutput(BTreeMap<String, String>),
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PictureConfig {
    size: Option<[usize; 2]>,
    letterbox: Option<u8>,
    #[serde(deserialize_with = "by_name")]
    filter: Option<ResizeFilter>,
    center_crop: Option<usize>,
    #[serde(deserialize_with = "by_name")]
    crop_rounding: Option<CropRounding>,
    swap_red_and_blue: bool,
    mean: Option<Vec<f32>>,
    scale: Option<Vec<f32>>,
    channels_last: bool,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct PoolConfig {
    /// Without one, the first token is taken.
    mask: Option<String>,
    normalize: Option<bool>,
}

impl Config {
    pub fn parse(text: &str) -> Result<Self> {
        text::read(text, "configuration", VERSION)
    }

    pub fn apply(&self, mut spec: ModelSpec) -> ModelSpec {
        spec = self.outputs.iter().fold(spec, ModelSpec::outputs);
        spec = self.picture.iter().fold(spec, |spec, (input, config)| spec.picture(input, config.picture()));
        spec = self.pool.iter().fold(spec, |spec, (output, config)| spec.pool(output, config.pooling()));
        spec = self.lazy.into_iter().fold(spec, ModelSpec::lazy);
        spec = self.cpu_fallback.into_iter().fold(spec, ModelSpec::cpu_fallback);
        self.configure(self.load_timeout.into_iter().fold(spec, ModelSpec::timeout))
    }
}

impl LabelFiles {
    /// Each file with its output, or with `None` if it is for all.
    pub fn files(&self) -> Vec<(Option<&String>, &String)> {
        match self {
            Self::ForAll(file) => vec![(None, file)],
            Self::ByOutput(files) => files.iter().map(|(output, file)| (Some(output), file)).collect(),
        }
    }
}

impl PictureConfig {
    fn picture(&self) -> Picture {
        let mut picture = self.size.iter().fold(Picture::new(), |picture, size| picture.size(size[0], size[1]));
        picture = self.letterbox.into_iter().fold(picture, Picture::letterbox);
        picture = self.filter.into_iter().fold(picture, Picture::filter);
        picture = self.center_crop.into_iter().fold(picture, Picture::center_crop);
        picture = self.crop_rounding.into_iter().fold(picture, Picture::crop_rounding);
        picture = self.mean.iter().cloned().fold(picture, Picture::mean);
        picture = self.scale.iter().cloned().fold(picture, Picture::scale);
        picture.swap_red_and_blue(self.swap_red_and_blue).channels_last(self.channels_last)
    }
}

impl PoolConfig {
    fn pooling(&self) -> Pooling {
        let pooling = self.mask.as_ref().map_or_else(Pooling::first_token, Pooling::masked_mean);
        self.normalize.into_iter().fold(pooling, Pooling::normalize)
    }
}
