//! Parses an [`OptionValue`] as a Rust type: numbers, durations, sizes, names, lists and maps.

use std::path::PathBuf;
use std::time::Duration;

use bytesize::ByteSize;

use super::value::{OptionValue, ValueData};
use crate::collections::CollectSmall;
use crate::collections::SortedMap;
use crate::error::error;
use crate::{CropRounding, DeviceChoice, Precision, Priority, ResizeFilter, Result, Tier, WeightFormat};

/// The part of an option's type that changes how an interface spells the option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ValueKind {
    /// A boolean. Its flag needs no value.
    Switch,
    /// A duration. Its key in the C API ends in `_ms`.
    Duration,
    /// Any other type, with the placeholder that `--help` shows for it.
    Other(&'static str),
}

/// A type that an option or a key of a TOML file can have.
pub trait FromOptionValue: Sized {
    const KIND: ValueKind = ValueKind::Other("VALUE");

    fn parse(value: &OptionValue) -> Result<Self>;
}

impl FromOptionValue for bool {
    const KIND: ValueKind = ValueKind::Switch;

    fn parse(value: &OptionValue) -> Result<Self> {
        let parsed = match value.data {
            ValueData::Bool(switch) => Some(switch),
            _ => value.untyped_text().and_then(|text| text.parse().ok()),
        };
        parsed.ok_or_else(|| value.is_not("true or false"))
    }
}

fn integer(value: &OptionValue, largest: i128) -> Result<i128> {
    let parsed = match value.data {
        ValueData::Integer(number) => Some(number),
        _ => value.untyped_text().and_then(|text| text.trim().parse().ok()),
    };
    parsed.filter(|number| (0..=largest).contains(number)).ok_or_else(|| value.is_not("a whole number in range"))
}

macro_rules! unsigned_integers {
    ($($type:ty),+) => {$(
        impl FromOptionValue for $type {
            const KIND: ValueKind = ValueKind::Other("N");

            fn parse(value: &OptionValue) -> Result<Self> {
                Ok(integer(value, Self::MAX as i128)? as Self)
            }
        }
    )+};
}

unsigned_integers!(u8, u32, u64, usize);

impl FromOptionValue for f64 {
    fn parse(value: &OptionValue) -> Result<Self> {
        let parsed = match value.data {
            ValueData::Float(number) => Some(number),
            ValueData::Integer(number) => Some(number as f64),
            _ => value.untyped_text().and_then(|text| text.trim().parse().ok()),
        };
        parsed.ok_or_else(|| value.is_not("a number"))
    }
}

impl FromOptionValue for f32 {
    fn parse(value: &OptionValue) -> Result<Self> {
        Ok(f64::parse(value)? as f32)
    }
}

impl FromOptionValue for String {
    const KIND: ValueKind = ValueKind::Other("NAME");

    fn parse(value: &OptionValue) -> Result<Self> {
        value.text().map(Self::from).ok_or_else(|| value.is_not("a string"))
    }
}

impl FromOptionValue for PathBuf {
    const KIND: ValueKind = ValueKind::Other("PATH");

    fn parse(value: &OptionValue) -> Result<Self> {
        match &value.data {
            ValueData::FlagBytes(bytes) => Ok(bytes.into()),
            _ => Ok(String::parse(value)?.into()),
        }
    }
}

impl FromOptionValue for Duration {
    const KIND: ValueKind = ValueKind::Duration;

    fn parse(value: &OptionValue) -> Result<Self> {
        if let ValueData::CText(text) = &value.data {
            let milliseconds = text.trim().parse::<f64>().ok();
            let parsed = milliseconds.and_then(|milliseconds| Self::try_from_secs_f64(milliseconds / 1e3).ok());
            return parsed.ok_or_else(|| value.is_not("a number of milliseconds"));
        }
        let hint = match value.data {
            ValueData::FlagText(_) => "write a time with its unit, as in 10s or 50ms",
            _ => "write a time in quotes and with its unit, as in \"10s\" or \"50ms\"",
        };
        let parsed = value.text().and_then(|text| humantime::parse_duration(text).ok());
        parsed.ok_or_else(|| value.locate(error!(InvalidInput, "{hint}")))
    }
}

impl FromOptionValue for ByteSize {
    const KIND: ValueKind = ValueKind::Other("SIZE");

