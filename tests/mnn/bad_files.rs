//! Files that are unsupported, damaged or hostile. Each gives an error that names the cause.

use std::time::{Duration, Instant};

use test_macros::test_needing;
use vkserve::ErrorKind::{self, InvalidModel, Unsupported};
use vkserve::ModelSpec;
use vkserve::testing::cpu::CpuPool;
use vkserve::testing::format::limits::{MAX_NODES, MAX_RANK};
use vkserve::testing::format::read_bytes;

use crate::build::*;
use crate::common;

#[track_caller]
fn refused(bytes: Vec<u8>, kind: ErrorKind, words: &str) {
    assert_refused(ModelSpec::bytes(bytes), kind, words);
}

fn import(bytes: Vec<u8>) -> vkserve::Result<()> {
    let cpu_pool = CpuPool::new(Some(1));
    read_bytes(bytes.into(), &|op, inputs| cpu_pool.evaluate(op, inputs)).map(drop)
}

fn constant(output: i32, shape: &[i32], values: Field) -> Field {
    operator(CONST, &[], output, vec![(0, vector(shape)), (7, values)])
}

fn integer(output: i32, value: i32) -> Field {
    operator(CONST, &[], output, vec![(2, Number(3)), (5, vector(&[value]))])
}

#[test]
fn one_error_lists_all_that_is_missing() {
    let layers =
        [(153, vec![]), (512, vec![(0, text("Mine"))]), (101, vec![(0, Number(27))]), (9999, vec![]), (153, vec![])];
    let chain = (0..).zip(layers).map(|(from, (code, params))| operator(code, &[from], from + 1, params));
    let list = "unsupported operators: Extra (Mine), Svd, UnaryOp (ERFINV), number 9999";
    refused(model([input(&[2])].into_iter().chain(chain).collect()), Unsupported, list);

    let forms = vec![
        input(&[2]),
        operator(REDUCTION, &[0], 1, vec![(0, Number(2))]),
        operator(WHILE, &[1], 2, vec![(0, text("condition"))]),
    ];
    let subgraphs = List(vec![Table(vec![(0, text("condition"))])]);
    let list = "unsupported operators: Reduction (function 2), While (from TensorFlow)";
    refused(file(vec![(3, List(forms)), (7, names(3)), (10, subgraphs)]), Unsupported, list);
}

#[test_needing(fixtures)]
fn unknown_operators_that_the_converter_wrote_are_listed() {
    let folder = common::fixture("mnn-operators/refused");
    assert_refused(ModelSpec::file(folder.join("unsupported/model.mnn")), Unsupported, "operators: Det, EyeLike");
}

#[test]
fn the_operators_of_early_quantisers_are_refused_with_the_way_out() {
    let words = "FloatToInt8; that form of quantisation is not supported: quantise the float model with mnnquant";
    refused(model(vec![input(&[2]), operator(517, &[0], 1, vec![])]), Unsupported, words);
}

#[test]
fn other_files_are_named_for_what_they_are() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("net.mnn");
    for (contents, words) in [
        (&b"version https://git-lfs.github.com/spec/v1"[..], "Git LFS pointer"),
        (b"\x08\x07\x12\x07pytorch", "not an MNN model"),
        (b"\x1c\0\0\0TFL3\0\0\0\0", "TensorFlow Lite"),
        (b"", "empty"),
    ] {
        std::fs::write(&path, contents).unwrap();
        assert_refused(ModelSpec::file(&path), InvalidModel, words);
    }
}

#[test_needing(fixtures)]
fn every_truncation_is_refused() {
    let path = common::fixture("mnn-operators/dense-Convolution/model.mnn");
    let bytes = std::fs::read(path).unwrap();
    import(bytes.clone()).unwrap();
    for length in 4..bytes.len() {
        let error = import(bytes[..length].to_vec()).unwrap_err();
        assert!(error.kind() == InvalidModel && error.to_string().contains("truncated"), "{length}: {error}");
    }
}

