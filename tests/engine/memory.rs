//! Working memory on the CPU: counted, kept under the budget, shared among models, and given back when they are idle.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use test_macros::{test_needing, test_on};
use vkserve::testing::backend::{Diagnostics, TestOverrides};
use vkserve::testing::graph::{Binary, Graph, Op, Reduction, Unary};
use vkserve::{
    Axis, DType, DeviceChoice, DeviceStats, Engine, ErrorKind, Model, ModelSpec, Residency, Result, Tensor, TensorInfo,
};

use crate::rig::*;

const MIB: u64 = 1 << 20;

/// The products of all pairs of elements in each row of `x`, which are negated and, if `summed`, added up. A row of 512
/// needs two buffers of 1 MiB, and the shapes alone say so.
fn pairs(summed: bool) -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None); 2])));
    let [column, row] = [2_i64, 1].map(|axis| {
        let axes = graph.add_constant(Tensor::vector(vec![axis]));
        graph.apply("unsqueeze", Op::Unsqueeze, &[x, axes]).unwrap()
    });
    let products = graph.apply("multiply", Op::Binary(Binary::Mul), &[column, row]).unwrap();
    let mut y = graph.apply("negate", Op::Unary(Unary::Neg), &[products]).unwrap();
    if summed {
        let axes = graph.add_constant(Tensor::vector(vec![1_i64, 2]));
        y = graph.apply("sum", Op::Reduce { kind: Reduction::Sum, keep_axes: false }, &[y, axes]).unwrap();
    }
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

