//! Scoped threads of the load generator. Their work is boxed, so that the code that spawns a thread is compiled once.

use std::thread::{Builder, Scope, ScopedJoinHandle};

use crate::Result;
use crate::error::error;

pub type ScopedThread<'scope> = ScopedJoinHandle<'scope, Result<()>>;

pub fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: Box<dyn FnOnce() -> Result<()> + Send + 'scope>,
) -> Result<ScopedThread<'scope>> {
    let thread = Builder::new().name("vkserve-bench".into()).spawn_scoped(scope, work);
    thread.map_err(|failure| error!(OutOfMemory, "cannot start a thread: {failure}"))
}

/// Waits for every thread, and returns the first error.
pub fn join_all(threads: Vec<ScopedThread<'_>>) -> Result<()> {
    let mut outcome = Ok(());
    for thread in threads {
        let joined = thread.join().unwrap_or_else(|_| Err(error!(Internal, "a thread of the benchmark panicked")));
        outcome = outcome.and(joined);
    }
    outcome
}