#[test_needing(fixtures)]
fn no_damage_to_any_operator_is_a_panic() {
    let cases = crate::operators::cases();
    let mut random = fastrand::Rng::with_seed(0);
    let mut refusals = 0;
    for case in &cases {
        let bytes = std::fs::read(case.join("model.mnn")).unwrap();
        for number in [-1, 0, 1, 2, 5, 1 << 20, i32::MAX, i32::MIN].repeat(4) {
            let mut damaged = bytes.clone();
            let at = 4 * random.usize(1..bytes.len() / 4);
            damaged[at..at + 4].copy_from_slice(&number.to_le_bytes());
            if let Err(error) = import(damaged) {
                assert_ne!(error.kind(), ErrorKind::Internal, "{}: {error}", case.display());
                refusals += 1;
            }
        }
    }
    assert!(refusals > cases.len());
}

#[test]
fn faults_of_structure_are_named() {
    let relu = |from| operator(RELU, &[from], 1, vec![]);
    refused(model(vec![]), InvalidModel, "no operators");
    refused(model(vec![input(&[2]), relu(7)]), InvalidModel, "tensor 7 is used, but the graph has 2");
    refused(model(vec![input(&[2]), relu(1)]), InvalidModel, "\"t1\" is read before anything gives it");
    refused(model(vec![input(&[2]), operator(RELU, &[0, 0], 1, vec![])]), Unsupported, "its form with 2 inputs");
    let odd = vec![(1, vector(&[1.0_f32; 3]))];
    refused(model(vec![input(&[1, 1, 1, 1]), convolution(0, 1, 2, odd)]), InvalidModel, "\"to t1\" (Convolution)");
}

#[test]
fn a_wrong_or_unsupported_parameter_is_refused() {
    let one = || vector(&[1.0_f32]);
    let filter = |common: Vec<_>| (0, Table([vec![(10, Number(1))], common].concat()));
    for (code, params, kind, words) in [
        (CONVOLUTION, vec![filter(vec![])], InvalidModel, "does not hold its weights"),
        (INNER_PRODUCT, vec![(0, Number(i32::MAX))], InvalidModel, "does not hold its weights"),
        (INNER_PRODUCT, vec![(0, Number(1)), (3, one()), (5, Number(2))], Unsupported, "a first axis other than 1"),
        (INNER_PRODUCT, vec![(0, Number(1)), (3, one()), (6, Number(1))], Unsupported, "transposed weights"),
        (DECONVOLUTION, vec![filter(vec![(15, vector(&[1]))]), (1, one())], InvalidModel, "output padding"),
        (DECONVOLUTION, vec![filter(vec![(15, vector(&[1, -1]))]), (1, one())], InvalidModel, "output padding"),
        (LAYER_NORM, vec![(0, vector(&[-1])), (2, one())], InvalidModel, "both a scale and a bias"),
        (POOLING, vec![(3, Number(1)), (4, Number(1)), (5, Number(-2))], InvalidModel, "a stride is -2"),
    ] {
        refused(model(vec![input(&[-1; 4]), operator(code, &[0], 1, params)]), kind, words);
    }
}

#[test]
fn declared_sizes_are_checked_before_anything_is_allocated() {
    let reading = |source| model(vec![source, operator(RELU, &[0], 1, vec![])]);
    refused(reading(constant(0, &[1 << 30], vector(&[1.0_f32]))), InvalidModel, "has 1 elements in the file");
    refused(reading(constant(0, &[1 << 30], Vector(1 << 30, vec![]))), InvalidModel, "truncated");
    refused(reading(constant(0, &[1 << 30; 2], vector(&[1.0_f32]))), Unsupported, "larger than the limit");
    refused(reading(input(&[1 << 30; 2])), Unsupported, "larger than the limit");
    refused(reading(input(&[1; MAX_RANK + 1])), Unsupported, "rank 17");

    let order = vector(&Vec::from_iter(0..1 << 20));
    refused(model(vec![input(&[2]), operator(PERMUTE, &[0], 1, vec![(0, order)])]), Unsupported, "rank 1048576");
    let fill = vec![integer(0, 1 << 30), constant(1, &[], vector(&[1.0_f32])), operator(FILL, &[0, 1], 2, vec![])];
    refused(model(fill), Unsupported, "would grow to");
}

