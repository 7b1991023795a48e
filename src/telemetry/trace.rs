//! Spans that travel with a call from its caller's thread to the engine's.

use tracing::Span;

/// A span that is always entered and closed with the subscriber that created it. That subscriber may be local to the
/// caller's thread, and `tracing` would otherwise look for the span's parent in the subscriber of the thread that drops it.
#[derive(Clone)]
pub struct Trace(Span);

impl Trace {
    pub fn new(span: Span) -> Self {
        Self(span)
    }

    /// A new span under this one, or none if this one is disabled.
    pub fn child(&self, make: impl FnOnce() -> Span) -> Self {
        Self(if self.0.is_disabled() { Span::none() } else { self.in_scope(make) })
    }

    pub fn in_scope<T>(&self, work: impl FnOnce() -> T) -> T {
        match subscriber(&self.0) {
            Some(subscriber) => tracing::dispatcher::with_default(&subscriber, || self.0.in_scope(work)),
            None => work(),
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        let span = std::mem::replace(&mut self.0, Span::none());
        match subscriber(&span) {
            Some(subscriber) => tracing::dispatcher::with_default(&subscriber, || drop(span)),
            None => std::mem::forget(span),
        }
    }
}

/// Returns `None` if the span has no subscriber, or if the subscriber may be gone because the process is exiting.
fn subscriber(span: &Span) -> Option<tracing::Dispatch> {
    span.with_subscriber(|(_, subscriber)| subscriber.clone()).filter(|_| !crate::process::exiting())
}
