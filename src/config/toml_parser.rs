//! Parses TOML into [`OptionValue`]s that know their lines.

use toml::de::{DeTable, DeValue};

use super::value::{OptionValue, ValueData};
use crate::Result;
use crate::collections::CollectSmall;
use crate::error::error;

/// A syntax error's message takes one line.
pub(super) fn parse(text: &str) -> Result<OptionValue> {
    let lines = LineIndex { newlines: text.match_indices('\n').map(|(offset, _)| offset).collect_small() };
    let table = DeTable::parse(text).map_err(|failure| {
        let line = lines.line_at(failure.span().map_or(0, |span| span.start));
        let hint = text.lines().nth(line - 1).and_then(pasting_hint).unwrap_or_default();
        error!(InvalidInput, "line {line}: {}{hint}", failure.message().trim().replace('\n', "; "))
    })?;
    lines.convert(&DeValue::Table(table.into_inner()), 0)
}

struct LineIndex {
    /// The byte offset of each `\n`.
    newlines: Vec<usize>,
}

impl LineIndex {
    fn line_at(&self, offset: usize) -> usize {
        self.newlines.partition_point(|&newline| newline < offset) + 1
    }

    fn convert(&self, value: &DeValue, offset: usize) -> Result<OptionValue> {
        let line = self.line_at(offset);
        let out_of_range = || error!(InvalidInput, "line {line}: the number is out of range");
        let data = match value {
            DeValue::String(text) => ValueData::String(text.to_string()),
            DeValue::Integer(number) => {
                ValueData::Integer(i128::from_str_radix(number.as_str(), number.radix()).map_err(|_| out_of_range())?)
            }
            DeValue::Float(number) => ValueData::Float(number.as_str().parse().map_err(|_| out_of_range())?),
            DeValue::Boolean(switch) => ValueData::Bool(*switch),
            DeValue::Datetime(_) => ValueData::Date,
            DeValue::Array(array) => {
                let mut items = Vec::new();
                for item in array.iter() {
                    items.push(self.convert(item.get_ref(), item.span().start)?);
                }
                ValueData::List(items)
            }
            DeValue::Table(table) => {
                let mut entries = Vec::new();
                for (key, item) in table.iter() {
                    entries.push((key.get_ref().to_string(), self.convert(item.get_ref(), key.span().start)?));
                }
                ValueData::Table(entries)
            }
        };
        Ok(OptionValue { data, line: Some(line) })
    }
}

/// Names what a web page or a word processor has left in a line. The parser's own message does not.
fn pasting_hint(line: &str) -> Option<&'static str> {
    if line.starts_with("```") {
        Some("; remove the Markdown fence")
    } else if line.contains(|letter: char| letter.is_whitespace() && !letter.is_ascii()) {
        Some("; the line has a no-break or other unusual space")
    } else {
        line.contains(['“', '”', '‘', '’']).then_some("; the line has curly quotes")
    }
}