fn ones(rows: usize, len: usize) -> [(&'static str, Tensor); 1] {
    [("x", Tensor::new([rows, len], vec![1.0_f32; rows * len]).unwrap())]
}

fn sum_pairs(model: &Model, rows: usize, len: usize) -> Result<()> {
    assert_eq!(model.infer(ones(rows, len)).wait()?["y"], Tensor::vector(vec![-((len * len) as f32); rows]));
    Ok(())
}

/// The last number below its input, found by listing them all. The size depends on data, so a GPU leaves it to the CPU.
fn counter() -> ModelSpec {
    let mut graph = Graph::default();
    let limit = graph.add_input(TensorInfo::new("limit", DType::I32, Some(Vec::new())));
    let [start, step] = [0_i32, 1].map(|number| graph.add_constant(Tensor::scalar(number)));
    let numbers = graph.apply("list", Op::Range, &[start, limit, step]).unwrap();
    let last = graph.apply("last", Op::Reduce { kind: Reduction::Max, keep_axes: false }, &[numbers]).unwrap();
    graph.add_output("last", last);
    ModelSpec::graph(graph)
}

/// Has a [`counter`] take `bytes` of working memory.
fn count(model: &Model, bytes: u64) -> Result<()> {
    let limit = (bytes / 4) as i32;
    assert_eq!(model.infer([("limit", Tensor::scalar(limit))]).wait()?["last"], Tensor::scalar(limit - 1));
    Ok(())
}

/// A model of the CPU that holds `bytes` of weights.
fn table(bytes: u64) -> ModelSpec {
    let mut graph = Graph::default();
    let index = graph.add_input(TensorInfo::new("index", DType::I64, Some(vec![Axis::Fixed(1)])));
    let table = graph.add_constant(Tensor::vector(vec![1.0_f32; bytes as usize / 4]));
    let y = graph.apply("look up", Op::Gather { axis: 0 }, &[table, index]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph).device(DeviceChoice::Cpu)
}

fn look_up(table: &Model) {
    let outputs = table.infer([("index", Tensor::vector(vec![5_i64]))]).wait().unwrap();
    assert_eq!(outputs["y"], Tensor::vector(vec![1.0_f32]));
}

fn cpu(engine: &Engine) -> DeviceStats {
    engine.stats().devices.pop().unwrap()
}

fn idle_after(rig: Rig, idle_time: Duration) -> Rig {
    rig.with_diagnostics(Diagnostics::new(
        TestOverrides { idle_time: Some(idle_time), ..TestOverrides::default() },
        false,
    ))
}

#[test]
fn the_cpu_has_a_default_budget_within_the_hosts_memory() {
    let limit = vkserve::testing::memory_limit().unwrap();
    assert_eq!(cpu(&Rig::cpu().start()).budget_bytes, Some(limit / 4 * 3));
}

#[test_needing(vulkan)]
fn a_gpus_default_budget_is_within_its_own_memory_or_half_of_the_hosts() {
    let limit = vkserve::testing::memory_limit().unwrap();
    let gpu = device(&Rig::vulkan().start());
    let adapter = gpu.adapter.unwrap();
    let most = if adapter.kind == vkserve::AdapterKind::Discrete { adapter.memory_bytes } else { limit / 2 };
    assert!(gpu.budget_bytes.unwrap() <= most);
}

#[test_on(cpu, vulkan)]
fn working_memory_is_reported_and_kept_for_the_next_request_until_another_model_needs_it(rig: Rig) {
    let rig = idle_after(rig, Duration::MAX);
    let engine = rig.builder().memory_budget(3 * MIB).start().unwrap();
    let [a, b] = ["a", "b"].map(|name| engine.load(name, counter()).wait().unwrap());
    for (model, other) in [(&a, &b), (&b, &a), (&a, &b)] {
        count(model, 2 * MIB).unwrap();
        assert!((2 * MIB..3 * MIB).contains(&model.stats().working_bytes), "{:?}", model.stats());
        assert!(other.stats().working_bytes < MIB);
        assert!((2 * MIB..3 * MIB).contains(&cpu(&engine).reserved_bytes));
    }
    assert_eq!((a.stats().evictions, b.stats().evictions), (0, 0));
    engine.unload("a").wait().unwrap();
    assert!(cpu(&engine).reserved_bytes < MIB);
    rig.finish(engine);
}

#[test]
fn a_request_whose_shapes_cannot_fit_is_refused_before_anything_is_allocated_or_parked() {
    let engine = Rig::cpu().builder().memory_budget(7 * MIB).start().unwrap();
    let bystander = engine.load("table", table(MIB / 2)).wait().unwrap();
    let model = engine.load("pairs", pairs(true)).wait().unwrap();
    let needed = 8 * MIB + model.stats().weight_bytes;
    let words = format!("it needs {needed} bytes; the memory budget leaves {}", 7 * MIB);
    assert_fails(sum_pairs(&model, 1, 1024), ErrorKind::OutOfMemory, &words);
    assert!(cpu(&engine).peak_reserved_bytes < MIB);
    assert_eq!(bystander.stats().evictions, 0);
    sum_pairs(&model, 1, 512).unwrap();
}

#[test_on(cpu, vulkan)]
fn a_request_whose_values_ask_for_too_much_is_refused_and_the_next_of_its_shape_is_served(rig: Rig) {
    let rig = idle_after(rig, Duration::MAX);
    let engine = rig.builder().memory_budget(8 * MIB).start().unwrap();
    let model = engine.load("counter", counter()).wait().unwrap();
    let error = count(&model, 2_000_000_000).unwrap_err();
    assert!(error.to_string().contains("8388608"), "{error}");
    assert_fails(Err::<(), _>(error), ErrorKind::OutOfMemory, "it needs 2000000");
    assert!(cpu(&engine).peak_reserved_bytes < MIB);
    count(&model, MIB).unwrap();
    rig.finish(engine);
}

/// Numbers all pairs of positions in a row of `x`. A GPU's plan holds that list on the host.
fn positions() -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(vec![Axis::Dynamic(None); 2])));
    let shape = graph.apply("shape", Op::Shape, &[x]).unwrap();
    let [start, step] = [0_i64, 1].map(|number| graph.add_constant(Tensor::scalar(number)));
    let len = graph.apply("length", Op::Gather { axis: 0 }, &[shape, step]).unwrap();
    let limit = graph.apply("square", Op::Binary(Binary::Mul), &[len, len]).unwrap();
    let y = graph.apply("list", Op::Range, &[start, limit, step]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

#[test_needing(vulkan)]
fn what_a_plan_computes_from_the_shapes_is_bounded() {
    let rig = Rig::vulkan();
    let engine = rig.builder().memory_budget(64 * MIB).start().unwrap();
    let model = engine.load("positions", positions()).wait().unwrap();
    assert_fails(model.infer(ones(1, 20_000)).wait(), ErrorKind::OutOfMemory, "needs 3200000000 bytes on the host");
    // Each of these plans holds 36 MB.
    for len in 2121..2124 {
        assert_eq!(model.infer(ones(1, len)).wait().unwrap()["y"].len(), len * len);
    }
    assert_eq!(model.stats().plans, 2);
    rig.finish(engine);
}

#[test_on(cpu, vulkan)]
fn runs_that_fit_only_one_at_a_time_take_turns(rig: Rig) {
    let rig = idle_after(rig, Duration::MAX);
    let engine = rig.builder().memory_budget(3 * MIB).start().unwrap();
    let load = |name, spec: ModelSpec| engine.load(name, spec.pinned(true)).wait().unwrap();
    let counters = ["a", "b"].map(|name| load(name, counter()));
    let summers = ["c", "d"].map(|name| load(name, pairs(true).device(DeviceChoice::Cpu)));
    std::thread::scope(|scope| {
        for model in &counters {
            scope.spawn(|| (0..6).for_each(|_| count(model, 2 * MIB).unwrap()));
        }
        for model in &summers {
            scope.spawn(|| (0..6).for_each(|_| sum_pairs(model, 1, 512).unwrap()));
        }
    });
    assert!((2 * MIB..=3 * MIB).contains(&cpu(&engine).peak_reserved_bytes));
    rig.finish(engine);
}

#[test_on(cpu, vulkan)]
fn a_run_parks_the_weights_that_are_in_its_way_unless_they_are_pinned(rig: Rig) {
    let rig = idle_after(rig, Duration::MAX);
    let engine = rig.builder().memory_budget(4 * MIB).start().unwrap();
    engine.load("pinned", table(MIB).pinned(true)).wait().unwrap();
    let idle = engine.load("idle", table(2 * MIB)).wait().unwrap();
    let model = engine.load("counter", counter()).wait().unwrap();
    count(&model, MIB / 2).unwrap();
    assert_eq!(idle.stats().residency, Residency::Resident);
    count(&model, 2 * MIB).unwrap();
    eventually("the idle model is parked", || idle.stats().residency == Residency::Parked);
    look_up(&idle);
    assert_fails(count(&model, 3 * MIB + 1000), ErrorKind::OutOfMemory, "memory budget");
    assert_eq!(idle.stats().evictions, 1);
    rig.finish(engine);
}

#[test_on(cpu, vulkan)]
fn a_run_gets_its_memory_from_busy_models_too_and_none_of_their_requests_fails(rig: Rig) {
    let rig = idle_after(rig, Duration::MAX);
    let engine = rig.builder().memory_budget(MIB).start().unwrap();
    let tables = ["a", "b", "c"].map(|name| engine.load(name, table(MIB * 2 / 5)).wait().unwrap());
    let counters = ["d", "e"].map(|name| engine.load(name, counter()).wait().unwrap());
    let enough = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let _stop = SetOnDrop(&enough);
        for table in &tables {
            scope.spawn(|| {
                while !enough.load(Ordering::SeqCst) {
                    look_up(table);
                }
            });
        }
        let counting =
            counters.each_ref().map(|model| scope.spawn(|| (0..8).for_each(|_| count(model, MIB * 3 / 4).unwrap())));
        counting.into_iter().for_each(|thread| thread.join().unwrap());
    });
    assert!(cpu(&engine).peak_reserved_bytes <= MIB);
    rig.finish(engine);
}

