//! The attributes of a node. Where Paddle has renamed one, `names` lists them all, parted by `|`.

use super::Node;
use crate::error::{Error, Result, bail, ensure, error};
use crate::format::paddle::program::Attribute;
use crate::format::paddle::types::Element;
use crate::tensor::DType;

/// These choose a device or a library, or serve training and its tools. A `*` stands for any beginning or end.
const IDLE: &[&str] = &[
    "op_*",
    "use_*",
    "struct_name",
    "name",
    "place",
    "place_type",
    "dst_place_type",
    "force_cpu",
    "is_test",
    "seed",
    "fix_seed",
    "workspace_size_MB",
    "exhaustive_search",
    "*_data_type",
    "force_fp32_output",
    "Scale_*",
    "scale_x",
    "scale_y",
    "scale_out",
    "with_quant_attr",
    "*_threshold",
    "fused_output_scale",
    "stop_gradient",
    "persistable",
    "origin_id",
    "chunk_id",
    "skip_quant",
    "@*",
];

fn is_idle(name: &str) -> bool {
    IDLE.iter().any(|&pattern| match (pattern.strip_prefix('*'), pattern.strip_suffix('*')) {
        (Some(end), _) => name.ends_with(end),
        (_, Some(start)) => name.starts_with(start),
        _ => name == pattern,
    })
}

fn wrong(names: &str, wanted: &str) -> Error {
    error!(InvalidModel, "the attribute \"{}\" must be {wanted}", names.split('|').next().unwrap_or_default())
}

impl<'a> Node<'a> {
    /// Paddle writes out every attribute that its version knows, so those that are off pass.
    pub(super) fn check_attributes_read(&self) -> Result<()> {
        let mut attributes = self.operation.attributes.iter().zip(&self.read);
        match attributes.find(|((name, value), read)| !read.get() && !value.is_off() && !is_idle(name)) {
            Some(((name, _), _)) => bail!(Unsupported, "the attribute \"{name}\" is not supported"),
            None => Ok(()),
        }
    }

    /// The first of `names` that is not an empty list.
    pub fn attribute(&self, names: &str) -> Option<&'a Attribute> {
        let mut found: Option<&Attribute> = None;
        for wanted in names.split('|') {
            for ((_, value), read) in self.operation.attributes.iter().zip(&self.read).filter(|it| it.0.0 == wanted) {
                read.set(true);
                found = found.filter(|&found| *found != Attribute::Ints(Vec::new())).or(Some(value));
            }
        }
        found
    }

    /// Accepts attributes that cannot change a result here. The caller says why.
    pub fn accept(&self, names: &str) {
        self.attribute(names);
    }

    /// Empty if it is absent.
    pub fn ints(&self, names: &str) -> Result<Vec<i64>> {
        match self.attribute(names) {
            None => Ok(Vec::new()),
            Some(Attribute::Ints(values)) => Ok(values.clone()),
            Some(_) => Err(wrong(names, "integers")),
        }
    }

    pub fn floats(&self, names: &str) -> Result<Vec<f32>> {
        match self.attribute(names) {
            None => Ok(Vec::new()),
            Some(Attribute::Ints(values)) => Ok(values.iter().map(|&value| value as f32).collect()),
            Some(Attribute::Floats(values)) => Ok(values.iter().map(|&value| value as f32).collect()),
            Some(_) => Err(wrong(names, "numbers")),
        }
    }

    pub fn int_or(&self, names: &str, default: i64) -> Result<i64> {
        one(names, &self.ints(names)?, default)
    }

    pub fn float_or(&self, names: &str, default: f32) -> Result<f32> {
        one(names, &self.floats(names)?, default)
    }

    pub fn flag(&self, names: &str, default: bool) -> Result<bool> {
        Ok(self.int_or(names, default.into())? != 0)
    }

    /// An integer from 1 to `i32::MAX`, so that two may be multiplied.
    pub fn positive(&self, names: &str, default: i64) -> Result<i64> {
        let value = Some(self.int_or(names, default)?).filter(|value| (1..=i32::MAX.into()).contains(value));
        value.ok_or_else(|| wrong(names, "a positive count"))
    }

    /// Empty if it is absent.
    pub fn text(&self, names: &str) -> Result<&'a str> {
        match self.attribute(names) {
            None => Ok(""),
            Some(Attribute::Text(text)) => Ok(text),
            Some(_) => Err(wrong(names, "text")),
        }
    }

    /// The meaning of a text. The first of `choices` is the default.
    pub fn choice<T: Clone>(&self, names: &str, choices: &[(&str, T)]) -> Result<T> {
        let given = self.text(names)?;
        match choices.iter().find(|(choice, _)| given.is_empty() || given.eq_ignore_ascii_case(choice)) {
            Some((_, meaning)) => Ok(meaning.clone()),
            None => bail!(Unsupported, "{} \"{given}\" is not supported", names.split('|').next().unwrap_or_default()),
        }
    }

    /// The type that holds the one that is named, if any is.
    pub fn element_type(&self, names: &str) -> Result<Option<DType>> {
        let element = match self.attribute(names) {
            Some(Attribute::Text(name)) => (!name.starts_with("Undefined")).then(|| Element::named(name)),
            _ => Some(Element(self.int_or(names, -1)?)).filter(|element| element.0 >= 0),
        };
        element.map(Element::inside).transpose()
    }

    /// Whether the channels of an image are its last axis.
    pub fn is_channels_last(&self) -> Result<bool> {
        let layout = self.text("data_format|data_layout")?;
        let is_last = ["NHWC", "NDHWC", "NLC", "NWC"].contains(&layout);
        let is_first = ["", "NC", "NCL", "NCW", "NCHW", "NCDHW", "AnyLayout"].contains(&layout);
        ensure!(is_first || is_last, Unsupported, "the layout \"{layout}\" is not supported");
        Ok(is_last)
    }
}

fn one<T: Copy>(names: &str, values: &[T], default: T) -> Result<T> {
    match *values {
        [] => Ok(default),
        [value] => Ok(value),
        _ => Err(wrong(names, "one number")),
    }
}
