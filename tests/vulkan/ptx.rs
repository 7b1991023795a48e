//! The Hopper tier where there is no such card: its kernels assemble, and other devices say why they lack it.

use std::process::Command;

use super::*;
use test_macros::test_needing;
use vkserve::testing::graph::Quantization;
use vkserve::testing::vulkan::KernelCode;
use vkserve::{ErrorKind, Tier};

/// The most bytes that a kernel may spill from its registers.
const MAX_SPILLED_BYTES: usize = 64;
/// The most shared memory that a workgroup can have.
const MAX_SHARED_BYTES: u32 = 227 << 10;

#[test_needing(ptxas)]
fn every_kernel_assembles_with_overlapping_products_and_fits_an_sm() {
    use Unary::*;
    let [alpha, beta] = [0.2, 0.5];
    let activations = [Gelu, Tanh, Mish, Softplus, Quantize(Quantization { scale: 0.5, min: -3, max: 12 })];
    let with_parameters = [LeakyRelu { alpha }, Elu { alpha }, HardSigmoid { alpha, beta }, HardSwish { alpha, beta }];
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("kernel.ptx");
    for (name, desc) in vulkan::ptx_samples(&[&activations[..], &with_parameters].concat()) {
        let KernelCode::Ptx(write) = desc.shader.code else { panic!("{name} is not PTX") };
        let source = write(&desc.constants).unwrap();
        assert!(source.shared_bytes <= MAX_SHARED_BYTES, "{name}");
        std::fs::write(&path, source.text).unwrap();
        let mut ptxas = Command::new("ptxas");
        let output = ptxas.args(["--verbose", "--gpu-name=sm_90a"]).arg(&path).current_dir(&folder).output().unwrap();
        let report = String::from_utf8_lossy(&output.stderr);
        assert!(output.status.success() && !report.contains("serialized"), "{name}: {report}");
        let (before, _) = report.split_once(" bytes spill stores").unwrap();
        let spilled: usize = before.rsplit(' ').next().unwrap().parse().unwrap();
        assert!(spilled <= MAX_SPILLED_BYTES, "{name}: {report}");
    }
}

#[test_needing(vulkan, matrix)]
fn the_hopper_tier_opens_only_on_its_own_cards_and_others_say_why_not() {
    let adapter = common::adapter();
    let desc = DeviceDesc { tier: Some(Tier::Hopper), ..DeviceDesc::default() };
    match vulkan::open(&adapter, &desc, CpuPool::new(Some(1))) {
        Ok(device) => assert_eq!([device.status().tier, adapter.tier.ok()], [Some(Tier::Hopper); 2]),
        Err(error) => {
            assert_eq!((error.kind(), adapter.tier), (ErrorKind::DeviceUnavailable, Ok(Tier::Matrix)));
            assert!(error.to_string().ends_with("needs an H100 or H200 with VK_NVX_binary_import"), "{error}");
        }
    }
}

#[test_needing(vulkan, hopper)]
fn the_shaders_take_over_with_a_note_if_the_driver_refuses_ptx() {
    let device = open(TestOverrides { refuses_ptx: true, ..TestOverrides::default() }, None);
    let status = device.status();
    assert_eq!(status.tier, Some(Tier::Matrix));
    assert!(status.notes.iter().any(|note| note.starts_with("no Hopper tier: ")), "{:?}", status.notes);
    assert_doubles(&mut device.load(doubler(), vkserve::Precision::F16).unwrap(), 5);
}

#[test_needing(vulkan, hopper)]
fn devices_open_and_close_while_others_compile_and_launch_ptx() {
    let (sender, finished) = std::sync::mpsc::channel();
    for sender in vec![sender; 3] {
        std::thread::spawn(move || {
            for precision in [vkserve::Precision::F16, vkserve::Precision::F32] {
                let device = open(TestOverrides::default(), None);
                assert_eq!(device.status().tier, Some(Tier::Hopper));
                assert_doubles(&mut device.load(doubler(), precision).unwrap(), 5);
            }
            sender.send(()).unwrap();
        });
    }
    for _ in 0..3 {
        finished.recv_timeout(std::time::Duration::from_secs(300)).expect("a thread has failed, or is deadlocked");
    }
}
