//! Starting, counting and joining the engine's threads.

use std::cell::Cell;
use std::io;
use std::sync::Arc;
use std::thread::JoinHandle;

use actix::{Actor, Addr, Context};
use actix_rt::Arbiter;
use parking_lot::Mutex;

use crate::backend::{Diagnostics, LiveObject, ObjectKind};
use crate::error::{Error, Result, error};

thread_local!(static IS_ENGINE_THREAD: Cell<bool> = const { Cell::new(false) });

type Task = Box<dyn FnOnce() + Send>;

/// Says whether the caller is on an engine's thread, as a waker or a logger may be. It must not wait for an engine then.
pub fn on_engine_thread() -> bool {
    IS_ENGINE_THREAD.get()
}

/// A runtime with timers and no I/O driver, which would take four file descriptors for each thread.
pub fn runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_time().build()
}

/// Starts a thread that the leak counter does not see.
pub fn spawn_uncounted(name: &str, task: Task) -> Result<JoinHandle<()>> {
    let run = || {
        IS_ENGINE_THREAD.set(true);
        task();
    };
    std::thread::Builder::new().name(thread_name(name)).spawn(run).map_err(cannot_start)
}

/// A thread that counts as live until it has been joined.
pub struct Thread {
    kind: ThreadKind,
    _live: LiveObject,
}

enum ThreadKind {
    Plain(JoinHandle<()>),
    Actor(Arbiter),
}

impl Thread {
    pub fn spawn(name: &str, diagnostics: &Diagnostics, task: Task) -> Result<Self> {
        let live = diagnostics.leaks.track(ObjectKind::Thread);
        Ok(Self { kind: ThreadKind::Plain(spawn_uncounted(name, task)?), _live: live })
    }

    /// Starts a thread and makes an actor on it, so the actor need not be `Send`. The caller must be an actor too.
    pub fn spawn_actor<A: Actor<Context = Context<A>>>(
        name: &str,
        diagnostics: &Diagnostics,
        make: impl FnOnce() -> A + Send + 'static,
    ) -> Result<(Self, Addr<A>)> {
        let live = diagnostics.leaks.track(ObjectKind::Thread);
        let arbiter = start_arbiter(name)?;
        let address = A::start_in_arbiter(&arbiter.handle(), |_| make());
        Ok((Self { kind: ThreadKind::Actor(arbiter), _live: live }, address))
    }

    /// Joins a thread that has reported the end of its work. If the thread has been in a driver, this may still block,
    /// because the driver's destructors run as the thread ends.
    pub fn join(self) {
        let _ = match self.kind {
            ThreadKind::Plain(thread) => thread.join(),
            ThreadKind::Actor(arbiter) => {
                arbiter.stop();
                arbiter.join()
            }
        };
    }

    /// Joins this thread from a new one, which then calls `on_joined`. Returns the new thread, which never blocks after
    /// that call. If the system has no thread to spare, the caller's own thread does both.
    pub fn join_in_background(self, diagnostics: &Diagnostics, on_joined: Task) -> Option<Self> {
        let join: Task = Box::new(move || {
            self.join();
            on_joined();
        });
        // A thread that cannot start drops its task, so the work stays where this function can take it back.
        let pending = Arc::new(Mutex::new(Some(join)));
        let run_pending = move || {
            let join = pending.lock().take();
            if let Some(join) = join {
                join();
            }
        };
        let joiner = Self::spawn("join", diagnostics, Box::new(run_pending.clone())).ok();
        if joiner.is_none() {
            run_pending();
        }
        joiner
    }
}

/// An actix arbiter is a thread with an executor for actors.
fn start_arbiter(name: &str) -> Result<Arbiter> {
    let name = thread_name(name);
    let make_runtime = || {
        IS_ENGINE_THREAD.set(true);
        runtime()
    };
    Arbiter::builder().name(move |_, _| name.clone()).runtime(make_runtime).try_build().map_err(cannot_start)
}

/// Runs when dropped, also in an unwind. As an actor's last field, it tells the parent that the rest has been freed.
pub struct OnDrop(Option<Task>);

impl OnDrop {
    pub fn new(task: impl FnOnce() + Send + 'static) -> Self {
        Self(Some(Box::new(task)))
    }
}

impl Drop for OnDrop {
    fn drop(&mut self) {
        if let Some(task) = self.0.take() {
            task();
        }
    }
}

fn thread_name(name: &str) -> String {
    format!("vks-{}", name.replace('\0', ""))
}

pub fn cannot_start(cause: io::Error) -> Error {
    error!(OutOfMemory, "cannot start a thread: {cause}")
}
