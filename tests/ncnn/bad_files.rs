//! Each fault in a file gets an error that names it, and its line if it has one.

use std::fs;

use test_macros::test_needing;
use vkserve::ErrorKind::{InvalidInput, InvalidModel, NotFound, Unsupported};
use vkserve::{ErrorKind, ModelSpec, Tensor};

use crate::build::*;
use crate::common::fixtures::Fixture;

const POINTER: &str = "version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 1901612\n";

#[test]
fn a_fault_in_the_text_is_named_with_its_line() {
    for (good, bad, kind, words) in [
        ("7767517", "7767516", InvalidModel, "line 1: a .param starts with 7767517, not \"7767516\""),
        ("3 3", "3", InvalidModel, "line 2: expected the counts of layers and blobs"),
        ("3 3", "-3 3", InvalidModel, "line 2: expected the counts of layers and blobs"),
        ("3 3", "4 3", InvalidModel, "line 2 counts 4 layers, but the file ends after 3, at line 5"),
        ("3 3", "2000000000 3", InvalidModel, "line 2 counts 2000000000 layers"),
        ("3 3", "2 3", InvalidModel, "line 2 counts 2 layers, but the file has 3"),
        ("3 3", "3 2", InvalidModel, "line 2 counts 2 blobs, but the file has 3"),
        ("3 3", "3 2000000000", InvalidModel, "line 2 counts 2000000000 blobs"),
        ("1 1 x c", "1 2 x c", InvalidModel, "line 4: the layer has fewer blobs than it counts"),
        ("1 1 x c", "0 1 c x", InvalidModel, "line 4: expected a parameter such as 0=1, not \"x\""),
        ("1 1 x c", "1 1 z c", InvalidModel, "line 4: no earlier layer gives the blob \"z\""),
        ("1 1 x c", "1 1 x x", InvalidModel, "line 4: the blob \"x\" is given twice"),
        ("1 1 x c", "one 1 x c", InvalidModel, "line 4: expected the count of inputs, not \"one\""),
        ("1 1 x c", "2 1 x x c", InvalidModel, "line 4: layer \"conv\" (Convolution): it takes 1 input(s), not 2"),
        ("=1,2.5", "=2,2.5", InvalidModel, "line 4: \"-23310=2,2.500000e-01\": the list counts 2 numbers, but has 1"),
        ("1.000000e-05", "0,00001", InvalidModel, "line 5: layer \"mul\" (BinaryOp): parameter 2 must be one number"),
        ("1.000000e-05", "1.0.0", InvalidModel, "line 5: \"2=1.0.0\": \"1.0.0\" is not a number"),
        ("1.000000e-05", "\"1", InvalidModel, "line 5: the string of parameter 2 has no closing quote"),
        ("6=2", "6=2.5", InvalidModel, "parameter 6 must be a 32-bit integer, not 2.5"),
        ("6=2", "6=2 99=1", InvalidModel, "line 4: there is no parameter 99"),
        ("6=2", "6=2 3=0", InvalidModel, "parameter 3 must be 1 or more, not 0"),
        ("6=2", "6=2 1=3", InvalidModel, "its 2 weights (6=2) are no multiple of 9"),
        ("6=2", "6=2000000000", InvalidModel, "the .bin has 16 bytes, but 8000000004 are needed"),
        ("6=2", "6=2 25=1", Unsupported, "line 4: layer \"conv\" (Convolution): parameter 25 is not supported"),
        ("6=2", "6=2 8=2", InvalidModel, "the .bin has 16 bytes, but 20 are needed"),
        ("9=2", "9=7", Unsupported, "activation 7 is not supported"),
        ("Input ", "pnnx.Input", Unsupported, "line 3: this is pnnx's own format; give the .ncnn.param"),
    ] {
        for newline in ["\n", "\r\n", "\r"] {
            assert_refused(ModelSpec::ncnn(PARAM.replacen(good, bad, 1).replace('\n', newline), bin()), kind, words);
        }
    }
}

#[test]
fn a_file_that_is_cut_short_is_refused() {
    // A truncation among the last layer's parameters cannot be detected.
    for length in 0..PARAM.rfind(" y ").unwrap() + 2 {
        let words = if length == 0 { "the file is empty" } else { "line " };
        assert_refused(ModelSpec::ncnn(&PARAM[..length], bin()), InvalidModel, words);
    }
    for length in 1..bin().len() {
        let words = format!("line 4: layer \"conv\" (Convolution): the .bin has {length} bytes, but");
        assert_refused(ModelSpec::ncnn(PARAM, bin()[..length].to_vec()), InvalidModel, &words);
    }
}

#[test]
fn weights_that_do_not_belong_are_named() {
    let int8 = [&0x000D_4B38_u32.to_le_bytes()[..], &[0; 8]].concat();
    for (weights, kind, words) in [
        ([bin(), vec![0; 4]].concat(), InvalidModel, "the .bin has 4 of its 20 bytes left over"),
        (Vec::new(), InvalidModel, "the .bin: the file is empty"),
        (POINTER.into(), InvalidModel, "the .bin: the file is a Git LFS pointer"),
        (format!("<!DOCTYPE html>{:9000}", "").into(), InvalidModel, "the .bin: the file is an HTML page"),
        (int8, InvalidModel, "its weights are int8, but it has no scales"),
    ] {
        assert_refused(ModelSpec::ncnn(PARAM, weights), kind, words);
    }
}

