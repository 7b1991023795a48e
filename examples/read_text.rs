//! Reads the text in an image with PaddleOCR's three models, hosted at once:
//! `cargo run --release --example read_text -- DETECTOR CLASSIFIER RECOGNISER ppocr_keys_v1.txt photo.jpg`.
//!
//! Each model is a folder or a program of <https://github.com/PaddlePaddle/PaddleOCR>, such as `ch_PP-OCRv4_det_infer`,
//! `ch_ppocr_mobile_v2.0_cls_infer` and `ch_PP-OCRv4_rec_infer`. The text file lists the recogniser's characters.

use std::error::Error;

use image::RgbImage;
use image::imageops::{FilterType, interpolate_bilinear, resize, rotate180_in_place};
use vkserve::{Engine, ModelSpec, Picture, Tensor};

/// The detector's image is no larger than this, and its sides are multiples of [`STEP`].
const LONGEST_SIDE: f32 = 960.0;
/// The widths of lines are multiples too, so that few plans serve them all and equal ones share a batch.
const STEP: u32 = 32;
const LINE_HEIGHT: u32 = 48;
/// The detector's score above which a pixel is text, and the minimum mean score of a line.
const TEXT_SCORE: f32 = 0.3;
const LINE_SCORE: f32 = 0.5;
/// The detector marks the core of a line. Each side grows by this factor times the core's area over its perimeter.
const UNCLIP_RATIO: f32 = 1.6;

type Point = [f32; 2];

/// A rectangle around a line, in the pixels of the detector's image.
struct Line {
    centre: Point,
    /// The direction of the text, as a unit vector.
    direction: Point,
    size: [f32; 2],
}

fn main() -> Result<(), Box<dyn Error>> {
    let [_, detector, classifier, recogniser, characters, source] = &std::env::args().collect::<Vec<_>>()[..] else {
        return Err("usage: read_text DETECTOR CLASSIFIER RECOGNISER CHARACTERS.txt IMAGE".into());
    };
    let photo = image::open(source)?.into_rgb8();
    let characters = std::fs::read_to_string(characters)?;
    // The first class is the blank between characters, and the last is the space.
    let alphabet: Vec<_> = [""].into_iter().chain(characters.lines()).chain([" "]).collect();

    // All three load at once. Each takes bytes, which its device turns into BGR from -1 to 1.
    let engine = Engine::builder().start()?;
    let picture = Picture::new().swap_red_and_blue(true).mean([127.5]).scale([1.0 / 127.5]);
    let load = |name, path, picture: &Picture| engine.load(name, ModelSpec::file(path).picture("x", picture.clone()));
    let detector = load("detector", detector, &picture);
    let classifier = load("classifier", classifier, &picture.clone().size(192, LINE_HEIGHT as usize));
    let recogniser = load("recogniser", recogniser, &picture);
    let detector = detector.wait()?;
    let classifier = classifier.wait()?;
    let recogniser = recogniser.wait()?;

    let shrink = (LONGEST_SIDE / photo.width().max(photo.height()) as f32).min(1.0);
    let [width, height] = [photo.width(), photo.height()].map(|side| round_to_step(side as f32 * shrink));
    let map = detector.infer(request(&resize(&photo, width, height, FilterType::Triangle))?).wait()?;
    let lines = find_lines(map[detector.outputs()[0].name()].as_slice()?.to_vec(), width as usize);
    let zoom = [photo.width() as f32 / width as f32, photo.height() as f32 / height as f32];

    // Every line is submitted before the first is waited for, and goes on to the recogniser as soon as it is upright.
    let mut classifying = Vec::new();
    for strip in lines.iter().map(|line| cut(&photo, line, zoom)) {
        classifying.push((classifier.infer(request(&strip)?), strip));
    }
    let mut recognising = Vec::new();
    for (call, mut strip) in classifying {
        let scores = &call.wait()?[classifier.outputs()[0].name()];
        if matches!(scores.as_slice::<f32>()?, [_, upside_down] if *upside_down > 0.9) {
            rotate180_in_place(&mut strip);
        }
        recognising.push(recogniser.infer(request(&strip)?));
    }
    for call in recognising {
        let scores = &call.wait()?[recogniser.outputs()[0].name()];
        if scores.shape().last() != Some(&alphabet.len()) {
            return Err(format!("the recogniser gives {:?}, not {} classes", scores.shape(), alphabet.len()).into());
        }
        println!("{}", decode(scores.as_slice()?, &alphabet).trim());
    }
    Ok(())
}

