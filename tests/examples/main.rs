//! Runs the Rust programs of examples/ as their first lines describe.

#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "hub")]
#[path = "../cli/offline.rs"]
mod offline;

#[cfg(feature = "hub")]
mod service;

use std::path::Path;
use std::process::Command;

use common::programs::{example, succeed};
use image::{Rgb, RgbImage};
use test_macros::test_needing;

/// Runs an example, with its caches in `folder`.
fn run(name: &str, folder: &Path, arguments: &[&Path]) -> String {
    succeed(Command::new(example(name)).env("XDG_CACHE_HOME", folder).args(arguments))
}

#[test]
fn tasks_reads_its_three_digits_and_leaves_nothing_behind() {
    let printed = run("tasks", tempfile::tempdir().unwrap().path(), &[]);
    let digits = printed.lines().filter_map(|line| Some(line.split_once(" with probability ")?.0));
    assert!(digits.eq(["0", "1", "7"]) && printed.contains("clean: true"), "{printed}");
}

#[test]
fn threads_gets_every_answer_from_each_of_its_models() {
    let printed = run("threads", tempfile::tempdir().unwrap().path(), &[]);
    assert_eq!(printed.matches(": 400 answers").count(), 3, "{printed}");
}

#[test_needing(paddle_fixtures)]
#[cfg(feature = "paddle")]
fn read_text_reads_lines_that_are_level_slanted_and_upside_down() {
    let models = ["detector", "classifier", "recogniser"].map(|name| common::fixture(&format!("paddle-ocr-{name}")));
    let [detector, classifier, recogniser] = models;
    let [characters, picture] = ["characters.txt", "signs.png"].map(|name| recogniser.join(name));
    let models = [detector, classifier, recogniser].map(|folder| folder.join("model.pdmodel"));
    let folder = tempfile::tempdir().unwrap();
    let arguments = [&*models[0], &models[1], &models[2], &characters, &picture];
    let printed = run("read_text", folder.path(), &arguments);
    assert_eq!(printed, "Many networks\nInvoice 2048\nThis side up\n");
}

#[test_needing(fixtures, data)]
fn detect_draws_one_box_around_the_face_in_a_portrait() {
    let model = common::fixture("ultraface/model.onnx");
    let portrait = common::fixture("ultraface/portrait.png");
    let folder = tempfile::tempdir().unwrap();
    let marked = folder.path().join("marked.png");
    let printed = run("detect", folder.path(), &[&model, &portrait, &marked]);
    assert_eq!(printed.matches("a face at").count(), 1, "{printed}");

    let [before, after] = [portrait, marked].map(|path| image::open(path).unwrap().into_rgb8());
    let drawn = Vec::from_iter(after.enumerate_pixels().filter(|&(x, y, pixel)| *pixel != before[(x, y)]));
    let &(left, top, _) = drawn.first().unwrap();
    let &(right, bottom, _) = drawn.last().unwrap();
    assert!(drawn.iter().all(|(.., pixel)| **pixel == Rgb([0, 255, 0])));
    // These are her cheeks, her forehead and her chin.
    let is_near = [left, right, top, bottom]
        .into_iter()
        .zip([178, 272, 65, 178])
        .all(|(actual, expected)| actual.abs_diff(expected) < 20);
    assert!(is_near, "{printed}");
}

#[test]
fn upscale_doubles_an_image_of_several_tiles_without_a_seam() {
    let folder = tempfile::tempdir().unwrap();
    check_upscale(&common::ncnn_models::write_upscaler(folder.path(), 8));
}

#[test_needing(data)]
fn upscale_takes_the_published_waifu2x() {
    check_upscale(&common::data("models/waifu2x_upconv7_photo_scale2x.param"));
}

fn check_upscale(model: &Path) {
    // The ramps are smooth, and differ along each axis and in each channel.
    let ramps = |zoom: u32| {
        let at = move |place: u32| (place as f32 + 0.5) / zoom as f32;
        RgbImage::from_fn(160 * zoom, 12 * zoom, |x, y| {
            Rgb([40.0 + at(x), 200.0 - 4.0 * at(y), 30.0].map(|it| it as u8))
        })
    };
    let folder = tempfile::tempdir().unwrap();
    let [small, large] = ["small.png", "large.png"].map(|name| folder.path().join(name));
    ramps(1).save(&small).unwrap();
    let printed = run("upscale", folder.path(), &[model, &small, &large]);
    assert!(printed.starts_with("320x24 from 2 tiles"), "{printed}");
    let written = image::open(large).unwrap().into_rgb8();
    let worst = written.iter().zip(ramps(2).iter()).map(|(actual, expected)| actual.abs_diff(*expected)).max();
    assert!(worst <= Some(3), "a byte is off by {worst:?}");
}
