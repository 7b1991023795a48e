//! Helpers for the importers' fuzz targets. Each entry of `bin` is a target, and `run` builds and starts one.

use fastrand::Rng;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::graph::{Evaluator, Graph};
use vkserve::testing::optimize::optimize;
use vkserve::{ErrorKind, Result};

/// Separates the two files of a model in one fuzz input. `seeds.py` writes it.
const DIVIDER: &[u8] = b"\n--weights--\n";

/// The graph's file and the weights' file.
pub fn two_files(input: &[u8]) -> (&[u8], &[u8]) {
    let at = input.windows(DIVIDER.len()).position(|window| window == DIVIDER);
    at.map_or((input, &[]), |at| (&input[..at], &input[at + DIVIDER.len()..]))
}

/// Imports and optimises as a load does. A model may be refused, but never with an `Internal` error.
pub fn load(import: impl FnOnce(Evaluator) -> Result<Graph>) -> Result<Graph> {
    // No work reaches the threshold for the worker threads, so coverage is deterministic.
    let cpu_pool = CpuPool::with_threshold(Some(1), usize::MAX);
    let evaluate: Evaluator = &|op, inputs| cpu_pool.evaluate(op, inputs);
    let loaded = import(evaluate).and_then(|graph| optimize(graph, evaluate));
    if let Err(error) = &loaded {
        assert_ne!(error.kind(), ErrorKind::Internal, "{error}");
    }
    loaded
}

/// Defines a structure-aware mutator. Most byte mutations get no further than the parser, so three in four are left to
/// `$change`, which knows the format. `$change` takes an input and a seed, and may return another input.
#[macro_export]
macro_rules! mutate_with {
    ($change:path) => {
        libfuzzer_sys::fuzz_mutator!(|data: &mut [u8], size: usize, room: usize, seed: u32| {
            let changed = (!seed.is_multiple_of(4)).then(|| $change(&data[..size], seed)).flatten();
            let Some(changed) = changed.filter(|changed| changed.len() <= room) else {
                return libfuzzer_sys::fuzzer_mutate(data, size, room);
            };
            data[..changed.len()].copy_from_slice(&changed);
            changed.len()
        });
    };
}

pub fn pick<'a, T>(rng: &mut Rng, items: &'a mut [T]) -> Option<&'a mut T> {
    items.get_mut(rng.choice(0..items.len())?)
}

/// A random integer, which is usually small and otherwise at the edge of some range.
pub fn integer(rng: &mut Rng) -> i64 {
    let edges = [-233, -234, 1 << 10, 1 << 16, 1 << 28, i32::MAX.into(), i32::MIN.into(), 1 << 40, i64::MAX, i64::MIN];
    edges.get(rng.usize(..40)).copied().unwrap_or_else(|| rng.i64(-3..7))
}

/// The names in the last column of an importer's table of operators.
pub fn table_names(table: &str) -> Vec<&str> {
    table
        .lines()
        .skip(2)
        .filter_map(|row| row.rsplit('|').nth(1))
        .flat_map(|cell| cell.split(','))
        .map(str::trim)
        .collect()
}