#[test]
fn a_warm_up_parks_the_weights_that_are_in_its_way() {
    let engine = Rig::cpu().builder().memory_budget(3 * MIB).start().unwrap();
    let idle = engine.load("idle", table(2 * MIB)).wait().unwrap();
    engine.load("pairs", pairs(true).warm_up([("x", vec![1, 512])])).wait().unwrap();
    assert_eq!(idle.stats().residency, Residency::Parked);
}

#[test]
fn rows_that_take_much_memory_are_merged_less_than_small_ones() {
    let engine = Rig::cpu().builder().cpu_threads(2).start().unwrap();
    let model = engine.load("pairs", pairs(true)).wait().unwrap();
    sum_pairs(&model, 32, 64).unwrap();
    assert_eq!(model.stats().batches, 1);
    // Two rows take 36 MiB.
    sum_pairs(&model, 2, 1536).unwrap();
    assert_eq!(model.stats().batches, 3);
    assert!(cpu(&engine).peak_reserved_bytes < 20 * MIB);
}

#[test]
fn splitting_does_not_let_an_answer_outgrow_the_budget() {
    let engine = Rig::cpu().builder().memory_budget(4 * MIB).start().unwrap();
    let model = engine.load("pairs", pairs(false)).wait().unwrap();
    assert_fails(model.infer(ones(1000, 128)).wait(), ErrorKind::OutOfMemory, "outputs needs 131072000 bytes");
    assert_eq!(model.stats().batches, 1);
    assert_eq!(model.infer(ones(24, 128)).wait().unwrap()["y"].shape(), [24, 128, 128]);
    assert_eq!(model.stats().batches, 3);
}

