//! Valid ncnn files, in the encodings, line endings and names that real ones have.

use std::fs;

use vkserve::{ModelSpec, Tensor};

use crate::build::*;

fn param_variants() -> Vec<Vec<u8>> {
    let utf16 = |bytes: fn(u16) -> [u8; 2]| format!("\u{feff}{PARAM}").encode_utf16().flat_map(bytes).collect();
    let renamed = |name: &[u8]| PARAM.split("conv").map(str::as_bytes).collect::<Vec<_>>().join(name);
    let texts = [
        PARAM.into(),
        PARAM.replace('\n', "\r\n"),
        PARAM.replace('\n', "\r\r\n"),
        PARAM.replace('\n', "\r"),
        PARAM.replace('\n', " \t\n\n  "),
        PARAM.replace(' ', "\t"),
        PARAM.replacen('\n', " ", 1),
        PARAM.trim_end().into(),
        format!("\u{feff}{PARAM}"),
        format!("\n\n{PARAM}\0"),
        PARAM.replace("3 3", "3 7"),
        PARAM.replace("-23310=1,2.500000e-01", "10=0.25,"),
        PARAM.replace("6=2", "6=2.0 -23330=4,3,1,1,1 31=7"),
    ];
    let numbers = [".00001", "+0.00001", "1E-5", "1.e-005", "0.00001f", "0.0000100000000000000000"];
    let texts = texts.into_iter().chain(numbers.map(|number| PARAM.replace("1.000000e-05", number)));
    let encodings =
        [utf16(u16::to_le_bytes), utf16(u16::to_be_bytes), renamed(b"\xbe\xed\xbb\xfd"), renamed("卷积".as_bytes())];
    texts.map(String::into_bytes).chain(encodings).collect()
}

#[test]
fn every_encoding_and_layout_of_a_param_gives_the_same_outputs_from_bytes_and_from_a_path() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.ncnn.param");
    fs::write(folder.path().join("model.ncnn.bin"), bin()).unwrap();
    for text in param_variants() {
        eprintln!("{:?}", String::from_utf8_lossy(&text));
        fs::write(&path, &text).unwrap();
        assert_works(ModelSpec::file(&path));
        assert_works(ModelSpec::ncnn(text, bin()));
    }
}

#[test]
fn a_model_is_found_by_its_folder_or_under_any_extension() {
    for (param, weights, given) in
        [("a.param", "a.bin", ""), ("A.PARAM", "A.BIN", "A.PARAM"), ("a.txt", "a.bin", "a.txt")]
    {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(param), PARAM).unwrap();
        fs::write(folder.path().join(weights), bin()).unwrap();
        assert_works(ModelSpec::file(folder.path().join(given)));
    }
}

#[test]
fn a_model_without_weights_needs_no_bin() {
    let folder = tempfile::tempdir().unwrap();
    let text = param("Input > x; ReLU x > y");
    fs::write(folder.path().join("relu.param"), &text).unwrap();
    let row = |values: [f32; 2]| Tensor::new([1, 2], values.to_vec()).unwrap();
    for spec in [ModelSpec::file(folder.path()), ModelSpec::bytes(text.clone()), ModelSpec::ncnn(text, [])] {
        assert_eq!(run(spec, &[row([-1.0, 2.0])]), [row([0.0, 2.0])]);
    }
}

#[test]
fn weights_may_start_as_another_kind_of_file_does() {
    let weights = *b"\x1f\x8b\x80\x3f";
    let outputs = run(ModelSpec::ncnn(param("MemoryData > y 0=1"), weights), &[]);
    assert_eq!(outputs[0].as_slice(), Ok(&[f32::from_le_bytes(weights)][..]));
}

#[test]
fn blob_names_in_a_legacy_encoding_load_unless_two_decode_alike() {
    let text = param("Input > x; ReLU x > @; ReLU @ > %; ReLU % > y").into_bytes();
    let with_names = |first: u8, second: u8| {
        let rename = |&byte: &u8| match byte {
            b'@' => first,
            b'%' => second,
            other => other,
        };
        ModelSpec::ncnn(Vec::from_iter(text.iter().map(rename)), [])
    };
    let row = |values: [f32; 2]| Tensor::new([1, 2], values.to_vec()).unwrap();
    assert_eq!(run(with_names(0xe9, b'e'), &[row([-1.0, 2.0])]), [row([0.0, 2.0])]);

    let error = with_model(cpu(), with_names(0xe9, 0xe8), |_| Ok(())).unwrap_err();
    assert!(error.to_string().contains("save the file as UTF-8"), "{error}");
}
