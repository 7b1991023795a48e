//! Starting, counting and joining the engine's threads, and containing their panics.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use actix::{Actor, Addr, Context};
use actix_rt::Arbiter;

use crate::backend::{Diagnostics, LiveObject, ObjectKind};
use crate::error::{Error, Result, error};

thread_local!(static OURS: Cell<bool> = const { Cell::new(false) });

/// Whether the caller is on some engine's thread, as a waker or a logger may be. It must not wait for an engine then.
pub fn on_engine_thread() -> bool {
    OURS.get()
}

/// A runtime with timers and no I/O driver, which would take four file descriptors for each thread.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_time().build()
}

/// Starts a plain thread that is not counted.
pub fn spawn<T: Send + 'static>(name: &str, work: impl FnOnce() -> T + Send + 'static) -> Result<JoinHandle<T>> {
    let marked = || {
        OURS.set(true);
        work()
    };
    std::thread::Builder::new().name(thread_name(name)).spawn(marked).map_err(refused)
}

/// A thread that counts as live until it has been joined.
pub struct Thread {
    handle: Handle,
    _live: LiveObject,
}

enum Handle {
    Plain(JoinHandle<()>),
    Arbiter(Arbiter),
}

impl Thread {
    pub fn plain(name: &str, diagnostics: &Arc<Diagnostics>, work: impl FnOnce() + Send + 'static) -> Result<Self> {
        let live = diagnostics.leaks.track(ObjectKind::Thread);
        Ok(Self { handle: Handle::Plain(spawn(name, work)?), _live: live })
    }

    /// Starts an arbiter and makes an actor on it, so the actor need not be `Send`. The caller must be an actor too.
    pub fn actor<A: Actor<Context = Context<A>>>(
        name: &str,
        diagnostics: &Arc<Diagnostics>,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Result<(Self, Addr<A>)> {
        let name = thread_name(name);
        let live = diagnostics.leaks.track(ObjectKind::Thread);
        let marked = || {
            OURS.set(true);
            runtime()
        };
        let arbiter = Arbiter::builder().name(move |_, _| name.clone()).runtime(marked).try_build().map_err(refused)?;
        let address = A::start_in_arbiter(&arbiter.handle(), |_| make());
        Ok((Self { handle: Handle::Arbiter(arbiter), _live: live }, address))
    }

    /// For a thread that has reported the end of its work.
    pub fn join(self) {
        let _ = match self.handle {
            Handle::Plain(thread) => thread.join(),
            Handle::Arbiter(arbiter) => {
                arbiter.stop();
                arbiter.join()
            }
        };
    }
}

/// Runs when dropped, also by an unwind. As an actor's last field, it tells the parent that the rest has been freed.
pub struct LastWord(Option<Box<dyn FnOnce() + Send>>);

impl LastWord {
    pub fn new(say: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(say)))
    }
}

impl Drop for LastWord {
    fn drop(&mut self) {
        if let Some(say) = self.0.take() {
            say();
        }
    }
}

fn thread_name(name: &str) -> String {
    format!("vks-{}", name.replace('\0', ""))
}

pub fn refused(cause: io::Error) -> Error {
    error!(OutOfMemory, "cannot start a thread: {cause}")
}
