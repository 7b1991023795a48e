//! `ModelSpec::picture`, on a model that returns its input, against Pillow and against pixel-by-pixel arithmetic.

use test_macros::{test_needing, test_on};
use vkserve::ResizeFilter::{OpenCvBilinear, PillowBicubic, PillowBilinear};
use vkserve::testing::graph::{Graph, Op};
use vkserve::{
    Axis, CropRounding, DType, DeviceChoice, Engine, ErrorKind, Letterbox, ModelSpec, Picture, Tensor, TensorInfo,
};

use crate::common;
use crate::common::fixtures::Fixture;
use crate::common::hosting::assert_refused;
use crate::common::target::{LONG_TIMEOUT, Target, axes, each_output};

/// A model whose output `y` is its input `x`, as f32.
fn identity_model(dtype: DType, shape: &[usize]) -> ModelSpec {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", dtype, Some(axes(shape))));
    let y = graph.apply("copy", Op::Cast(DType::F32), &[x]).unwrap();
    graph.add_output("y", y);
    ModelSpec::graph(graph)
}

fn noise(shape: [usize; 4]) -> Tensor {
    let mut random = fastrand::Rng::with_seed(7);
    Tensor::new(shape, (0..shape.iter().product()).map(|_| random.u8(..)).collect()).unwrap()
}

/// Computes the model's input for `images`, as `[N,channel,height,width]` in a `frame` of width and height.
/// `fill` is the colour of a letterbox's bars. `channels` gives each channel's source, mean and scale.
fn reference(images: &Tensor, frame: (usize, usize), fill: Option<u8>, channels: &[(usize, f64, f64)]) -> Tensor {
    let &[count, height, width, depth] = images.shape() else { panic!() };
    let bytes = images.as_bytes();
    let zoom = f64::min(frame.0 as f64 / width as f64, frame.1 as f64 / height as f64);
    let fit = |side: usize| ((side as f64 * zoom).round() as usize).max(1);
    let scaled = if fill.is_some() { (fit(width), fit(height)) } else { frame };
    let left = (frame.0 - scaled.0) / 2;
    let top = (frame.1 - scaled.1) / 2;
    if fill.is_some() {
        let letterbox = Letterbox::new((width, height), frame);
        assert_eq!((letterbox.left, letterbox.top, (letterbox.width, letterbox.height)), (left, top, scaled));
        assert_eq!(letterbox.to_picture(left as f32, (top + scaled.1) as f32), (0.0, height as f32));
    }
    let neighbours = |at: usize, from: usize, to: usize| {
        let source = ((at as f64 + 0.5) * from as f64 / to as f64 - 0.5).clamp(0.0, from as f64 - 1.0);
        [(source.floor() as usize, 1.0 - source.fract()), (source.ceil() as usize, source.fract())]
    };
    let pixel = |n: usize, x: usize, y: usize, channel: usize| {
        if !(left..left + scaled.0).contains(&x) || !(top..top + scaled.1).contains(&y) {
            return f64::from(fill.unwrap());
        }
        let mut sum = 0.0;
        for (row, a) in neighbours(y - top, height, scaled.1) {
            for (column, b) in neighbours(x - left, width, scaled.0) {
                sum += a * b * f64::from(bytes[((n * height + row) * width + column) * depth + channel]);
            }
        }
        sum
    };
    let mut values = Vec::new();
    for n in 0..count {
        for &(source, mean, scale) in channels {
            let plane = (0..frame.0 * frame.1).map(|at| pixel(n, at % frame.0, at / frame.0, source));
            values.extend(plane.map(|value| ((value - mean) * scale) as f32));
        }
    }
    Tensor::new([count, channels.len(), frame.1, frame.0], values).unwrap()
}

const UNCHANGED: [(usize, f64, f64); 3] = [(0, 0.0, 1.0), (1, 0.0, 1.0), (2, 0.0, 1.0)];
/// Count, height and width: wide, tall, smaller than the frames, the size of one, and too thin to round to a pixel.
const SIZES: [[usize; 3]; 6] = [[1, 21, 50], [3, 37, 11], [2, 3, 5], [1, 12, 16], [1, 1, 90], [1, 1, 1]];