#[test]
fn the_wrong_file_is_named_for_what_it_is() {
    assert_refused(ModelSpec::ncnn(POINTER, bin()), InvalidModel, "Git LFS pointer");
    assert_refused(ModelSpec::ncnn(bin(), PARAM), InvalidModel, "line 1: a .param starts with 7767517");
    assert_refused(ModelSpec::bytes(7_767_517_u32.to_le_bytes()), Unsupported, "this is a binary .param");
    assert_refused(ModelSpec::bytes(PARAM), InvalidModel, "give both to ModelSpec::ncnn");

    let folder = tempfile::tempdir().unwrap();
    let param = folder.path().join("model.param");
    let weights = folder.path().join("model.bin");
    fs::write(&param, PARAM).unwrap();
    assert_refused(ModelSpec::file(&param), NotFound, "model.bin: no such file");
    fs::write(&weights, POINTER).unwrap();
    assert_refused(ModelSpec::file(&param), InvalidModel, "model.bin: the file is a Git LFS pointer");
    assert_refused(ModelSpec::file(&weights), InvalidInput, "these are the weights of an ncnn model");
}

#[test]
fn all_unknown_layers_are_listed_at_once() {
    let layers = "Input > x; YoloV5Focus x > a; ReLU a > b; Quantize b > c; YoloV5Focus c > d; DetectionOutput d > y";
    assert_refused(spec(layers, 0), Unsupported, "unsupported layers: DetectionOutput, Quantize (int8), YoloV5Focus;");
}

#[test]
fn a_layer_that_cannot_be_run_says_why() {
    for (layer, kind, words) in [
        ("Softmax x > y 0=1", Unsupported, "convert the model again"),
        ("SDPA x x x > y 7=1", Unsupported, "a key-value cache (7=1)"),
        ("Permute x > y 0=6", InvalidModel, "there is no order 6 of 3 dimensions"),
        ("Slice x > y z -23300=2,1,9", InvalidModel, "1..10 is no part of axis 0"),
        ("Reshape x > y 0=5", InvalidModel, "line 5: layer \"y\" (Reshape): "),
        ("Reshape x > y 6=\"*(0w)\"", Unsupported, "the function \"*\" is not supported, or lacks an argument"),
        ("Reshape x > y 6=\"1w\"", InvalidModel, "expression \"1w\": it takes 2 input(s) or more, not 1"),
        ("Tile x > y -23302=3,2000000,2000,9", Unsupported, "larger than the limit"),
        ("MemoryData > y 0=2000000000 1=2000000000", Unsupported, "larger than the limit"),
    ] {
        assert_refused(spec(&format!("MemoryData > m 0=24; Reshape m > x 0=4 1=3 2=2; {layer}"), 24), kind, words);
    }
}

#[test]
fn a_token_out_of_range_fails_its_request_alone() {
    let ids = |id: i32| [Tensor::new([1, 1], vec![id]).unwrap()];
    let outcomes = with_model(cpu(), spec("Input > x; Embed x > y 0=2 1=3 3=6", 7), |model| {
        Ok([3, 2].map(|id| infer(model, &ids(id)).map(drop).map_err(|error| error.kind())))
    });
    assert_eq!(outcomes.unwrap(), [Err(InvalidInput), Ok(())]);
}

/// Gives one parameter of a single-layer case at a time a value that no converter would write.
#[test_needing(fixtures)]
fn no_parameter_causes_a_panic() {
    mutate_parameters(10);
}

#[test_needing(fixtures, full)]
fn no_parameter_causes_a_panic_in_many_more_rounds() {
    mutate_parameters(200);
}

fn mutate_parameters(rounds: usize) {
    const ODD: [&str; 9] = ["0", "-1", "1", "7", "-233", "65536", "2147483647", "-2147483648", "nan"];
    let cases = crate::layers::cases();
    let mut random = fastrand::Rng::with_seed(3);
    for case in cases {
        let path = Fixture::at(&case).model();
        let text = fs::read_to_string(&path).unwrap();
        let weights = fs::read(path.with_extension("bin")).unwrap();
        for _ in 0..rounds {
            let mut words: Vec<_> = text.trim_end().split_inclusive(['=', ',', ' ', '\n']).map(str::to_owned).collect();
            let numbers: Vec<_> = (1..words.len()).filter(|&index| words[index - 1].ends_with(['=', ','])).collect();
            let word = &mut words[numbers[random.usize(..numbers.len())]];
            let end = word.trim_end_matches(['=', ',', ' ', '\n']).len();
            word.replace_range(..end, ODD[random.usize(..ODD.len())]);
            let extra = format!(" {}={}", random.u8(..30), ODD[random.usize(..ODD.len())]);
            let changed = if random.bool() { words.concat() } else { text.trim_end().to_owned() + &extra };
            let outcome = with_model(cpu(), ModelSpec::ncnn(changed.clone(), weights.clone()), |_| Ok(()));
            let kind = outcome.as_ref().err().map(|error| error.kind());
            let is_clean = matches!(kind, None | Some(InvalidModel | Unsupported | ErrorKind::OutOfMemory));
            assert!(is_clean, "{outcome:?} for\n{changed}");
        }
    }
}
