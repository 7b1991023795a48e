//! Opens a versioned TOML file: a benchmark scenario, or a served model's options.

use super::table_reader::TableReader;
use super::toml_parser::parse;
use crate::Result;
use crate::error::bail;

/// Opens a file whose `version` key must be `version`. `format` is what error messages call such a file.
pub fn read_versioned(text: &str, format: &str, version: u64) -> Result<TableReader> {
    let mut table = TableReader::new(&parse(text)?)?;
    match table.get::<u64>("version")? {
        Some(found) if found == version => Ok(table),
        Some(other) => bail!(Unsupported, "the {format} has version {other}; this vkserve reads version {version}"),
        None => bail!(InvalidInput, "a {format} must begin with `version = {version}`"),
    }
}
