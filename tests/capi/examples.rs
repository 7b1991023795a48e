//! The C and Python programs of examples/.

use std::path::Path;
use std::process::Command;

use test_macros::test_on;

use crate::common::ncnn_models::write_upscaler;
use crate::common::programs::{expect, library, link, python, source, succeed};
use crate::common::{self, TestDevice};

#[test_on(cpu, vulkan)]
fn the_c_example_serves_several_models_on_several_threads(device: TestDevice) {
    let host = link("examples/threads.c");
    let folder = tempfile::tempdir().unwrap();
    let upscaler = write_upscaler(folder.path(), 8);
    let models = [upscaler, source("src/cli/demo/models/biopsy.onnx"), source("src/cli/demo/models/digits.onnx")];
    let device = device.choice().to_string();
    let printed = succeed(Command::new(&host.path).arg(&device).args(&models));
    assert_eq!(printed.matches(&format!("13 answers on {device}\n")).count(), models.len(), "{printed}");
    assert!(printed.contains("\"clean\":true"), "{printed}");
}

#[test_on(cpu, vulkan; python)]
fn the_python_example_doubles_a_picture(device: TestDevice) {
    let folder = tempfile::tempdir().unwrap();
    check_python_example(device, &write_upscaler(folder.path(), 8));
}

#[test_on(cpu, vulkan; python, data)]
fn the_python_example_takes_the_published_waifu2x(device: TestDevice) {
    check_python_example(device, &common::data("models/waifu2x_upconv7_photo_scale2x.param"));
}

fn check_python_example(device: TestDevice, model: &Path) {
    let library = library();
    let folder = tempfile::tempdir().unwrap();
    let [small, large] = ["small.ppm", "large.ppm"].map(|name| folder.path().join(name));
    // Smooth, and different along each axis and in each channel.
    let ramps = |width: usize, height: usize, step: f32| {
        let at = move |place: usize| (place as f32 + 0.5) * step;
        (0..width * height).flat_map(move |n| [60.0 + 8.0 * at(n % width), 200.0 - 8.0 * at(n / width), 30.0])
    };
    std::fs::write(
        &small,
        [&b"P6\n# ramps\n10 6\n255\n"[..], &Vec::from_iter(ramps(10, 6, 1.0).map(|it| it as u8))].concat(),
    )
    .unwrap();
    let upscale = |device: &str| {
        let mut command = python("examples/upscale.py");
        command.args([&*library, model, &small, &large]).args(["--device", device]);
        command
    };
    let device = device.choice().to_string();
    succeed(&mut upscale(&device));
    let written = std::fs::read(&large).unwrap();
    let pixels: Vec<f32> = written.strip_prefix(b"P6 20 12 255\n").unwrap().iter().map(|&it| it.into()).collect();
    let error = common::relative_error(&pixels, &Vec::from_iter(ramps(20, 12, 0.5)));
    assert!(error < 0.02, "{device}: {error}");
    assert!(expect(&mut upscale("cuda"), 1).unwrap().starts_with("error: device: \"cuda\" is not a device"));
}