/// Checks each of [`SIZES`] on `target`. `expected` takes the images.
fn check(target: Target, spec: ModelSpec, channels: usize, expected: impl Fn(&Tensor) -> Tensor) {
    let case = |[count, height, width]: [usize; 3]| {
        let images = noise([count, height, width, channels]);
        (vec![("x", images.clone())], expected(&images))
    };
    target.check_examples(spec, "y", &SIZES.map(case));
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_picture_is_stretched_to_the_models_size_swapped_and_normalised(target: Target) {
    let picture = Picture::new().swap_red_and_blue(true).mean([100.0, 110.0, 120.0]).scale([0.5, 0.25, 0.125]);
    let channels = [(2, 100.0, 0.5), (1, 110.0, 0.25), (0, 120.0, 0.125)];
    check(target, identity_model(DType::F32, &[0, 3, 12, 16]).picture("x", picture), 3, |x| {
        reference(x, (16, 12), None, &channels)
    });
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_letterboxed_picture_lands_where_it_is_said_to(target: Target) {
    let picture = Picture::new().size(16, 12).letterbox(114).mean([64.0]).scale([0.25]);
    let channels = [0, 1, 2].map(|source| (source, 64.0, 0.25));
    check(target, identity_model(DType::F32, &[0; 4]).picture("x", picture), 3, |x| {
        reference(x, (16, 12), Some(114), &channels)
    });
}

/// Checks that `picture` gives exactly the pixels of the fixture `name`, on `target`.
fn check_against_pillow(target: Target, name: &str, shape: &[usize], picture: Picture) {
    let fixture = Fixture::named(&format!("pillow/{name}"));
    let cases = fixture.cases();
    assert!(!cases.is_empty());
    target.with_model(identity_model(DType::F32, shape).picture("x", picture), |model| {
        for case in &cases {
            each_output(model, case, |label, actual, expected| {
                let pairs = actual.as_slice::<f32>().unwrap().iter().zip(expected.as_slice::<f32>().unwrap());
                let differing = pairs.filter(|(actual, expected)| actual != expected).count();
                assert_eq!(differing, 0, "values differ in {name} {label}");
            });
        }
    });
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16; fixtures)]
fn pillows_filters_give_pillows_pixels(target: Target) {
    check_against_pillow(target, "bilinear", &[0, 3, 22, 28], Picture::new().filter(PillowBilinear));
    check_against_pillow(target, "bicubic", &[0, 3, 22, 28], Picture::new().filter(PillowBicubic));
    check_against_pillow(target, "grey", &[0, 1, 22, 28], Picture::new().filter(PillowBicubic));
    check_against_pillow(target, "four-channels", &[0, 4, 22, 28], Picture::new().filter(PillowBicubic));
    check_against_pillow(target, "letterbox", &[0, 3, 22, 28], Picture::new().filter(PillowBicubic).letterbox(114));
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16; fixtures)]
fn a_centre_crop_rounds_as_transformers_or_torchvision_does(target: Target) {
    let crop = || Picture::new().size(28, 22).center_crop(31);
    check_against_pillow(target, "transformers", &[0; 4], crop().filter(PillowBicubic));
    check_against_pillow(
        target,
        "torchvision",
        &[0; 4],
        crop().filter(PillowBilinear).crop_rounding(CropRounding::Torchvision),
    );
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16; fixtures)]
fn a_photo_of_twelve_megapixels_gives_pillows_pixels(target: Target) {
    check_against_pillow(target, "photo", &[0, 3, 224, 224], Picture::new().filter(PillowBicubic).center_crop(256));
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_centre_crop_also_takes_opencvs_filter(target: Target) {
    check(target, identity_model(DType::F32, &[0, 3, 12, 16]).picture("x", Picture::new().center_crop(17)), 3, |x| {
        let &[count, height, width, _] = x.shape() else { panic!() };
        let [height, width] = [height, width].map(|side| side * 17 / height.min(width));
        let resized = reference(x, (width, height), None, &UNCHANGED);
        let planes = resized.as_slice::<f32>().unwrap().chunks(height * width);
        let rows = planes.flat_map(|plane| plane.chunks(width).skip((height - 12) / 2).take(12));
        Tensor::new([count, 3, 12, 16], rows.flat_map(|row| &row[(width - 16) / 2..][..16]).copied().collect()).unwrap()
    });
}

/// Resized in full, each of these images would take 20 GB as bytes.
#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_centre_crop_of_a_thin_picture_computes_only_what_it_keeps(target: Target) {
    let white = Tensor::new([1, 3, 8, 8], vec![255.0_f32; 192]).unwrap();
    let thin = |shape| (vec![("x", Tensor::new(shape, vec![255_u8; 300_000]).unwrap())], white.clone());
    for filter in [OpenCvBilinear, PillowBicubic] {
        let spec =
            identity_model(DType::F32, &[0, 3, 8, 8]).picture("x", Picture::new().filter(filter).center_crop(256));
        target.check_examples(spec, "y", &[[1, 1, 100_000, 3], [1, 100_000, 1, 3]].map(thin));
    }
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn pillows_filters_refuse_an_empty_picture_and_shrinking_beyond_the_limit(target: Target) {
    let spec = |picture: Picture| identity_model(DType::F32, &[0, 1, 1, 1]).picture("x", picture.filter(PillowBicubic));
    let refuses = |model: &vkserve::Model, shape, words| {
        let error = model.infer([("x", noise(shape))]).timeout(LONG_TIMEOUT).wait().unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words), "{error:?}");
    };
    target.with_model(spec(Picture::new()), |model| {
        refuses(model, [1, 1, 4097, 1], "the limit is 4096 times");
        let white = Tensor::new([1, 1, 4096, 1], vec![255_u8; 4096]).unwrap();
        let outputs = model.infer([("x", white)]).timeout(LONG_TIMEOUT).wait().unwrap();
        assert_eq!(outputs["y"].as_slice::<f32>().unwrap(), [255.0]);
    });
    target.with_model(spec(Picture::new().center_crop(2)), |model| refuses(model, [1, 0, 5, 1], "cannot resize"));
}

