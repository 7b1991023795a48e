//! A schemaless parser for protobuf's text format, as in `config.pbtxt`. A message's JSON form gives the same tree.

use std::collections::BTreeSet;
use std::str::FromStr;
use std::time::Duration;

use serde_json::{Map, Value};

use crate::Result;
use crate::collections::CollectSmall;
use crate::error::{bail, ensure, error};

const MAX_DEPTH: usize = 32;

/// A list of fields, in which a repeated field appears once for each value. Reading a field removes it, so the fields
/// that remain are the unsupported ones.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct PbtxtMessage(Vec<(String, PbtxtValue)>);

#[derive(Clone, Debug, PartialEq)]
enum PbtxtValue {
    /// A number, a name or a string.
    Scalar(String),
    Message(PbtxtMessage),
}

impl PbtxtMessage {
    pub fn parse(text: &str) -> Result<Self> {
        let mut parser = PbtxtParser(text);
        parser.message(None, 0).map_err(|error| {
            let consumed = &text[..text.len() - parser.0.len()];
            error.context(format_args!("line {}", consumed.matches('\n').count() + 1))
        })
    }

    pub fn from_json(object: Map<String, Value>) -> Self {
        let mut fields = Vec::new();
        for (key, value) in object {
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            for value in values {
                let value = match value {
                    Value::Null => continue,
                    Value::Object(object) => PbtxtValue::Message(Self::from_json(object)),
                    Value::String(text) => PbtxtValue::Scalar(text),
                    other => PbtxtValue::Scalar(other.to_string()),
                };
                fields.push((key.clone(), value));
            }
        }
        Self(fields)
    }

    pub fn values<T: FromStr>(&mut self, key: &str) -> Result<Vec<T>> {
        let mut values = Vec::new();
        for field in self.take(key) {
            let PbtxtValue::Scalar(text) = field else { bail!(InvalidInput, "`{key}` takes a value, and no braces") };
            let Ok(value) = text.parse() else { bail!(InvalidInput, "`{key}` cannot be {text:?}") };
            values.push(value);
        }
        Ok(values)
    }

    pub fn value<T: FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        let mut values = self.values(key)?;
        ensure!(values.len() <= 1, InvalidInput, "`{key}` is given {} times, and takes one value", values.len());
        Ok(values.pop())
    }

    pub fn required<T: FromStr>(&mut self, key: &str) -> Result<T> {
        self.value(key)?.ok_or_else(|| error!(InvalidInput, "`{key}` is missing"))
    }

    /// Reads a number for which 0 means that it is not set.
    pub fn positive(&mut self, key: &str) -> Result<Option<u64>> {
        Ok(self.value(key)?.filter(|&number| number > 0))
    }

    /// Reads a [positive](Self::positive) number of microseconds.
    pub fn duration(&mut self, key: &str) -> Result<Option<Duration>> {
        Ok(self.positive(key)?.map(Duration::from_micros))
    }

    pub fn boolean(&mut self, key: &str) -> Result<bool> {
        self.value::<String>(key)?.map_or(Ok(false), |text| parse_boolean(key, &text))
    }

    pub fn booleans(&mut self, key: &str) -> Result<Vec<bool>> {
        self.values::<String>(key)?.iter().map(|text| parse_boolean(key, text)).collect_small()
    }

    /// Reads a map from strings to strings, in either of the forms of [`Self::read_map`].
    pub fn string_map(&mut self, key: &str) -> Result<Vec<(String, String)>> {
        let mut entries = Vec::new();
        self.read_messages(key, &mut |entry| {
            if entry.has("key") && entry.has("value") {
                entries.push((entry.required("key")?, entry.required("value")?));
            }
            for name in entry.unread_keys() {
                let value = entry.required(&name)?;
                entries.push((name, value));
            }
            Ok(())
        })?;
        Ok(entries)
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|(name, _)| name == key)
    }

    /// Calls `read` on each message under `key`. The fields that `read` leaves stay in this message, as `key.field`.
    pub fn read_messages(&mut self, key: &str, read: &mut dyn FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for field in self.take(key) {
            let PbtxtValue::Message(mut message) = field else { bail!(InvalidInput, "`{key}` takes fields in braces") };
            read(&mut message)?;
            for (inner_key, value) in message.0 {
                self.0.push((format!("{key}.{inner_key}"), value));
            }
        }
        Ok(())
    }

    /// As [`Self::read_messages`] for a map. The text format writes a map as `key` and `value` pairs, and JSON as an object.
    pub fn read_map(&mut self, key: &str, read: &mut dyn FnMut(&str, &mut Self) -> Result<()>) -> Result<()> {
        self.read_messages(key, &mut |entry| match entry.value::<String>("key")? {
            Some(name) => entry.read_messages("value", &mut |value| read(&name, value)),
            None => entry
                .unread_keys()
                .iter()
                .try_for_each(|name| entry.read_messages(name, &mut |value| read(name, value))),
        })
    }

    pub fn skip(&mut self, keys: &[&str]) {
        self.0.retain(|(key, _)| !keys.contains(&key.as_str()));
    }

    /// Drops the values under `key` that are among `values`.
    pub fn skip_values(&mut self, key: &str, values: &[&str]) {
        self.0.retain(|(name, value)| match value {
            PbtxtValue::Scalar(text) => name != key || !values.contains(&text.as_str()),
            PbtxtValue::Message(_) => true,
        });
    }

    /// The sorted keys of the remaining fields, except those that only spell out a default value.
    pub fn unread_keys(&self) -> BTreeSet<String> {
        let mut keys = BTreeSet::new();
        for (key, value) in &self.0 {
            if !matches!(value, PbtxtValue::Scalar(text) if matches!(text.as_str(), "" | "false" | "False")) {
                keys.insert(key.clone());
            }
        }
        keys
    }

    fn take(&mut self, key: &str) -> Vec<PbtxtValue> {
        self.0.extract_if(.., |(name, _)| name == key).map(|(_, value)| value).collect_small()
    }
}