fn round_to_step(size: f32) -> u32 {
    ((size / STEP as f32).round() as u32).max(1) * STEP
}

fn request(image: &RgbImage) -> vkserve::Result<[(&'static str, Tensor); 1]> {
    Ok([("x", Tensor::new([1, image.height() as usize, image.width() as usize, 3], image.to_vec())?)])
}

/// Finds a line for each connected component of text pixels, from the top down.
fn find_lines(mut scores: Vec<f32>, width: usize) -> Vec<Line> {
    let mut lines = Vec::new();
    for start in 0..scores.len() {
        let mut pending = vec![start];
        let mut pixels = Vec::new();
        let mut total = 0.0;
        while let Some(at) = pending.pop() {
            let Some(score) = scores.get_mut(at).filter(|score| **score > TEXT_SCORE) else { continue };
            total += std::mem::take(score);
            pixels.push([(at % width) as f32 + 0.5, (at / width) as f32 + 0.5]);
            pending.extend([at.wrapping_sub(width), at + width]);
            pending.extend([at.wrapping_sub(1), at + 1].into_iter().filter(|beside| beside / width == at / width));
        }
        if pixels.len() >= 16 && total >= LINE_SCORE * pixels.len() as f32 {
            lines.push(bounding_rectangle(&pixels));
        }
    }
    lines
}

/// Fits a rectangle along the principal axis of the pixels. Text that is too short to show an axis counts as level.
fn bounding_rectangle(pixels: &[Point]) -> Line {
    let mean = |term: &dyn Fn(&Point) -> f32| pixels.iter().map(term).sum::<f32>() / pixels.len() as f32;
    let middle = [mean(&|point| point[0]), mean(&|point| point[1])];
    let moment = |a: usize, b: usize| mean(&|point| (point[a] - middle[a]) * (point[b] - middle[b]));
    let skew = 2.0 * moment(0, 1);
    let excess = moment(0, 0) - moment(1, 1);
    let is_long = skew.hypot(excess) > 0.6 * (moment(0, 0) + moment(1, 1));
    let (sin, cos) = if is_long { (skew.atan2(excess) / 2.0).sin_cos() } else { (0.0, 1.0) };

    let [(u, length), (v, height)] = [[cos, sin], [-sin, cos]].map(|[x, y]| {
        let places = pixels.iter().map(|point| point[0] * x + point[1] * y);
        let low = places.clone().fold(f32::MAX, f32::min);
        let high = places.fold(f32::MIN, f32::max);
        ((low + high) / 2.0, high - low + 1.0)
    });
    let margin = UNCLIP_RATIO * length * height / (2.0 * (length + height));
    let size = [length, height].map(|side| side + 2.0 * margin);
    Line { centre: [u * cos - v * sin, u * sin + v * cos], direction: [cos, sin], size }
}

/// Cuts a line out as a level strip. `zoom` scales from the detector's pixels to the photo's.
fn cut(photo: &RgbImage, Line { centre, direction: [cos, sin], size }: &Line, zoom: [f32; 2]) -> RgbImage {
    let width = round_to_step(LINE_HEIGHT as f32 * size[0] / size[1]);
    let offset = |at: u32, count: u32, side: f32| ((at as f32 + 0.5) / count as f32 - 0.5) * side;
    let inside = |at: f32, count: u32| (at - 0.5).clamp(0.0, count as f32 - 1.0);
    RgbImage::from_fn(width, LINE_HEIGHT, |column, row| {
        let u = offset(column, width, size[0]);
        let v = offset(row, LINE_HEIGHT, size[1]);
        let x = (centre[0] + u * cos - v * sin) * zoom[0];
        let y = (centre[1] + u * sin + v * cos) * zoom[1];
        interpolate_bilinear(photo, inside(x, photo.width()), inside(y, photo.height())).unwrap_or([0; 3].into())
    })
}

/// Greedy CTC decoding: takes the best class at each step, and merges a run of one class into one character.
fn decode(scores: &[f32], alphabet: &[&str]) -> String {
    let best = |step: &[f32]| (0..step.len()).max_by(|&a, &b| step[a].total_cmp(&step[b]));
    let mut classes: Vec<_> = scores.chunks(alphabet.len()).filter_map(best).collect();
    classes.dedup();
    classes.into_iter().map(|class| alphabet[class]).collect()
}
