//! An option's value as a user wrote it, before its type is known.

use std::ffi::OsString;

use crate::Error;
use crate::error::error;

/// A value from a TOML file, a command-line flag or `vks_set`.
#[derive(Clone, Debug)]
pub struct OptionValue {
    /// The value itself.
    pub data: ValueData,
    /// The line in a TOML file, for error messages.
    pub line: Option<usize>,
}

/// The C API and the command line give untyped text. The other variants are TOML's types.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub enum ValueData {
    /// The value of `vks_set`, in which a duration is a number of milliseconds.
    CText(String),
    /// The value of a flag, in which a duration has a unit.
    FlagText(String),
    /// The value of a flag that is not UTF-8. Only a path may be such a value.
    FlagBytes(OsString),
    String(String),
    Integer(i128),
    Float(f64),
    Bool(bool),
    Date,
    List(Vec<OptionValue>),
    Table(Vec<(String, OptionValue)>),
}

impl OptionValue {
    pub(super) fn new(data: ValueData) -> Self {
        Self { data, line: None }
    }

    /// The text from the C API or from a flag, which may spell a value of any type.
    pub(super) fn untyped_text(&self) -> Option<&str> {
        match &self.data {
            ValueData::CText(text) | ValueData::FlagText(text) => Some(text),
            _ => None,
        }
    }

    /// Untyped text, or a TOML string.
    pub(super) fn text(&self) -> Option<&str> {
        match &self.data {
            ValueData::String(text) => Some(text),
            _ => self.untyped_text(),
        }
    }

    /// Makes a value of a `part` of this value's untyped text.
    pub(super) fn part(&self, part: &str) -> Self {
        match self.data {
            ValueData::CText(_) => Self::new(ValueData::CText(part.into())),
            _ => Self::new(ValueData::FlagText(part.into())),
        }
    }

    /// Puts the line, if there is one, in front of `error`.
    pub(crate) fn locate(&self, error: Error) -> Error {
        match self.line {
            Some(line) => error.context(format_args!("line {line}")),
            None => error,
        }
    }

    /// The error for a value of the wrong type or range, such as `"yes" is not true or false`.
    pub(crate) fn is_not(&self, expected: &str) -> Error {
        let shown = match &self.data {
            ValueData::CText(text) | ValueData::FlagText(text) | ValueData::String(text) => format!("{text:?}"),
            ValueData::FlagBytes(bytes) => format!("{bytes:?}"),
            ValueData::Integer(number) => number.to_string(),
            ValueData::Float(number) => format!("{number:?}"),
            ValueData::Bool(value) => value.to_string(),
            ValueData::Date => "a date".into(),
            ValueData::List(_) => "this list".into(),
            ValueData::Table(_) => "this table".into(),
        };
        self.locate(error!(InvalidInput, "{shown} is not {expected}"))
    }
}
