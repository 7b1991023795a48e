//! One row of an option table, how each interface spells it, and the parsed options that wait to be applied.

use std::ffi::OsStr;
use std::fmt;
use std::panic::RefUnwindSafe;
use std::sync::Arc;

use super::parse::{FromOptionValue, ValueKind};
use super::table_reader::TableReader;
use super::value::{OptionValue, ValueData};
use crate::Result;

/// A builder method with its argument already parsed.
type BoundSetter<B> = Arc<dyn Fn(B) -> B + Send + Sync + RefUnwindSafe>;

/// Makes an [`OptionDef`] from a name, a function `(builder, value) -> builder`, and the text for `--help`.
macro_rules! option {
    ($name:literal, $setter:expr $(, $help:literal)?) => {
        $crate::config::OptionDef::new($name, concat!($($help)?), $setter, |value| {
            $crate::config::OptionDef::bind($setter, value)
        })
    };
}

pub(crate) use option;

/// An option of the builder `B`.
pub struct OptionDef<B> {
    name: &'static str,
    help: &'static str,
    kind: ValueKind,
    parse: fn(&OptionValue) -> Result<BoundSetter<B>>,
    /// The name in each interface, or `None` where the option does not exist.
    toml_name: Option<&'static str>,
    c_name: Option<&'static str>,
    flag_name: Option<&'static str>,
    is_repeatable: bool,
    /// Drops the values that the builder has, before a file or a command line adds its own.
    clear: Option<fn(B) -> B>,
}

impl<B: 'static> OptionDef<B> {
    /// `_setter` only supplies the value's type.
    pub(crate) const fn new<V: FromOptionValue>(
        name: &'static str,
        help: &'static str,
        _setter: fn(B, V) -> B,
        parse: fn(&OptionValue) -> Result<BoundSetter<B>>,
    ) -> Self {
        Self {
            name,
            help,
            kind: V::KIND,
            parse,
            toml_name: Some(name),
            c_name: Some(name),
            flag_name: Some(name),
            is_repeatable: false,
            clear: None,
        }
    }

    pub(crate) fn bind<V>(setter: fn(B, V) -> B, value: &OptionValue) -> Result<BoundSetter<B>>
    where
        V: FromOptionValue + Clone + Send + Sync + RefUnwindSafe + 'static,
    {
        let value = V::parse(value)?;
        Ok(Arc::new(move |builder| setter(builder, value.clone())))
    }

    pub(super) const fn in_toml(self, toml_name: Option<&'static str>) -> Self {
        Self { toml_name, ..self }
    }

    pub(super) const fn in_c(self, c_name: Option<&'static str>) -> Self {
        Self { c_name, ..self }
    }

    /// A switch whose flag starts with `no_` is set to false by the flag.
    pub(super) const fn in_cli(self, flag_name: Option<&'static str>) -> Self {
        Self { flag_name, ..self }
    }

    /// Each value adds to the earlier ones. TOML gives them as a list.
    pub(super) const fn repeatable(self) -> Self {
        Self { is_repeatable: true, ..self }
    }

    /// As [`Self::repeatable`], but the values of one file or command line replace those that the builder had.
    pub(super) const fn replacing(self, clear: fn(B) -> B) -> Self {
        Self { clear: Some(clear), ..self.repeatable() }
    }

    /// The key for `vks_set`.
    pub(crate) fn c_key(&self) -> Option<String> {
        let unit = if self.kind == ValueKind::Duration { "_ms" } else { "" };
        Some(format!("{}{unit}", self.c_name?))
    }

    /// Applies a value from `vks_set`.
    pub(crate) fn set_from_c(&self, builder: B, text: &str) -> Result<B> {
        let setter = (self.parse)(&OptionValue::new(ValueData::CText(text.into())))?;
        Ok(setter(builder))
    }

    /// The command-line flag, without its leading dashes.
    pub fn flag(&self) -> Option<String> {
        Some(self.flag_name?.replace('_', "-"))
    }

    /// The flag's text for `--help`.
    pub fn help(&self) -> &'static str {
        self.help
    }

    /// The type of the option's value.
    pub fn kind(&self) -> ValueKind {
        self.kind
    }

    /// Tells whether the flag may be given more than once.
    pub fn is_repeatable(&self) -> bool {
        self.is_repeatable
    }

    /// Parses the values of every occurrence of the flag.
    pub fn parse_flag(&self, values: &[&OsStr]) -> Result<Overrides<B>> {
        let is_negated = self.flag_name.is_some_and(|name| name.starts_with("no_"));
        let mut parsed = Vec::new();
        for value in values {
            let mut value = OptionValue::new(match value.to_str() {
                Some(text) => ValueData::FlagText(text.into()),
                None => ValueData::FlagBytes(value.into()),
            });
            if is_negated {
                value.data = ValueData::Bool(!bool::parse(&value)?);
            }
            parsed.push(value);
        }
        self.parse_all(&parsed)
    }

    fn parse_toml(&self, value: OptionValue) -> Result<Overrides<B>> {
        match value.data {
            ValueData::List(items) if self.is_repeatable => self.parse_all(&items),
            _ => self.parse_all(&[value]),
        }
    }

    fn parse_all(&self, values: &[OptionValue]) -> Result<Overrides<B>> {
        let mut overrides = Overrides::default();
        if let Some(clear) = self.clear {
            overrides.setters.push((self.name, Arc::new(clear)));
        }
        for value in values {
            overrides.setters.push((self.name, (self.parse)(value)?));
        }
        Ok(overrides)
    }
}

