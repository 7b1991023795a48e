//! Times the engine's overhead on a request: `cargo bench --bench dispatch`.
//!
//! The benchmark times a model that does next to nothing on the CPU, and a message sent to another thread and back, which any
//! engine with a thread for its model has to pay for. The ratio of the two depends far less on the machine than either.

#[allow(dead_code)]
#[path = "../tests/onnx/build.rs"]
mod build;
#[path = "../tests/common/mod.rs"]
mod common;

use std::hint::black_box;
use std::time::{Duration, Instant};

use build::*;
use criterion::Criterion;

const SAMPLES: usize = 50;

fn main() {
    let mut criterion = Criterion::default().sample_size(SAMPLES).configure_from_args();

    let (ask, asked) = flume::bounded(1);
    let (answer, answered) = flume::bounded(1);
    std::thread::spawn(move || asked.iter().try_for_each(|message: u64| answer.send(message)));
    let bare = median(&mut criterion, "flume round trip", || {
        ask.send(1).unwrap();
        black_box(answered.recv().unwrap());
    });

    let relu = cpu().load("relu", spec(&model(18, x_to_y(vec![node("y = Relu x")])))).wait().unwrap();
    let x = floats(&[-1.0, 0.0, 1.0, 2.0]);
    let request = median(&mut criterion, "request to a trivial model", || {
        black_box(relu.infer([("x", x.clone())]).wait().unwrap());
    });

    if let (Some(bare), Some(request)) = (bare, request) {
        let ratio = request.div_duration_f64(bare);
        println!("A request takes {request:.1?}, which is {ratio:.2} times a bare round trip of {bare:.1?}.");
    }
}

/// Times `work` with Criterion, and returns the median of its samples, or `None` if a filter skipped it.
fn median(criterion: &mut Criterion, name: &str, mut work: impl FnMut()) -> Option<Duration> {
    let mut times = Vec::new();
    criterion.bench_function(name, |bencher| {
        bencher.iter_custom(|repeats| {
            let start = Instant::now();
            (0..repeats).for_each(|_| work());
            let time = start.elapsed();
            times.push(time.div_f64(repeats as f64));
            time
        });
    });
    // The earlier ones were the warm-up.
    let mut samples = times.split_off(times.len().checked_sub(SAMPLES)?);
    samples.sort_unstable();
    Some(samples[SAMPLES / 2])
}
