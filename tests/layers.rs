//! The layout of `src/`, read from the source: imports point one way, and each foreign layer stays in its place.

use std::path::Path;

/// A module imports only from those after it. docs/architecture.md says what each is for.
const LAYERS: &str = "main cli testing capi bench server hub protocol config engine actors registry residency scheduler telemetry vulkan cpu backend weights process \
                      format optimize plan options graph signature tensor stats device error charset letter_case collections";

/// These are built on the public API, on each other, and on the little in [`LENT`].
const FRONT_ENDS: [&str; 6] = ["capi", "bench", "server", "hub", "protocol", "config"];
/// The macros that make errors, the parsing of options, and the checks for an exit or a fork.
const LENT: [&str; 8] = ["telemetry", "stats", "error", "options", "process", "charset", "letter_case", "collections"];

/// What is written only under these paths.
const PLACES: [(&str, &[&str]); 14] = [
    ("ash::", &["vulkan/api/"]),
    ("gpu_allocator::", &["vulkan/api/"]),
    ("actix::", &["actors/"]),
    ("actix_rt::", &["actors/"]),
    ("dashmap::", &["engine/"]),
    ("rayon::", &["cpu/"]),
    ("libc::", &["process/"]),
    ("actix_web::", &["server/"]),
    ("tonic::", &["server/", "bench/", "protocol/"]),
    ("clap::", &["cli/"]),
    ("println!", &["cli/"]),
    ("eprintln!", &["cli/"]),
    // Cargo.toml denies `unsafe` wherever this lint is not allowed.
    ("unsafe_code", &["vulkan/api/", "process/", "capi/"]),
    // The engine's own threads use `log!`, which keeps quiet once the process is exiting.
    ("tracing::warn!", &["cli/", "server/", "bench/", "hub/"]),
];

/// Each Rust file's path under `src/`, and its text without comments.
fn sources() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let mut paths = vec![root.clone()];
    let mut sources = Vec::new();
    while let Some(path) = paths.pop() {
        if path.is_dir() {
            paths.extend(path.read_dir().unwrap().map(|entry| entry.unwrap().path()));
        } else if path.extension().is_some_and(|extension| extension == "rs") {
            let text = std::fs::read_to_string(&path).unwrap();
            assert!(text.starts_with("//!"), "{} does not open with its job", path.display());
            let code: Vec<_> = text.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            sources.push((path.strip_prefix(&root).unwrap().to_str().unwrap().replace('\\', "/"), code.join("\n")));
        }
    }
    sources
}

fn ends_word(letter: char) -> bool {
    !letter.is_alphanumeric() && letter != '_'
}

/// What follows each place where `start` begins a path or a word.
fn after<'a>(code: &'a str, start: &str) -> Vec<&'a str> {
    let begins = |at: usize| code[..at].chars().next_back().is_none_or(|last| ends_word(last) && last != ':');
    code.match_indices(start).filter(|found| begins(found.0)).map(|(at, _)| &code[at + start.len()..]).collect()
}

/// The first name of a path, or of each path in a `{group}`.
fn heads(path: &str) -> Vec<&str> {
    let mut depth = 0;
    let mut starts = vec![0];
    for (at, letter) in path.char_indices() {
        depth += i32::from(letter == '{') - i32::from(letter == '}');
        if depth <= 0 {
            break;
        } else if at == 0 || (depth == 1 && letter == ',') {
            starts.push(at + 1);
        }
    }
    let names = starts.into_iter().filter_map(|start| path[start..].trim_start().split(ends_word).next());
    names.filter(|name| !name.is_empty()).collect()
}

/// The names that a file takes from the root of the crate: modules, and public items.
fn imports<'a>(path: &str, code: &'a str) -> Vec<&'a str> {
    let to_root = "super::".repeat(path.trim_end_matches("/mod.rs").split('/').count());
    ["crate::", &to_root].into_iter().flat_map(|start| after(code, start)).flat_map(heads).collect()
}

#[test]
fn imports_are_found_however_they_are_spelt() {
    let code = "use crate::{Engine, plan::{Plan, Step}, cpu}; use super::sibling; super::super::actors::stopped();";
    assert_eq!(imports("graph/op.rs", code), ["Engine", "plan", "cpu", "actors"]);
    assert_eq!(imports("graph/mod.rs", "use super::engine::Model;"), ["engine"]);
}

#[test]
fn imports_point_one_way() {
    let sources = sources();
    let rank = |module: &str| LAYERS.split_whitespace().position(|layer| layer == module);
    let root = &sources.iter().find(|(path, _)| path == "lib.rs").unwrap().1;
    let exporter = |name: &str| {
        let exports = after(root, "pub use ").into_iter().filter_map(|rest| rest.split_once(';')?.0.split_once("::"));
        exports.filter(|(_, items)| heads(items).contains(&name)).map(|(module, _)| module).next()
    };
    let mut faults = Vec::new();
    for (path, code) in sources.iter().filter(|(path, _)| path != "lib.rs") {
        let module = path.split(['/', '.']).next().unwrap();
        let own = rank(module).unwrap_or_else(|| panic!("{module} has no place in LAYERS"));
        for name in imports(path, code) {
            if rank(name).or_else(|| rank(exporter(name)?)).is_some_and(|other| other < own) {
                faults.push(format!("{path} imports {name}, which is above it"));
            }
            let is_private = rank(name).is_some() && !FRONT_ENDS.contains(&name) && !LENT.contains(&name);
            if FRONT_ENDS.contains(&module) && is_private {
                faults.push(format!("{path} imports {name}, which is not public"));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}

#[test]
fn foreign_layers_printing_and_unsafe_code_stay_in_their_places() {
    let mut faults = Vec::new();
    for (path, code) in sources() {
        for (word, places) in PLACES {
            if !after(&code, word).is_empty() && !places.iter().any(|place| path.starts_with(place)) {
                faults.push(format!("{path} has {word}, which belongs in {places:?}"));
            }
        }
    }
    assert_eq!(faults, [""; 0]);
}
