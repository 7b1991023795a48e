//! Checks a file's content against its ETag, which on the hub is its hash.

use std::io::{self, Write};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

use super::blob::Blob;

/// Hashes the bytes that are written to it.
pub struct Checksum<'a> {
    expected: &'a str,
    /// `None` if the ETag is not a hash, which can happen on a mirror.
    hasher: Option<Context>,
}

impl<'a> Checksum<'a> {
    /// A large file's ETag is the SHA-256 of its content. Any other file's is its Git object id: the SHA-1 of a header
    /// and the content.
    pub fn new(blob: &'a Blob) -> Self {
        let expected = blob.etag.as_str();
        let is_hex = expected.bytes().all(|byte| byte.is_ascii_hexdigit());
        let hasher = match expected.len() {
            64 if is_hex => Some(Context::new(&SHA256)),
            40 if is_hex => {
                let mut hasher = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                hasher.update(format!("blob {}\0", blob.size).as_bytes());
                Some(hasher)
            }
            _ => None,
        };
        Self { expected, hasher }
    }

    pub fn has_hash(&self) -> bool {
        self.hasher.is_some()
    }

    /// The hash of what has been written, if it is not the expected one.
    pub fn mismatch(&self) -> Option<String> {
        let digest = self.hasher.clone()?.finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        (!found.eq_ignore_ascii_case(self.expected)).then_some(found)
    }
}

impl Write for Checksum<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if let Some(hasher) = &mut self.hasher {
            hasher.update(bytes);
        }
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::hub::names::Etag;

    /// The hashes are those that `sha256sum` and `git hash-object` print.
    #[test]
    fn both_kinds_of_hash_accept_their_content_and_no_other() {
        let sha256 = "9a129038d9a00aed0cf6a7ea059ca50a813449061ab87848cf1a13eafdf33b2c";
        let git = "3ab313fff6f41bb35969cd359e9ddfb8033b3ac2";
        for hash in [sha256, git, &git.to_uppercase()] {
            let blob = Blob { etag: Etag::new(hash).unwrap(), size: 7 };
            for (content, matches) in [(b"weights", true), (b"weighty", false)] {
                let mut checksum = Checksum::new(&blob);
                checksum.write_all(content).unwrap();
                assert_eq!(checksum.mismatch().is_none(), matches, "{hash}");
            }
        }
    }
}
