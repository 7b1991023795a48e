//! `vkserve run`, with files that npyz writes and reads.

use std::fs;
use std::io::Cursor;
use std::process::Command;

use npyz::{Order, WriteOptions, WriterBuilder};
use serde_json::{Value, from_value};

use crate::common;
use crate::shell::{Shell, demo_file, row};

const RUN: &str = "run wine.onnx --device cpu --input x=x.npy";

/// One field of all 12 of the demo's wines, row after row.
fn wines(field: &str) -> Vec<f32> {
    let manifest: Value = serde_json::from_slice(&fs::read(demo_file("wine.json")).unwrap()).unwrap();
    let samples = manifest["samples"].as_array().unwrap().iter();
    samples.flat_map(|sample| from_value::<Vec<f32>>(sample[field].clone()).unwrap()).collect()
}

fn save<T: npyz::Serialize>(
    shell: &Shell,
    descr: &str,
    order: Order,
    shape: &[u64],
    values: impl IntoIterator<Item = T>,
) {
    let options = WriteOptions::new().dtype(npyz::DType::Plain(descr.parse().unwrap())).order(order).shape(shape);
    let mut writer = options.writer(fs::File::create(shell.path("x.npy")).unwrap()).begin_nd().unwrap();
    writer.extend(values).unwrap();
    writer.finish().unwrap();
}

fn shell_with_wines() -> Shell {
    let shell = Shell::new();
    save(&shell, "<f4", Order::C, &[12, 13], wines("input"));
    shell
}

#[track_caller]
fn check_answers(archive: std::io::Result<Vec<u8>>) {
    let mut archive = zip::ZipArchive::new(Cursor::new(archive.unwrap())).unwrap();
    assert_eq!(archive.len(), 1);
    let array = npyz::NpyFile::new(archive.by_name("probabilities.npy").unwrap()).unwrap();
    assert_eq!(array.shape(), [12, 3]);
    assert!(common::relative_error(&array.into_vec().unwrap(), &wines("reference")) < 1e-4);
}

#[test]
fn outputs_go_to_an_archive_and_where_they_ran_to_stderr() {
    let shell = shell_with_wines();
    let (stdout, stderr) = shell.exits(0, &format!("{RUN} --output y.npz"));
    assert!(stdout.is_empty() && stderr.starts_with("ran on cpu, f32\n"), "{stdout}{stderr}");
    check_answers(fs::read(shell.path("y.npz")));
}

#[test]
fn an_inner_value_can_be_extracted() {
    let shell = shell_with_wines();
    let text = shell.succeeds(&format!("{RUN} --extract div"));
    assert!(row(&text, "div")[1] == "f32[12,13]" && !text.contains("probabilities"), "{text}");
    let report = shell.json("inspect wine.onnx --device cpu --extract sub --json");
    assert_eq!((&report["outputs"][0]["name"], &report["operators"]), (&"sub".into(), &serde_json::json!({"Sub": 1})));
    shell.fails(&format!("{RUN} --extract nothing"), "the model has no value \"nothing\"");
}

#[test]
fn without_a_file_there_is_a_summary() {
    let text = shell_with_wines().succeeds(RUN);
    let row = row(&text, "probabilities");
    assert_eq!((row[1], row[3], row[5]), ("f32[12,3]", "0.3333", "0"));
    assert!((row[6].parse::<f32>().unwrap() - wines("reference")[0]).abs() < 2e-4, "{text}");
}

#[test]
fn big_endian_doubles_in_fortran_order_give_the_same_answers() {
    let shell = Shell::new();
    let input = wines("input");
    save(&shell, ">f8", Order::Fortran, &[12, 13], (0..12 * 13).map(|at| f64::from(input[at % 12 * 13 + at / 12])));
    shell.succeeds(&format!("{RUN} --output y.npz"));
    check_answers(fs::read(shell.path("y.npz")));
}

#[test]
fn a_bad_input_is_named_and_leaves_the_output_alone() {
    let shell = shell_with_wines();
    fs::write(shell.path("y.npz"), "earlier").unwrap();
    let fails = |inputs, cause| shell.fails(&format!("run wine.onnx --device cpu --output y.npz {inputs}"), cause);
    fails("", "input \"x\" is missing");
    fails("--input y=x.npy", "no input \"y\"; it has [\"x\"]");
    fails("--input x=x.npy --input x=x.npy", "given twice");
    fails("--input x=missing.npy", "input \"x\", missing.npy");
    fails("--input x=wine.onnx", "not an .npy file");
    save(&shell, "<f4", Order::C, &[13], [0_f32; 13]);
    fails("--input x=x.npy", "has shape [13]; the model expects [N,13]");
    save(&shell, "<i8", Order::C, &[1, 13], [0_i64; 13]);
    fails("--input x=x.npy", "use .astype(\"float32\")");
    assert_eq!(fs::read(shell.path("y.npz")).unwrap(), b"earlier");
}

#[test]
fn an_output_that_cannot_be_written_is_an_error() {
    let shell = shell_with_wines();
    shell.fails(&format!("{RUN} --output missing/y.npz"), "cannot write missing/y.npz");
    shell.fails(&format!("{RUN} --output ."), "cannot write .");
}

#[cfg(unix)]
#[test]
fn an_output_replaces_a_file_whole_and_goes_through_links_and_pipes() {
    use std::os::unix::fs::{FileTypeExt, symlink};

    let shell = shell_with_wines();
    fs::write(shell.path("target.npz"), "earlier").unwrap();
    let reader = fs::File::open(shell.path("target.npz")).unwrap();
    symlink("target.npz", shell.path("link.npz")).unwrap();
    shell.succeeds(&format!("{RUN} --output link.npz"));
    check_answers(fs::read(shell.path("target.npz")));
    assert_eq!(std::io::read_to_string(reader).unwrap(), "earlier");

    let pipe = shell.path("pipe");
    assert!(Command::new("mkfifo").arg(&pipe).status().unwrap().success());
    let reader = std::thread::spawn(move || fs::read(pipe));
    shell.succeeds(&format!("{RUN} --output pipe"));
    assert!(fs::metadata(shell.path("pipe")).unwrap().file_type().is_fifo());
    check_answers(reader.join().unwrap());
}
