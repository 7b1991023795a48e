//! Watches the engine and the process while traffic runs, and words the progress line.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::fleet::Fleet;
use super::report::Usage;
use super::schedule::Window;
use crate::{EngineStats, Residency};

const INTERVAL: Duration = Duration::from_millis(250);
/// A longer window keeps only some of its samples.
const MOST_SAMPLES: u32 = 240;

/// What the streams and the monitor tell each other while they run.
#[derive(Default)]
pub struct Live {
    pub answered: AtomicU64,
    /// Requests that got an error of any kind.
    pub lost: AtomicU64,
    /// Whether any model has been evicted. Until then no sender spends time on asking whether its model is parked.
    pub parking: AtomicBool,
}

pub struct Watched {
    /// At the start of the measured time.
    pub before: EngineStats,
    /// At its end.
    pub after: EngineStats,
    pub usage: Vec<Usage>,
}

/// Returns at the end of `window`.
pub fn watch(fleet: &Fleet, window: Window, live: &Live, label: &str, progress: &mut dyn FnMut(&str)) -> Watched {
    let mut previous = (window.begin, 0);
    let mut look = |next: Instant| {
        std::thread::sleep(next.saturating_duration_since(Instant::now()));
        let stats = fleet.host.stats(&fleet.plan.models);
        let now = Instant::now();
        let answered = live.answered.load(Relaxed);
        live.parking.fetch_or(stats.models.iter().any(|model| model.evictions > 0), Relaxed);
        let rate = (answered - previous.1) as f64 / (now - previous.0).as_secs_f64().max(1e-3);
        previous = (now, answered);
        let stage = match now.checked_duration_since(window.start) {
            Some(done) => format!("{:.1} of {:.1} s", done.as_secs_f64(), window.duration().as_secs_f64()),
            None => "warming up".to_owned(),
        };
        progress(&format!("{label}: {stage}, {rate:.0} answers/s, {} errors", live.lost.load(Relaxed)));
        stats
    };

    let mut before = look(window.begin);
    while Instant::now() < window.start {
        before = look(window.start.min(Instant::now() + INTERVAL));
    }
    let mut usage = vec![usage_of(&before, Duration::ZERO)];
    let mut kept = window.start;
    loop {
        let after = look(window.end.min(Instant::now() + INTERVAL));
        let now = Instant::now();
        if now >= window.end || now - kept >= window.duration() / MOST_SAMPLES {
            usage.push(usage_of(&after, now - window.start));
            kept = now;
        }
        if now >= window.end {
            // This process's memory says nothing of a server's.
            usage.retain(|_| fleet.host.engine().is_some());
            return Watched { before, after, usage };
        }
    }
}

fn usage_of(stats: &EngineStats, elapsed: Duration) -> Usage {
    Usage {
        seconds: elapsed.as_secs_f64(),
        host_bytes: resident_bytes(),
        device_bytes: stats.devices.iter().map(|device| device.reserved_bytes).sum(),
        parked_bytes: stats.parked_bytes,
        resident_models: stats.models.iter().filter(|model| model.residency == Residency::Resident).count(),
    }
}

/// The process's resident memory, where there is a `/proc`.
fn resident_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    Some(size.trim().strip_suffix("kB")?.trim().parse::<u64>().ok()? << 10)
}
