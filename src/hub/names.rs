//! Validated names that become paths in the cache. They come from users, servers and model files, so each is checked
//! against path traversal when it is made.

use std::fmt;

use percent_encoding::percent_decode_str;

use crate::error::{Result, error};

macro_rules! checked_names {
    ($($(#[$doc:meta])* $name:ident if $is_valid:expr;)+) => {$(
        $(#[$doc])*
        #[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
        pub struct $name(String);

        impl $name {
            pub fn new(text: &str) -> Option<Self> {
                let is_valid: fn(&str) -> bool = $is_valid;
                is_valid(text).then(|| Self(text.to_owned()))
            }

            pub fn as_str(&self) -> &str {
                &self.0
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(self.as_str())
            }
        }
    )+};
}

checked_names! {
/// `OWNER/REPO`. The cache writes the slash as `--`, so a name may not contain that.
    Repository if |text| {
        !text.contains("--") && text.split_once('/').is_some_and(|(owner, name)| is_word(owner) && is_word(name))
    };
    /// A Git commit's hash.
    Commit if |text| text.len() == 40 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
    /// A branch, a tag or a commit. The cache keeps a branch or a tag as a path under `refs`.
    Revision if |text| text.split('/').all(is_component);
    /// The hub's name for a file's content.
    Etag if is_word;
    /// A path inside a repository, with `/` between its parts.
    FilePath if |text| text.split('/').all(is_component);
}

/// Returns true if joining `text` to a folder names an entry of that folder, on any system.
fn is_component(text: &str) -> bool {
    let is_special = |character: char| character.is_control() || matches!(character, '/' | '\\');
    let is_drive = cfg!(windows) && text.contains(':');
    !(matches!(text, "" | "." | "..") || text.contains(is_special) || is_drive)
}

fn is_word(text: &str) -> bool {
    is_component(text) && text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte))
}

impl Revision {
    pub fn main() -> Self {
        Self("main".to_owned())
    }

    /// The commit, if this is a full hash.
    pub fn commit(&self) -> Option<Commit> {
        Commit::new(&self.0.to_ascii_lowercase())
    }
}

/// `OWNER/REPO[@REVISION][/FILE]`.
pub struct ModelReference {
    pub repository: Repository,
    pub revision: Revision,
    pub file: Option<FilePath>,
}

impl ModelReference {
    pub fn parse(text: &str) -> Result<Self> {
        let malformed = || error!(InvalidInput, "{text:?} is not of the form OWNER/REPO[@REVISION][/FILE]");
        Self::read(text).ok_or_else(malformed)
    }

    /// As in the hub's own `hf://` addresses, a slash in a revision is written `%2F`, except in the hub's own
    /// `refs/pr/NUMBER` and `refs/convert/NAME`. An `@` in a file's name is part of that name.
    fn read(text: &str) -> Option<Self> {
        let (repository, revision, file) = match text.split_once('@') {
            Some((repository, rest)) if repository.matches('/').count() < 2 => {
                let is_hubs_own = rest.starts_with("refs/pr/") || rest.starts_with("refs/convert/");
                let (revision, file) = split_path(rest, if is_hubs_own { 3 } else { 1 });
                (repository, Revision::new(&percent_decode_str(revision).decode_utf8().ok()?)?, file)
            }
            _ => {
                let (repository, file) = split_path(text, 2);
                (repository, Revision::main(), file)
            }
        };
        let file = match file {
            Some(file) => Some(FilePath::new(file)?),
            None => None,
        };
        Some(Self { repository: Repository::new(repository)?, revision, file })
    }
}

/// The first `count` components of `path`, and the rest if there is any.
fn split_path(path: &str, count: usize) -> (&str, Option<&str>) {
    match path.match_indices('/').nth(count - 1) {
        Some((slash, _)) => (&path[..slash], Some(&path[slash + 1..])),
        None => (path, None),
    }
}