#[test]
fn requests_with_pictures_may_share_a_batch() {
    let engine = Engine::builder().no_cache().device(DeviceChoice::Cpu).start().unwrap();
    let images = [Picture::new(), Picture::new().letterbox(0), Picture::new().filter(PillowBicubic).center_crop(9)];
    for (index, picture) in images.into_iter().enumerate() {
        let spec = identity_model(DType::F32, &[0, 3, 8, 8]).picture("x", picture);
        assert_eq!(engine.load(format!("model{index}"), spec).wait().unwrap().stats().unbatchable, None);
    }
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_side_that_the_model_leaves_open_keeps_its_size(target: Target) {
    let spec = |shape| identity_model(DType::F32, shape).picture("x", Picture::new());
    check(target, spec(&[0, 3, 0, 0]), 3, |x| reference(x, (x.shape()[2], x.shape()[1]), None, &UNCHANGED));
    check(target, spec(&[0, 1, 8, 0]), 1, |x| reference(x, (x.shape()[2], 8), None, &UNCHANGED[..1]));
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_model_may_have_its_channels_last_in_f16_and_with_alpha(target: Target) {
    let spec = identity_model(DType::F16, &[0, 0, 0, 4])
        .picture("x", Picture::new().channels_last(true).swap_red_and_blue(true));
    check(target, spec, 4, |x| {
        let pixels = x.as_bytes().as_chunks().0.iter().flat_map(|&[r, g, b, a]| [b, g, r, a]);
        Tensor::new(x.shape(), pixels.map(f32::from).collect()).unwrap()
    });
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_model_describes_its_pictures_and_refuses_others(target: Target) {
    let spec = identity_model(DType::F32, &[1, 3, 0, 0]).picture("x", Picture::new().size(16, 12).letterbox(0));
    target.with_model(spec, |model| {
        assert_eq!(model.inputs()[0].to_string(), "x: u8[1,height,width,3]");
        assert_eq!(model.outputs()[0].shape().unwrap(), [1, 3, 12, 16].map(Axis::Fixed));
        for (shape, words) in [([1, 5, 5, 4], "expects [1,height,width,3]"), ([1, 0, 5, 3], "cannot resize [1,0,5,3]")]
        {
            let error = model.infer([("x", noise(shape))]).wait().unwrap_err();
            assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(words), "{error:?}");
        }
    });
}

#[test]
fn options_that_do_not_fit_the_model_are_refused_at_load() {
    let new = Picture::new;
    for (shape, picture, words) in [
        (&[1, 3, 8][..], new(), "input x: f32[1,3,8] cannot take pictures: it has 3 axes, not 4"),
        (&[1, 8, 8, 3], new(), "it would have 8 channels"),
        (&[1, 3, 8, 8], new().mean([1.0, 2.0]), "the mean has 2 numbers for 3 channels"),
        (&[1, 3, 8, 8], new().scale([]), "the scale has 0 numbers for 3 channels"),
        (&[1, 3, 8, 8], new().scale([f32::INFINITY]), "the scale [inf] is not finite"),
        (&[1, 1, 8, 8], new().swap_red_and_blue(true), "takes 3 or 4 channels, not 1"),
        (&[1, 3, 8, 8], new().size(9, 8), "its width is fixed at 8, not 9"),
        (&[1, 3, 0, 0], new().size(8, 0), "the height must be at least 1"),
        (&[1, 3, 8, 0], new().letterbox(0), "a letterbox needs a size"),
        (&[1, 3, 8, 0], new().center_crop(9), "a centre crop needs a size"),
        (&[1, 3, 8, 9], new().center_crop(8), "needs a shorter side of at least 9, not 8"),
        (&[1, 3, 8, 8], new().center_crop(usize::MAX), "over the limit of 65536"),
        (&[1, 3, 8, 8], new().center_crop(9).letterbox(0), "not both"),
        (&[1, 3, 8, 8], new().crop_rounding(CropRounding::Torchvision), "needs a `center_crop`"),
    ] {
        assert_refused(identity_model(DType::F32, shape).picture("x", picture), ErrorKind::InvalidInput, words);
    }
    let open = |dtype| identity_model(dtype, &[1, 3, 0, 0]);
    assert_refused(open(DType::F32).picture("z", new()), ErrorKind::InvalidInput, "no input \"z\"; it has [\"x\"]");
    assert_refused(open(DType::I64).picture("x", new()), ErrorKind::InvalidInput, "it does not hold floats");
    assert_refused(open(DType::F32).picture("x", new().size(usize::MAX, 9)), ErrorKind::Unsupported, "the limit");
}

#[test]
fn a_size_that_a_later_layer_cannot_take_is_refused_at_load() {
    let mut graph = Graph::default();
    let x = graph.add_input(TensorInfo::new("x", DType::F32, Some(axes(&[1, 3, 0, 0]))));
    let shape = graph.add_constant(Tensor::vector(vec![1_i64, 48]));
    let y = graph.apply("flatten", Op::Reshape { allow_zero: false }, &[x, shape]).unwrap();
    graph.add_output("y", y);
    let spec = ModelSpec::graph(graph).picture("x", Picture::new().size(5, 4));
    assert_refused(spec, ErrorKind::InvalidInput, "cannot take pictures of this size: node \"flatten\"");
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16)]
fn a_convolutional_network_answers_as_it_does_to_pictures_prepared_on_the_host(target: Target) {
    let folder = tempfile::tempdir().unwrap();
    let spec = ModelSpec::file(common::ncnn_models::write_upscaler(folder.path(), 8));
    check_against_host_preprocessing(target, spec, "Input1", "output");
}

#[test_on(cpu, portable_f32, portable_f16, matrix_f16; fixtures, data)]
fn ultraface_answers_as_it_does_to_pictures_prepared_on_the_host(target: Target) {
    let spec = ModelSpec::file(Fixture::named("ultraface").model()).outputs(["boxes"]);
    check_against_host_preprocessing(target, spec, "input", "boxes");
}

fn check_against_host_preprocessing(target: Target, spec: ModelSpec, input: &str, output: &str) {
    let images = noise([1, 90, 200, 3]);
    let prepared = reference(&images, (320, 240), Some(0), &[0, 1, 2].map(|source| (source, 127.0, 1.0 / 128.0)));
    let engine = Engine::builder().no_cache().device(DeviceChoice::Cpu).start().unwrap();
    let plain = engine.load("plain", spec.clone()).wait().unwrap();
    let expected = plain.infer([(input, prepared)]).wait().unwrap()[output].clone();
    let spec = spec.picture(input, Picture::new().size(320, 240).letterbox(0).mean([127.0]).scale([1.0 / 128.0]));
    target.check_examples(spec, output, &[(vec![(input, images)], expected)]);
}

#[test_needing(vulkan)]
fn pictures_of_new_sizes_compile_nothing() {
    let adapter = common::adapter();
    let engine = Engine::builder().no_cache().device(DeviceChoice::Vulkan(adapter.index)).start().unwrap();
    let spec = identity_model(DType::F32, &[0, 3, 12, 16]).picture("x", Picture::new().letterbox(0).scale([0.5]));
    let model = engine.load("identity", spec.cpu_fallback(false)).wait().unwrap();
    let pipelines_after = |[count, height, width]: [usize; 3]| {
        model.infer([("x", noise([count, height, width, 3]))]).wait().unwrap();
        engine.stats().devices.iter().map(|device| device.pipelines).sum::<usize>()
    };
    let counts = [[1, 21, 50], [3, 37, 11], [1, 480, 640], [2, 3, 5], [1, 100, 99], [1, 12, 16]].map(pipelines_after);
    assert!(counts[0] > 0 && counts.iter().all(|&count| count == counts[0]), "{counts:?}");
}
