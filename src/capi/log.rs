//! The log callback, as a `tracing` subscriber that is installed only when C asks for it.

use std::ffi::{c_char, c_void};
use std::fmt::{self, Write};
use std::sync::atomic::{AtomicI32, AtomicPtr, Ordering};
use std::sync::{OnceLock, PoisonError, RwLock};

use tracing::field::Field;
use tracing::subscriber::Interest;
use tracing::{Event, Level, Metadata, Subscriber, span};

use super::pointers::c_string;
use super::status::{CError, IN_LOG_CALLBACK, Status, ffi_call};
use crate::{ErrorKind, process};

/// C numbers these levels from 1.
const LEVELS: [Level; 4] = [Level::ERROR, Level::WARN, Level::INFO, Level::DEBUG];

type Callback = extern "C" fn(user: *mut c_void, level: i32, message: *const c_char);

/// The callback and its user pointer. Each call holds the read lock, so replacing the callback waits for running calls. We
/// never dereference the pointer, and the header warns that it is passed back on any thread.
static CALLBACK: RwLock<Option<(Callback, AtomicPtr<c_void>)>> = RwLock::new(None);
/// The least severe level that is logged, or 0 for none.
static MAX_LEVEL: AtomicI32 = AtomicI32::new(0);

/// Returns the C number of an event's level, or `None` if that level is not logged.
fn enabled_level(metadata: &Metadata) -> Option<i32> {
    let (number, _) = (1..).zip(LEVELS).find(|(_, level)| level == metadata.level())?;
    (number <= MAX_LEVEL.load(Ordering::Relaxed)).then_some(number)
}

fn is_our_event(metadata: &Metadata) -> bool {
    metadata.is_event() && metadata.target().split("::").next() == Some(env!("CARGO_CRATE_NAME"))
}

/// Forwards this crate's events to the callback, and ignores spans.
struct CallbackSubscriber;

impl Subscriber for CallbackSubscriber {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        if is_our_event(metadata) { Interest::sometimes() } else { Interest::never() }
    }

    fn enabled(&self, metadata: &Metadata) -> bool {
        is_our_event(metadata) && enabled_level(metadata).is_some()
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
        let sink = CALLBACK.read().unwrap_or_else(PoisonError::into_inner);
        if let (Some((callback, user)), Some(level), false) =
            (&*sink, enabled_level(event.metadata()), process::exiting())
        {
            IN_LOG_CALLBACK.set(true);
            callback(user.load(Ordering::Relaxed), level, line.as_ptr());
            IN_LOG_CALLBACK.set(false);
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
    ffi_call(|| {
        if callback.is_some() {
            if !(1..=LEVELS.len() as i32).contains(&level) {
                return Err(CError::invalid_input(format!("{level} is not a log level")));
            }
            if !INSTALLED.get_or_init(|| tracing::subscriber::set_global_default(CallbackSubscriber).is_ok()) {
                let message = "the program has a tracing subscriber of its own, which gets the log";
                return Err(CError::new(ErrorKind::Unsupported, message));
            }
        }
        let mut sink = CALLBACK.write().unwrap_or_else(PoisonError::into_inner);
        *sink = callback.map(|callback| (callback, AtomicPtr::new(user)));
        MAX_LEVEL.store(callback.map_or(0, |_| level), Ordering::Relaxed);
        Ok(())
    })
}
