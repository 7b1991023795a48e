//! The log callback, as a `tracing` subscriber that is installed only when C asks for it.

use std::cell::Cell;
use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock};

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::pointers::c_string;
use super::status::{Failure, Status, guard};
use crate::{ErrorKind, process};

/// Numbered from 1.
const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

type Callback = extern "C" fn(user: *mut c_void, level: i32, message: *const c_char);

/// Read for the whole of each callback, so that replacing it waits for them. The pointer is only handed back, and the
/// header says that this happens on any thread.
static SINK: RwLock<Option<(Callback, AtomicPtr<c_void>)>> = RwLock::new(None);
/// The least severe level that is wanted, or 0.
static WANTED: AtomicI32 = AtomicI32::new(0);

thread_local!(static IN_CALLBACK: Cell<bool> = const { Cell::new(false) });

pub fn in_callback() -> bool {
    IN_CALLBACK.get()
}

/// The number of an event's level, if C wants the event.
fn wanted(metadata: &Metadata) -> Option<i32> {
    let (number, _) = (1..).zip(LEVELS).find(|level| level.1 == *metadata.level())?;
    (number <= WANTED.load(Ordering::Relaxed)).then_some(number)
}

fn is_our_event(metadata: &Metadata) -> bool {
    metadata.is_event() && metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME"))
}

/// Passes on our own events, and takes no spans.
struct Forwarder;

impl Subscriber for Forwarder {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_our_event(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        is_our_event(metadata) && wanted(metadata).is_some()
    }

    fn event(&self, event: &Event) {
        let mut message = String::new();
        let mut fields = String::new();
        event.record(&mut |field: &Field, value: &dyn fmt::Debug| {
            let _ = match field.name() {
                "message" => write!(message, "{value:?}"),
                name => write!(fields, " {name}={value:?}"),
            };
        });
        let line = c_string(&(message + &fields));
        let sink = SINK.read().unwrap_or_else(PoisonError::into_inner);
        if let (Some((callback, user)), Some(level), false) = (&*sink, wanted(event.metadata()), process::exiting()) {
            IN_CALLBACK.set(true);
            callback(user.load(Ordering::Relaxed), level, line.as_ptr());
            IN_CALLBACK.set(false);
        }
    }

    fn new_span(&self, _: &span::Attributes) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record) {}

    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}

    fn enter(&self, _: &span::Id) {}

    fn exit(&self, _: &span::Id) {}
}

#[unsafe(no_mangle)]
extern "C" fn vks_set_log(level: i32, callback: Option<Callback>, user: *mut c_void) -> Status {
    static INSTALLED: OnceLock<bool> = OnceLock::new();
    guard(|| {
        if callback.is_some() {
            if !(1..=LEVELS.len() as i32).contains(&level) {
                return Err(Failure::input(format!("{level} is not a log level")));
            }
            if !INSTALLED.get_or_init(|| tracing::subscriber::set_global_default(Forwarder).is_ok()) {
                let message = "the program has a tracing subscriber of its own, which gets the log";
                return Err(Failure::new(ErrorKind::Unsupported, message));
            }
        }
        let mut sink = SINK.write().unwrap_or_else(PoisonError::into_inner);
        *sink = callback.map(|callback| (callback, AtomicPtr::new(user)));
        WANTED.store(callback.map_or(0, |_| level), Ordering::Relaxed);
        Ok(())
    })
}
