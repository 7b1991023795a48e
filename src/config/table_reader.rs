//! Reads a TOML table key by key, and refuses the keys that nobody asked for.

use super::parse::{FromOptionValue, table_entries};
use super::value::OptionValue;
use crate::Result;
use crate::error::error;

/// Call [`get`](Self::get) for each known key, and then [`finish`](Self::finish).
pub struct TableReader {
    unread: Vec<(String, OptionValue)>,
    known_keys: Vec<&'static str>,
}

impl TableReader {
    pub fn new(table: &OptionValue) -> Result<Self> {
        Ok(Self { unread: table_entries(table)?, known_keys: Vec::new() })
    }

    pub fn peek(&self, key: &str) -> Option<&OptionValue> {
        self.unread.iter().find(|(name, _)| name == key).map(|(_, value)| value)
    }

    pub fn take(&mut self, key: &'static str) -> Option<OptionValue> {
        if !self.known_keys.contains(&key) {
            self.known_keys.push(key);
        }
        let position = self.unread.iter().position(|(name, _)| name == key)?;
        let (_, value) = self.unread.remove(position);
        Some(value)
    }

    pub fn get<T: FromOptionValue>(&mut self, key: &'static str) -> Result<Option<T>> {
        match self.take(key) {
            Some(value) => Ok(Some(T::parse(&value)?)),
            None => Ok(None),
        }
    }

    /// Fails if the table has a key that was not asked for, and lists the known ones.
    pub fn finish(self) -> Result<()> {
        let Some((key, value)) = self.unread.first() else { return Ok(()) };
        let known = self.known_keys.join("`, `");
        Err(value.locate(error!(InvalidInput, "unknown field `{key}`, expected one of `{known}`")))
    }

    /// Reads a table that must have exactly these two keys.
    pub fn pair(table: &OptionValue, keys: [&'static str; 2]) -> Result<[OptionValue; 2]> {
        let mut reader = Self::new(table)?;
        let [first, second] = keys.map(|key| {
            let missing = || table.locate(error!(InvalidInput, "missing field `{key}`"));
            reader.take(key).ok_or_else(missing)
        });
        reader.finish()?;
        Ok([first?, second?])
    }
}
