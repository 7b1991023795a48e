//! Sets up the log on stderr.

use std::fmt::{Debug, Write};
use std::io;

use tracing::field::Field;
use tracing::{Event, Level, Subscriber};
use tracing_subscriber::filter::Targets;
use tracing_subscriber::layer::Context;
use tracing_subscriber::prelude::*;
use vkserve::cli_support::is_repeat;

use super::serve::LogFormat;

/// By default only the hub's warnings are logged, because the commands print the engine's fallbacks from its statistics.
pub fn start(verbose: u8) {
    let filter = match verbose {
        0 => Targets::new().with_target("vkserve::hub", Level::WARN),
        1 => Targets::new().with_default(Level::INFO),
        _ => Targets::new().with_default(Level::DEBUG),
    };
    let lines = tracing_subscriber::fmt::layer().with_target(false).without_time().with_writer(io::stderr);
    tracing_subscriber::registry().with(lines.log_internal_errors(false)).with(filter).init();
}

/// The HTTP libraries log every client that misbehaves, so their output appears only with `-v`.
pub fn start_for_server(verbose: u8, format: LogFormat) {
    let filter = match verbose {
        0 => Targets::new()
            .with_target("vkserve", Level::INFO)
            .with_targets(["vkserve::actors", "actix_server"].map(|target| (target, Level::WARN))),
        1 => Targets::new().with_default(Level::INFO).with_target("vkserve::server", Level::DEBUG),
        _ => Targets::new().with_default(Level::DEBUG),
    };
    let lines = tracing_subscriber::fmt::layer().with_target(false).with_writer(io::stderr).log_internal_errors(false);
    let lines = match format {
        LogFormat::Text => lines.boxed(),
        LogFormat::Json => lines.json().flatten_event(true).with_span_list(false).boxed(),
    };
    tracing_subscriber::registry().with(lines).with(ForeignWarningsOnce).with(filter).init();
}

/// Drops the warnings and errors of other crates that repeat, such as that of each `accept` while no file can be opened.
struct ForeignWarningsOnce;

impl<S: Subscriber> tracing_subscriber::Layer<S> for ForeignWarningsOnce {
    fn event_enabled(&self, event: &Event<'_>, _: Context<'_, S>) -> bool {
        let metadata = event.metadata();
        if *metadata.level() > Level::WARN || metadata.target().starts_with("vkserve") {
            return true;
        }
        let mut text = String::new();
        event.record(&mut |field: &Field, value: &dyn Debug| _ = write!(text, " {field}={value:?}"));
        !is_repeat((metadata.callsite(), text))
    }
}
