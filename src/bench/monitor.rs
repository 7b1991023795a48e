//! Samples the statistics and the memory of the system under test while traffic runs, and writes the progress line.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::model_set::ModelSet;
use super::report::MemorySample;
use super::schedule::TimeWindow;
use crate::{EngineStats, Residency};

const SAMPLE_INTERVAL: Duration = Duration::from_millis(250);
/// A long window keeps only this many of its memory samples.
const MAX_MEMORY_SAMPLES: u32 = 240;

/// The counters that the load generators share with the monitor while they run.
#[derive(Default)]
pub struct LiveCounters {
    pub answered: AtomicU64,
    /// The number of requests that got an error of any kind.
    pub errors: AtomicU64,
    /// Set once any model has been evicted. Until then, no sender spends time asking whether its model is parked.
    pub has_evictions: AtomicBool,
}

pub struct WindowStats {
    /// The statistics at the start of the measured time.
    pub before: EngineStats,
    /// The statistics at the end of the measured time.
    pub after: EngineStats,
    pub memory: Vec<MemorySample>,
}

/// Monitors the system until `window` ends. `label` opens each progress line.
pub fn run(
    models: &ModelSet,
    window: TimeWindow,
    live: &LiveCounters,
    label: &str,
    progress: &mut dyn FnMut(&str),
) -> WindowStats {
    let mut previous_time = window.warm_up_start;
    let mut previous_answered = 0;
    let mut sample_at = |time: Instant| {
        std::thread::sleep(time.saturating_duration_since(Instant::now()));
        let stats = models.system.stats(&models.scenario.models);
        let now = Instant::now();
        let answered = live.answered.load(Relaxed);
        live.has_evictions.fetch_or(stats.models.iter().any(|model| model.evictions > 0), Relaxed);
        let rate = (answered - previous_answered) as f64 / (now - previous_time).as_secs_f64().max(1e-3);
        previous_time = now;
        previous_answered = answered;
        let stage = match now.checked_duration_since(window.start) {
            Some(done) => format!("{:.1} of {:.1} s", done.as_secs_f64(), window.duration().as_secs_f64()),
            None => "warming up".to_owned(),
        };
        progress(&format!("{label}: {stage}, {rate:.0} answers/s, {} errors", live.errors.load(Relaxed)));
        stats
    };

    let mut before = sample_at(window.warm_up_start);
    while Instant::now() < window.start {
        before = sample_at(window.start.min(Instant::now() + SAMPLE_INTERVAL));
    }
    let mut memory = vec![sample_memory(&before, Duration::ZERO)];
    let mut last_kept = window.start;
    loop {
        let after = sample_at(window.end.min(Instant::now() + SAMPLE_INTERVAL));
        let now = Instant::now();
        if now >= window.end || now - last_kept >= window.duration() / MAX_MEMORY_SAMPLES {
            memory.push(sample_memory(&after, now - window.start));
            last_kept = now;
        }
        if now >= window.end {
            // This process's memory says nothing about a server's.
            if models.system.engine().is_none() {
                memory.clear();
            }
            return WindowStats { before, after, memory };
        }
    }
}

fn sample_memory(stats: &EngineStats, elapsed: Duration) -> MemorySample {
    let mut sample = MemorySample {
        seconds: elapsed.as_secs_f64(),
        host_bytes: resident_set_bytes(),
        device_bytes: 0,
        parked_bytes: stats.parked_bytes,
        resident_models: 0,
    };
    for device in &stats.devices {
        sample.device_bytes += device.reserved_bytes;
    }
    for model in &stats.models {
        sample.resident_models += usize::from(model.residency == Residency::Resident);
    }
    sample
}

/// Returns the resident set size (RSS) of this process, on systems that have `/proc`.
fn resident_set_bytes() -> Option<u64> {
    let status = std::fs::read_to_string("/proc/self/status").ok()?;
    let size = status.lines().find_map(|line| line.strip_prefix("VmRSS:"))?;
    let kibibytes: u64 = size.trim().strip_suffix("kB")?.trim().parse().ok()?;
    Some(kibibytes << 10)
}