#[cfg(test)]
impl<B> OptionDef<B> {
    pub(super) fn name(&self) -> &'static str {
        self.name
    }

    pub(super) fn toml_key(&self) -> Option<&'static str> {
        self.toml_name
    }
}

impl<B> fmt::Debug for OptionDef<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name)
    }
}

/// Options that have been parsed and checked, and can be applied to any number of builders.
pub struct Overrides<B> {
    /// Each setter with the name of its option, in the order in which they apply.
    setters: Vec<(&'static str, BoundSetter<B>)>,
}

impl<B: 'static> Overrides<B> {
    /// Takes the keys of `options` out of a TOML table.
    pub(crate) fn read(options: &[OptionDef<B>], table: &mut TableReader) -> Result<Self> {
        let mut overrides = Self::default();
        for option in options {
            if let Some(value) = option.toml_name.and_then(|key| table.take(key)) {
                overrides.extend(&option.parse_toml(value)?);
            }
        }
        Ok(overrides)
    }

    /// Adds an option that comes from a program and not from text.
    pub(crate) fn push(&mut self, name: &'static str, setter: impl Fn(B) -> B + Send + Sync + RefUnwindSafe + 'static) {
        self.setters.push((name, Arc::new(setter)));
    }

    /// Adds `later` options, which win over those that are here.
    pub fn extend(&mut self, later: &Self) {
        for setter in &later.setters {
            self.setters.push(setter.clone());
        }
    }

    /// Tells whether the option of this name was given.
    pub fn contains(&self, name: &str) -> bool {
        self.setters.iter().any(|(given, _)| *given == name)
    }

    /// Sets the options on `builder`.
    pub fn apply(&self, mut builder: B) -> B {
        for (_, setter) in &self.setters {
            builder = setter(builder);
        }
        builder
    }
}

impl<B> Default for Overrides<B> {
    fn default() -> Self {
        Self { setters: Vec::new() }
    }
}

impl<B> Clone for Overrides<B> {
    fn clone(&self) -> Self {
        Self { setters: self.setters.clone() }
    }
}

impl<B> fmt::Debug for Overrides<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.setters.iter().map(|(name, _)| name)).finish()
    }
}
