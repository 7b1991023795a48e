//! The layout of `src/`, read from the source: imports point one way, and each foreign layer stays in its place.

use std::collections::BTreeSet;
use std::path::Path;

/// A module imports only from those after it. docs/architecture.md says what each is for.
const LAYERS: &str = "main cli testing capi bench server hub protocol config tasks engine actors registry residency scheduler telemetry vulkan cpu backend weights process \
                      format optimize plan options graph signature tensor stats device error charset letter_case collections";

/// These are built on the public API, on each other, and on the little in [`SHARED_WITH_FRONT_ENDS`].
const FRONT_ENDS: [&str; 6] = ["capi", "bench", "server", "hub", "protocol", "config"];
/// The macros that make errors, the parsing of options, and the checks for an exit or a fork.
const SHARED_WITH_FRONT_ENDS: [&str; 8] =
    ["telemetry", "stats", "error", "options", "process", "charset", "letter_case", "collections"];

/// The only folders whose files may import each other in a cycle. In `graph`, an `If` operator holds graphs. In `process`,
/// the exit hook registers itself again from the handlers that it installs.
const WITH_CYCLES: [&str; 2] = ["graph", "process"];
/// In these folders no file imports from the `mod.rs` above it, which could hide a cycle.
const WITHOUT_PARENT_IMPORTS: &str = "capi bench server hub protocol engine actors registry residency scheduler \
                                      telemetry vulkan cpu weights optimize options stats collections";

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
    ("unsafe_code", &["vulkan/api/", "process/", "capi/", "cpu/vnni.rs"]),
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

/// The imports between the entries of `folder`, as pairs of the importer and what it imports.
fn sibling_imports<'a>(folder: &str, sources: &'a [(String, String)]) -> BTreeSet<(&'a str, &'a str)> {
    let mut edges = BTreeSet::new();
    for (path, code) in sources {
        let Some(inner) = path.strip_prefix(&format!("{folder}/")).filter(|inner| *inner != "mod.rs") else { continue };
        let importer = inner.split(['/', '.']).next().unwrap();
        let relative = "super::".repeat(inner.trim_end_matches("/mod.rs").split('/').count());
        let absolute = format!("crate::{}::", folder.replace('/', "::"));
        let code = code.split("#[cfg(test)]").next().unwrap();
        let imported = [relative, absolute].into_iter().flat_map(|start| after(code, &start)).flat_map(heads);
        edges.extend(imported.filter(|name| ![importer, "super"].contains(name)).map(|name| (importer, name)));
    }
    edges
}

/// The imports that are left once those that cannot be part of a cycle have been removed.
fn in_cycles<'a>(mut edges: BTreeSet<(&'a str, &'a str)>) -> BTreeSet<(&'a str, &'a str)> {
    loop {
        let importers = BTreeSet::from_iter(edges.iter().map(|&(importer, _)| importer));
        let before = edges.len();
        edges.retain(|(_, imported)| importers.contains(imported));
        if edges.len() == before {
            return edges;
        }
    }
}

#[test]
fn a_cycle_between_siblings_is_found() {
    let files = [("f/a.rs", "use super::{b::B, c};"), ("f/b/x.rs", "use crate::f::a::A;"), ("f/c.rs", "use super::d;")];
    let sources = files.map(|(path, code)| (path.to_owned(), code.to_owned()));
    assert_eq!(Vec::from_iter(in_cycles(sibling_imports("f", &sources))), [("a", "b"), ("b", "a")]);
}

#[test]
fn files_of_one_folder_import_each_other_one_way() {
    let sources = sources();
    let folders = BTreeSet::from_iter(sources.iter().filter_map(|(path, _)| path.strip_suffix("/mod.rs")));
    let mut faults = Vec::new();
    for folder in folders.into_iter().filter(|folder| !WITH_CYCLES.contains(folder)) {
        let forbids_parent = WITHOUT_PARENT_IMPORTS.split(' ').any(|top| folder.split('/').next() == Some(top));
        let edges = sibling_imports(folder, &sources);
        for (importer, name) in &edges {
            let is_sibling = |(path, _): &(String, String)| {
                [".rs", "/mod.rs"].iter().any(|end| *path == format!("{folder}/{name}{end}"))
            };
            if forbids_parent && !sources.iter().any(is_sibling) {
                faults.push(format!("{folder}/{importer} imports {name} from its parent"));
            }
        }
        faults.extend(in_cycles(edges).iter().map(|(from, to)| format!("{folder}/{from} imports {to}, in a cycle")));
    }
    assert_eq!(faults, [""; 0]);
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
            let is_private =
                rank(name).is_some() && !FRONT_ENDS.contains(&name) && !SHARED_WITH_FRONT_ENDS.contains(&name);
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
