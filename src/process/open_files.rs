//! The limit on open files. Only the `vkserve` command changes it: in a library it belongs to the application.
#![allow(unsafe_code)]

/// Raises the soft limit as far as the system allows, and returns it. The usual 1,024 is too few for a server's sockets.
#[cfg(unix)]
pub fn raise_open_file_limit() -> Option<u64> {
    /// macOS may report no hard limit, and yet refuse a soft limit above this.
    const MACOS_OPEN_MAX: libc::rlim_t = 10_240;

    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: the call only writes to `limit`.
    if unsafe { libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit) } != 0 {
        return None;
    }
    for wanted in [limit.rlim_max, MACOS_OPEN_MAX] {
        let raised = libc::rlimit { rlim_cur: wanted, ..limit };
        // SAFETY: the call only reads `raised`.
        if wanted > limit.rlim_cur && unsafe { libc::setrlimit(libc::RLIMIT_NOFILE, &raised) } == 0 {
            limit = raised;
        }
    }
    #[allow(clippy::unnecessary_cast, reason = "the type differs between systems")]
    Some(limit.rlim_cur as u64)
}

/// Windows has no such limit on sockets.
#[cfg(not(unix))]
pub fn raise_open_file_limit() -> Option<u64> {
    None
}
