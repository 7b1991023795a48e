//! Describes a file's content as the hub lists it, and who may read the cached copy.

use super::names::Etag;

/// A file's content, identified by its ETag.
pub struct Blob {
    pub etag: Etag,
    pub size: u64,
}

/// The permissions of a repository's files in the cache.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CachePermissions {
    /// The user's default permissions, because caches are often shared.
    Default,
    /// Only the user may read the files. On Windows a file has its folder's permissions instead.
    Owner,
}
