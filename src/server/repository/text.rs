//! Reads the small files beside a model: configurations, labels and initial states.

use std::path::Path;

use super::listing::io_error;
use crate::collections::CollectSmall;
use crate::error::{ensure, error};
use crate::{Result, charset};

const MAX_FILE_BYTES: u64 = 16 << 20;

pub fn read_bytes(path: &Path) -> Result<Vec<u8>> {
    // Reading a named pipe could block for ever, and would block every other load too.
    let metadata = path.metadata().map_err(|error| io_error(path, &error))?;
    ensure!(metadata.is_file(), InvalidInput, "{} is not a plain file", path.display());
    ensure!(metadata.len() <= MAX_FILE_BYTES, InvalidInput, "{} has over {MAX_FILE_BYTES} bytes", path.display());
    std::fs::read(path).map_err(|error| io_error(path, &error))
}

/// Returns the file's text without its byte order mark, and with every line ending turned into `\n`.
pub fn read_text(path: &Path) -> Result<String> {
    let bytes = read_bytes(path)?;
    let text = charset::decode(&bytes);
    let text = text.ok_or_else(|| error!(InvalidInput, "{} is not UTF-8 text; save it as UTF-8", path.display()))?;
    // Python's csv module on Windows ends a line with `\r\r\n`.
    let lines: Vec<_> = text.split('\n').map(|line| line.trim_end_matches('\r')).collect_small();
    Ok(lines.join("\n").replace('\r', "\n"))
}