#[test]
fn pointing_at_one_thing_many_times_does_not_multiply_it() {
    let many = file(vec![(3, Repeated(MAX_NODES + 1, input(&[2]).into())), (7, names(1))]);
    refused(many, Unsupported, "more nodes than the limit");
    refused(file(vec![(7, Repeated(1 << 10, text(&"x".repeat(1 << 20)).into()))]), Unsupported, "structure takes more");

    // Constants that each start one float further into the same external weights.
    let sliding = (0..8)
        .map(|at| operator(CONST, &[], at, vec![(0, vector(&[1 << 16])), (9, vector(&[4 * i64::from(at), 4 << 16]))]));
    let folder = tempfile::tempdir().unwrap();
    let joined = operator(CONCAT, &Vec::from_iter(0..8), 8, vec![]);
    std::fs::write(folder.path().join("net.mnn"), model(sliding.chain([joined]).collect())).unwrap();
    std::fs::write(folder.path().join("net.mnn.weight"), vec![0; 5 << 16]).unwrap();
    assert_refused(ModelSpec::file(folder.path()), InvalidModel, "the weights overlap");
}

#[test]
fn loops_are_bounded() {
    let looping = |steps: i32, body: Vec<Field>, result: i32| {
        let main = vec![input(&[2]), integer(1, steps), operator(WHILE, &[1, 1, 0], 2, vec![(1, text("body"))])];
        let ports = [(1, vector(&[0, 1, 2])), (2, vector(&[1, result]))];
        let body = Table([&[(0, text("body")), (3, names(4)), (4, List(body))], &ports[..]].concat());
        file(vec![(3, List(main)), (7, names(3)), (10, List(vec![body]))])
    };
    refused(looping(i32::MAX, vec![], 2), Unsupported, "more nodes than the limit");
    let unread = Table(vec![(0, vector(&[2])), (4, vector(&vec![3; 1 << 16])), (5, Number(RELU))]);
    refused(looping(100, vec![unread], 2), Unsupported, "more nodes than the limit");
    let itself = operator(WHILE, &[1, 1, 2], 3, vec![(1, text("body"))]);
    refused(looping(1, vec![itself], 3), Unsupported, "nest deeper than the limit");
}

#[test]
fn a_long_name_in_a_branch_counts_as_work() {
    let name = text(&"x".repeat(1 << 20));
    let body = Table(vec![(0, text("then")), (1, vector(&[0; 100])), (3, List(vec![name]))]);
    let main = vec![integer(0, 1), operator(IF, &[0], 1, vec![(0, text("then"))])];
    refused(
        file(vec![(3, List(main)), (7, names(2)), (10, List(vec![body]))]),
        Unsupported,
        "more nodes than the limit",
    );
}

/// Each of these models would process hundreds of gigabytes if an item cost its size at every use.
#[test]
fn a_long_name_or_a_wide_operator_costs_its_size_once() {
    let tensors = List(vec![text("t0"), text(&"x".repeat(1 << 22))]);
    let again = Table(vec![(0, vector(&[0])), (4, vector(&vec![1; 1 << 17])), (5, Number(RELU))]);
    let long = file(vec![(3, List(vec![input(&[2]), again])), (4, List(vec![text("t0")])), (7, tensors)]);

    let readers = (2..1 << 14).map(|output| operator(RELU, &[1], output, vec![]));
    let wide = [input(&[-1]), operator(CONCAT, &vec![0; 1 << 19], 1, vec![])].into_iter().chain(readers);
    for bytes in [long, model(wide.collect())] {
        let start = Instant::now();
        import(bytes).unwrap();
        assert!(start.elapsed() < Duration::from_secs(60));
    }
}