#[test_on(cpu, vulkan)]
fn an_idle_model_gives_its_working_memory_back_each_time(rig: Rig) {
    let rig = idle_after(rig, SHORT);
    let engine = rig.start();
    let model = engine.load("counter", counter()).wait().unwrap();
    for _ in 0..2 {
        count(&model, MIB).unwrap();
        assert!(cpu(&engine).peak_reserved_bytes >= MIB);
        eventually("the memory is back", || cpu(&engine).reserved_bytes < MIB / 2);
        eventually("the model says so", || model.stats().working_bytes < MIB / 2);
    }
    rig.finish(engine);
}

/// The test runs itself again, to measure in a process of its own.
#[cfg(target_os = "linux")]
#[test]
fn resident_memory_falls_once_models_are_idle() {
    const ALONE: &str = "VKSERVE_MEASURES_ALONE";
    if std::env::var_os(ALONE).is_none() {
        let mut child = std::process::Command::new(std::env::current_exe().unwrap());
        let output = child.args(["--exact", std::thread::current().name().unwrap()]).env(ALONE, "1").output().unwrap();
        return assert!(String::from_utf8_lossy(&output.stdout).contains("ok. 1 passed"), "{output:?}");
    }
    let anonymous_bytes = || {
        let status = std::fs::read_to_string("/proc/self/status").unwrap();
        let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
        line.trim_end_matches("kB").trim().parse::<u64>().unwrap() << 10
    };
    let engine = Rig::cpu().builder().cpu_threads(2).start().unwrap();
    let models = ["a", "b", "c", "d"].map(|name| engine.load(name, counter()).wait().unwrap());
    // Once glibc has freed a block of some size, it keeps smaller ones for itself.
    drop(std::hint::black_box(vec![0_u8; 30 << 20]));
    let before = anonymous_bytes();
    models.iter().for_each(|model| count(model, 12 * MIB).unwrap());
    assert!(cpu(&engine).peak_reserved_bytes >= 12 * MIB);
    eventually("resident memory is back where it was", || anonymous_bytes() < before + 8 * MIB);
}
