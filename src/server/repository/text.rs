//! Reads the text files that users write beside a model.

use std::path::Path;

use super::listing::unreadable;
use crate::error::{ensure, error};
use crate::{Result, charset};

const LONGEST_TEXT: u64 = 16 << 20;

/// The text of a file, without a byte order mark, and with `\n` at the end of each line.
pub fn read_text(path: &Path) -> Result<String> {
    // Reading a pipe could wait for ever, and every other load with it.
    let metadata = path.metadata().map_err(|failure| unreadable(path, &failure))?;
    ensure!(metadata.is_file(), InvalidInput, "{} is not a plain file", path.display());
    ensure!(metadata.len() <= LONGEST_TEXT, InvalidInput, "{} has over {LONGEST_TEXT} bytes", path.display());
    let bytes = std::fs::read(path).map_err(|failure| unreadable(path, &failure))?;
    let text = charset::decode(&bytes);
    let text = text.ok_or_else(|| error!(InvalidInput, "{} is not UTF-8 text; save it as UTF-8", path.display()))?;
    // Python's csv module on Windows ends a line with `\r\r\n`.
    let lines: Vec<_> = text.split('\n').map(|line| line.trim_end_matches('\r')).collect();
    Ok(lines.join("\n").replace('\r', "\n"))
}
