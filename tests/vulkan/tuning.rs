//! Measuring the kernels' tiles, and the file that keeps the results.

use super::*;
use test_macros::test_needing;
use vkserve::Precision;
use vkserve::testing::backend::IoSlot;

const ROWS: usize = 300;

fn load(cache_dir: &Path) -> (Arc<dyn Device>, Runner) {
    let desc = DeviceDesc { cache_dir: Some(cache_dir.into()), tunes_kernels: true, ..DeviceDesc::default() };
    let device = vulkan::open(&common::adapter(), &desc, CpuPool::new(Some(1))).unwrap();
    let runner = device.clone().load(doubler(), Precision::F32).unwrap();
    (device, runner)
}

fn matmul_variant(runner: &mut Runner) -> String {
    assert_doubles(runner, ROWS);
    let kernels = runner.time_kernels(IoSlot::default()).unwrap();
    kernels.into_iter().map(|time| time.kernel).find(|kernel| kernel.starts_with("matmul")).unwrap()
}

#[test_needing(vulkan)]
fn a_plan_is_tuned_once_without_a_compile_and_the_next_process_takes_the_stored_tile() {
    let cache = tempfile::tempdir().unwrap();
    let (device, mut runner) = load(cache.path());
    assert!(!runner.tune().unwrap(), "no plan has run yet");
    assert_doubles(&mut runner, ROWS);
    assert_eq!(runner.status().untuned_plans, 1);
    let pipelines = device.status().pipelines;
    while runner.tune().unwrap() {
        assert_doubles(&mut runner, ROWS);
    }
    assert_eq!((runner.status().untuned_plans, device.status().pipelines), (0, pipelines));
    let tuned = matmul_variant(&mut runner);

    let (_device, mut runner) = load(cache.path());
    assert_eq!(matmul_variant(&mut runner), tuned);
    assert_eq!(runner.status().untuned_plans, 0);

    // Had another variant won, that one would run.
    let files = cache.path().read_dir().unwrap().map(|file| file.unwrap().path());
    let [file] = &Vec::from_iter(files.filter(|file| file.to_string_lossy().contains("/tiles-")))[..] else { panic!() };
    let mut bytes = std::fs::read(file).unwrap();
    assert_eq!(bytes.len(), 16 + 12);
    bytes[24] += 1;
    let checksum = crc32fast::hash(&bytes[16..]);
    bytes[12..16].copy_from_slice(&checksum.to_le_bytes());
    std::fs::write(file, bytes).unwrap();
    assert_ne!(matmul_variant(&mut load(cache.path()).1), tuned);
}

#[test_needing(vulkan)]
fn a_model_without_working_memory_is_not_tuned() {
    let cache = tempfile::tempdir().unwrap();
    let (_device, mut runner) = load(cache.path());
    assert_doubles(&mut runner, ROWS);
    assert!(runner.tune().unwrap());
    runner.release(vkserve::testing::backend::Release::All).unwrap();
    assert!(!runner.tune().unwrap());
    assert_doubles(&mut runner, ROWS);
    assert!(runner.tune().unwrap());
}