    fn parse(value: &OptionValue) -> Result<Self> {
        let with_unit = || value.text()?.trim().parse().ok();
        let parsed = u64::parse(value).ok().map(Self).or_else(with_unit);
        parsed.ok_or_else(|| value.is_not("a whole number of bytes, or a size such as 512MiB or 4GB"))
    }
}

macro_rules! parsed_by_from_str {
    ($($type:ty = $placeholder:literal),+) => {$(
        impl FromOptionValue for $type {
            const KIND: ValueKind = ValueKind::Other($placeholder);

            fn parse(value: &OptionValue) -> Result<Self> {
                String::parse(value)?.parse().map_err(|error| value.locate(error))
            }
        }
    )+};
}

parsed_by_from_str!(DeviceChoice = "DEVICE", ResizeFilter = "FILTER", CropRounding = "ROUNDING");

/// The position of `value` among the `choices`, which have `|` between them.
fn choice(value: &OptionValue, choices: &str) -> Result<usize> {
    let position = choices.split('|').position(|choice| Some(choice) == value.text());
    position.ok_or_else(|| value.is_not(&choices.replace('|', " or ")))
}

macro_rules! one_of {
    ($type:ty, $choices:literal, $variants:expr) => {
        impl FromOptionValue for $type {
            const KIND: ValueKind = ValueKind::Other($choices);

            fn parse(value: &OptionValue) -> Result<Self> {
                Ok($variants[choice(value, $choices)?])
            }
        }
    };
}

one_of!(Precision, "f32|f16", [Self::F32, Self::F16]);
one_of!(WeightFormat, "file|int8|int4", [Self::File, Self::Int8, Self::Int4]);
one_of!(Tier, "portable|matrix|hopper", [Self::Portable, Self::Matrix, Self::Hopper]);
one_of!(Priority, "low|normal|high", Self::ALL);

/// The items of a TOML list, or of untyped text with commas between them.
fn list_items(value: &OptionValue) -> Result<Vec<OptionValue>> {
    if let ValueData::List(items) = &value.data {
        return Ok(items.clone());
    }
    let text = value.untyped_text().ok_or_else(|| value.is_not("a list"))?;
    Ok(text.split(',').map(|item| value.part(item)).collect_small())
}

impl<T: FromOptionValue> FromOptionValue for Vec<T> {
    const KIND: ValueKind = ValueKind::Other("N,N");

    fn parse(value: &OptionValue) -> Result<Self> {
        let mut parsed = Self::new();
        for item in &list_items(value)? {
            parsed.push(T::parse(item)?);
        }
        Ok(parsed)
    }
}

/// The two items of a TOML list or of untyped text. Text is split at its last comma, since a name in front may have
/// one.
pub(super) fn pair(value: &OptionValue) -> Result<[OptionValue; 2]> {
    let items = match &value.data {
        ValueData::List(items) => items.clone().try_into().ok(),
        _ => {
            let halves = value.untyped_text().and_then(|text| text.rsplit_once(','));
            halves.map(|(first, second)| [value.part(first), value.part(second)])
        }
    };
    items.ok_or_else(|| value.is_not("two values with a comma between"))
}

impl<T: FromOptionValue> FromOptionValue for [T; 2] {
    fn parse(value: &OptionValue) -> Result<Self> {
        let [first, second] = pair(value)?;
        Ok([T::parse(&first)?, T::parse(&second)?])
    }
}

/// The entries of a TOML table. A flag gives them in TOML too, as in `--pool 'y = { mask = "m" }'`.
pub(super) fn table_entries(value: &OptionValue) -> Result<Vec<(String, OptionValue)>> {
    match &value.data {
        ValueData::Table(entries) => Ok(entries.clone()),
        #[cfg(feature = "cli")]
        ValueData::FlagText(text) => table_entries(&super::toml_parser::parse(text)?),
        _ => Err(value.is_not("a table")),
    }
}

impl<T: FromOptionValue> FromOptionValue for SortedMap<String, T> {
    const KIND: ValueKind = ValueKind::Other("NAME={KEY=VALUE}");

    fn parse(value: &OptionValue) -> Result<Self> {
        let mut parsed = Self::new();
        for (key, item) in table_entries(value)? {
            parsed.insert(key, T::parse(&item)?);
        }
        Ok(parsed)
    }
}
