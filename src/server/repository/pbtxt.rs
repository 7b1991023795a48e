//! Protobuf's text format, read without a schema. The JSON form of a message gives the same tree.

use std::str::FromStr;

use serde_json::{Map, Value};

use crate::Result;
use crate::error::{bail, ensure, error};

const DEEPEST: usize = 32;

/// A repeated field is there once for each value. Fields are removed as they are read, so what is left was not.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Message(Vec<(String, Field)>);

#[derive(Clone, Debug, PartialEq)]
enum Field {
    /// A number, a name or a string.
    Scalar(String),
    Message(Message),
}

impl Message {
    pub fn parse(text: &str) -> Result<Self> {
        let mut reader = Reader(text);
        reader.message(None, 0).map_err(|error| {
            error.context(format_args!("line {}", text[..text.len() - reader.0.len()].matches('\n').count() + 1))
        })
    }

    pub fn from_json(object: Map<String, Value>) -> Self {
        let field = |value| match value {
            Value::Null => None,
            Value::Object(object) => Some(Field::Message(Self::from_json(object))),
            Value::String(text) => Some(Field::Scalar(text)),
            other => Some(Field::Scalar(other.to_string())),
        };
        let fields = object.into_iter().flat_map(|(key, value)| {
            let values = if let Value::Array(values) = value { values } else { vec![value] };
            values.into_iter().filter_map(field).map(move |field| (key.clone(), field))
        });
        Self(fields.collect())
    }

    pub fn values<T: FromStr>(&mut self, key: &str) -> Result<Vec<T>> {
        let parse = |field| match field {
            Field::Scalar(text) => text.parse().map_err(|_| error!(InvalidInput, "`{key}` cannot be {text:?}")),
            Field::Message(_) => bail!(InvalidInput, "`{key}` takes a value, and no braces"),
        };
        self.take(key).into_iter().map(parse).collect()
    }

    pub fn value<T: FromStr>(&mut self, key: &str) -> Result<Option<T>> {
        let mut values = self.values(key)?;
        ensure!(values.len() <= 1, InvalidInput, "`{key}` is given {} times, and takes one value", values.len());
        Ok(values.pop())
    }

    pub fn flag(&mut self, key: &str) -> Result<bool> {
        match self.value::<String>(key)?.as_deref() {
            Some("true" | "True" | "t" | "1") => Ok(true),
            Some("false" | "False" | "f" | "0") | None => Ok(false),
            Some(other) => bail!(InvalidInput, "`{key}` must be true or false, not {other:?}"),
        }
    }

    pub fn has(&self, key: &str) -> bool {
        self.0.iter().any(|field| field.0 == key)
    }

    /// Reads each message under `key`. What `read` leaves of them is left here.
    pub fn each(&mut self, key: &str, mut read: impl FnMut(&mut Self) -> Result<()>) -> Result<()> {
        for field in self.take(key) {
            let Field::Message(mut message) = field else { bail!(InvalidInput, "`{key}` takes fields in braces") };
            read(&mut message)?;
            self.0.extend(message.0.into_iter().map(|(inner, field)| (format!("{key}.{inner}"), field)));
        }
        Ok(())
    }

    /// As `each` for a map, which text writes as pairs and JSON as an object.
    pub fn each_entry(&mut self, key: &str, mut read: impl FnMut(&str, &mut Self) -> Result<()>) -> Result<()> {
        self.each(key, |entry| match entry.value::<String>("key")? {
            Some(name) => entry.each("value", |value| read(&name, value)),
            None => entry.keys().iter().try_for_each(|name| entry.each(name, |value| read(name, value))),
        })
    }

    pub fn skip(&mut self, keys: &[&str]) {
        self.0.retain(|(key, _)| !keys.contains(&key.as_str()));
    }

    /// Drops the values under `key` that are among `values`.
    pub fn allow(&mut self, key: &str, values: &[&str]) {
        self.0.retain(
            |field| !matches!(field, (name, Field::Scalar(it)) if name == key && values.contains(&it.as_str())),
        );
    }

    /// Each once, without those that merely spell out a default.
    pub fn keys(&self) -> Vec<String> {
        let is_default =
            |field: &Field| matches!(field, Field::Scalar(text) if ["", "false", "False"].contains(&text.as_str()));
        let mut keys: Vec<_> =
            self.0.iter().filter(|field| !is_default(&field.1)).map(|field| field.0.clone()).collect();
        keys.sort();
        keys.dedup();
        keys
    }

    fn take(&mut self, key: &str) -> Vec<Field> {
        self.0.extract_if(.., |field| field.0 == key).map(|field| field.1).collect()
    }
}

/// Respells a hexadecimal or an octal integer, such as `0x10` or `020`. Any other word stays as it is.
fn decimal(word: &str) -> String {
    let number = match word.strip_prefix("0x").or(word.strip_prefix("0X")) {
        Some(digits) => u64::from_str_radix(digits, 16).ok(),
        None => word.strip_prefix('0').and_then(|digits| u64::from_str_radix(digits, 8).ok()),
    };
    number.map_or_else(|| word.into(), |number| number.to_string())
}

/// The text that is left.
struct Reader<'a>(&'a str);

impl<'a> Reader<'a> {
    fn message(&mut self, end: Option<char>, depth: usize) -> Result<Message> {
        ensure!(depth <= DEEPEST, InvalidInput, "it is nested more than {DEEPEST} deep");
        let mut fields = Vec::new();
        loop {
            match (self.peek(), end) {
                (None, None) => return Ok(Message(fields)),
                (None, Some(end)) => bail!(InvalidInput, "a `{end}` is missing"),
                (_, Some(end)) if self.eat(end) => return Ok(Message(fields)),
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

    fn field(&mut self, depth: usize) -> Result<Field> {
        if let Some((_, end)) = [('{', '}'), ('<', '>')].into_iter().find(|pair| self.eat(pair.0)) {
            return self.message(Some(end), depth + 1).map(Field::Message);
        }
        let mut text = None::<Vec<u8>>;
        // Strings that follow one another are one.
        while let Some(quote) = ['"', '\''].into_iter().find(|&quote| self.eat(quote)) {
            self.string(quote, text.get_or_insert_default())?;
        }
        Ok(Field::Scalar(match text {
            Some(text) => String::from_utf8_lossy(&text).into(),
            None => decimal(self.word("a value")?),
        }))
    }

    /// Protobuf's own printer writes each byte outside ASCII as an octal escape.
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
        let end = self.0.find(|it: char| !it.is_ascii_alphanumeric() && !"_-+.".contains(it)).unwrap_or(self.0.len());
        ensure!(end > 0, InvalidInput, "expected {what}, and found {next}");
        let word;
        (word, self.0) = self.0.split_at(end);
        Ok(word)
    }

    fn eat(&mut self, expected: char) -> bool {
        self.peek();
        self.0.strip_prefix(expected).map(|rest| self.0 = rest).is_some()
    }

    /// Passes over spaces and comments.
    fn peek(&mut self) -> Option<char> {
        while let Some(comment) = self.0.trim_start().strip_prefix('#') {
            self.0 = comment.trim_start_matches(|it| it != '\n');
        }
        self.0 = self.0.trim_start();
        self.0.chars().next()
    }
}