fn parse_boolean(key: &str, text: &str) -> Result<bool> {
    match text {
        "true" | "True" | "t" | "1" => Ok(true),
        "false" | "False" | "f" | "0" => Ok(false),
        other => bail!(InvalidInput, "`{key}` must be true or false, not {other:?}"),
    }
}

/// Rewrites a hexadecimal or octal integer, such as `0x10` or `020`, in decimal. Any other word is returned unchanged.
fn to_decimal(word: &str) -> String {
    let number = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.strip_prefix('0').and_then(|digits| u64::from_str_radix(digits, 8).ok()),
    };
    number.map_or_else(|| word.into(), |number| number.to_string())
}

/// A recursive-descent parser, which holds the text that it has not yet consumed.
struct PbtxtParser<'a>(&'a str);

impl<'a> PbtxtParser<'a> {
    fn message(&mut self, end: Option<char>, depth: usize) -> Result<PbtxtMessage> {
        ensure!(depth <= MAX_DEPTH, InvalidInput, "it is nested more than {MAX_DEPTH} deep");
        let mut fields = Vec::new();
        loop {
            match (self.peek(), end) {
                (None, None) => return Ok(PbtxtMessage(fields)),
                (None, Some(end)) => bail!(InvalidInput, "a `{end}` is missing"),
                (_, Some(end)) if self.eat(end) => return Ok(PbtxtMessage(fields)),
                _ => {}
            }
            let key = self.word("a field's name")?;
            self.eat(':');
            if self.eat('[') {
                while !self.eat(']') {
                    fields.push((key.into(), self.field(depth)?));
                    ensure!(self.eat(',') || self.peek() == Some(']'), InvalidInput, "a `,` or a `]` is missing");
                }
            } else {
                fields.push((key.into(), self.field(depth)?));
            }
            let _ = self.eat(',') || self.eat(';');
        }
    }

    fn field(&mut self, depth: usize) -> Result<PbtxtValue> {
        if let Some((_, end)) = [('{', '}'), ('<', '>')].into_iter().find(|pair| self.eat(pair.0)) {
            return self.message(Some(end), depth + 1).map(PbtxtValue::Message);
        }
        let mut text = None::<Vec<u8>>;
        // Adjacent strings are concatenated.
        while let Some(quote) = ['"', '\''].into_iter().find(|&quote| self.eat(quote)) {
            self.string(quote, text.get_or_insert_default())?;
        }
        Ok(PbtxtValue::Scalar(match text {
            Some(text) => String::from_utf8_lossy(&text).into(),
            None => to_decimal(self.word("a value")?),
        }))
    }

    /// Appends a quoted string to `text` as bytes, because protobuf's printer escapes each non-ASCII byte separately.
    fn string(&mut self, quote: char, text: &mut Vec<u8>) -> Result<()> {
        let mut rest = self.0.as_bytes();
        loop {
            let byte;
            (byte, rest) = match rest {
                [next, rest @ ..] if char::from(*next) == quote => {
                    self.0 = &self.0[self.0.len() - rest.len()..];
                    return Ok(());
                }
                [] | [b'\n', ..] => bail!(InvalidInput, "a string has no end"),
                [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', rest @ ..] => {
                    ((a & 7) << 6 | (b & 7) << 3 | c & 7, rest)
                }
                [b'\\', b'x', a, b, rest @ ..] if a.is_ascii_hexdigit() && b.is_ascii_hexdigit() => {
                    let digit = |digit: u8| char::from(digit).to_digit(16).unwrap_or_default() as u8;
                    (digit(*a) << 4 | digit(*b), rest)
                }
                [b'\\', b'n', rest @ ..] => (b'\n', rest),
                [b'\\', b't', rest @ ..] => (b'\t', rest),
                [b'\\', next @ (b'\\' | b'"' | b'\''), rest @ ..] | [next, rest @ ..] => (*next, rest),
            };
            text.push(byte);
        }
    }

    fn word(&mut self, what: &str) -> Result<&'a str> {
        let next = self.peek().map_or("the end".into(), |next| format!("{next:?}"));
        let end =
            self.0.find(|next: char| !next.is_ascii_alphanumeric() && !"_-+.".contains(next)).unwrap_or(self.0.len());
        ensure!(end > 0, InvalidInput, "expected {what}, and found {next}");
        let word;
        (word, self.0) = self.0.split_at(end);
        Ok(word)
    }

    fn eat(&mut self, expected: char) -> bool {
        self.peek();
        self.0.strip_prefix(expected).map(|rest| self.0 = rest).is_some()
    }

    /// Skips whitespace and comments, and returns the next character.
    fn peek(&mut self) -> Option<char> {
        while let Some(comment) = self.0.trim_start().strip_prefix('#') {
            self.0 = comment.trim_start_matches(|next| next != '\n');
        }
        self.0 = self.0.trim_start();
        self.0.chars().next()
    }
}
