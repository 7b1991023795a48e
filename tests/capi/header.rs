//! Checks the header against the library: its exports, its status codes and its option keys.

use std::collections::BTreeSet;
use std::ffi::{CStr, c_char};
use std::process::Command;

use test_macros::test_needing;

use crate::common::programs::{library, source, succeed};
use crate::linked_into_rust::{last_error, vks_set};

const HEADER: &str = include_str!("../../src/capi/vkserve.h");

unsafe extern "C" {
    safe fn vks_status_name(status: i32) -> *const c_char;
    safe fn vks_version() -> *const c_char;
    safe fn vks_options_new(options: &mut u64) -> i32;
    safe fn vks_picture_new(picture: &mut u64) -> i32;
    safe fn vks_request_new(request: &mut u64) -> i32;
    fn vks_spec_from_file(path: *const c_char, spec: &mut u64) -> i32;
}

#[test]
fn the_library_exports_what_the_header_declares_and_nothing_else() {
    let symbols = succeed(Command::new("nm").args(["--dynamic", "--defined-only"]).arg(library()));
    let exported: BTreeSet<_> = symbols.lines().filter_map(|line| line.rsplit(' ').next()).collect();
    let declarations =
        HEADER.lines().filter_map(|line| line.strip_prefix("vks_status ").or(line.strip_prefix("const char *")));
    let declared: BTreeSet<_> = declarations.filter_map(|line| line.split('(').next()).collect();
    assert_eq!(exported, declared);
}

#[test]
fn statuses_have_the_numbers_of_the_header() {
    // SAFETY: both functions give a C string that is never freed.
    let text = |text| unsafe { CStr::from_ptr(text) }.to_str().unwrap();
    let list = HEADER.lines().skip_while(|line| !line.contains("VKS_OK = 0")).take_while(|line| *line != "};");
    let declared: Vec<_> = list.map(|line| line.split([',', '/']).next().unwrap().trim()).collect();
    let names = (0..).map(|status| (status, text(vks_status_name(status)))).take_while(|name| name.1 != "unknown");
    assert_eq!(names.map(|(status, name)| format!("{name} = {status}")).collect::<Vec<_>>(), declared);
    assert_eq!(text(vks_version()), env!("CARGO_PKG_VERSION"));
}

#[test]
fn each_kind_of_handle_has_the_option_keys_of_the_header() {
    let [mut options, mut spec, mut picture, mut request] = [0; 4];
    // SAFETY: the path is a C string.
    let made = unsafe { vks_spec_from_file(c"".as_ptr(), &mut spec) };
    assert_eq!(
        [made, vks_options_new(&mut options), vks_picture_new(&mut picture), vks_request_new(&mut request)],
        [0; 4]
    );

    // A key is indented by three, and two spaces separate it from its meaning.
    let keys_in = |list: &'static str| -> BTreeSet<_> {
        let lines = list.lines().take_while(|line| !line.contains("*/")).filter_map(|line| line.strip_prefix(" *   "));
        lines
            .filter_map(|line| line.split("  ").next())
            .flat_map(|keys| keys.split(", "))
            .filter(|key| !key.is_empty())
            .collect()
    };
    let lists: Vec<_> = HEADER.split("Keys:\n").skip(1).map(keys_in).collect();
    assert_eq!(lists.len(), 4);
    for (handle, documented) in [options, spec, picture, request].into_iter().zip(lists) {
        // SAFETY: both are C strings.
        assert_ne!(unsafe { vks_set(handle, c"?".as_ptr(), c"".as_ptr()) }, 0);
        assert_eq!(last_error().split_once("it has ").unwrap().1.split(", ").collect::<BTreeSet<_>>(), documented);
    }
}

#[test_needing(cxx)]
fn the_header_is_also_cpp() {
    let flags = ["-std=c++11", "-pedantic", "-Wall", "-Wextra", "-Werror", "-fsyntax-only", "-x", "c++"];
    succeed(Command::new("c++").args(flags).arg(source("src/capi/vkserve.h")));
}
