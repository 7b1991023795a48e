//! Attributes that stand in for `#[test]`, and add `#[ignore = "reason"]` when a resource of the test is absent.
//!
//! Rust's test runner cannot skip a test at run time, so the decision is made while the test is compiled. Only the test
//! binaries are compiled again when the list of resources changes. `resources.rs` has the names.

mod resources;

use proc_macro::{Delimiter, TokenStream, TokenTree};

/// Declares a test that needs resources, as in `#[test_needing(vulkan, fixtures)]`.
#[proc_macro_attribute]
pub fn test_needing(needs: TokenStream, function: TokenStream) -> TokenStream {
    let mut output = parse(&test_attributes(&words(&needs.to_string())));
    output.extend(function);
    output
}

/// Declares one test for each of several devices. Resources that all of them need follow a semicolon.
///
/// `#[test_on(cpu, vulkan; fixtures)] fn answers(rig: Rig)` gives the tests `answers::cpu` and `answers::vulkan`, which
/// call `answers(Rig::cpu())` and `answers(Rig::vulkan())`.
#[proc_macro_attribute]
pub fn test_on(arguments: TokenStream, mut function: TokenStream) -> TokenStream {
    let arguments = arguments.to_string();
    let (devices, shared_needs) = arguments.split_once(';').unwrap_or((&arguments, ""));
    let (name, device_type) = name_and_parameter_type(function.clone());

    let mut tests = String::new();
    for device in words(devices) {
        let mut needs = words(shared_needs);
        match device {
            "cpu" | "scripted" => needs.retain(|&need| need != "gpu_or_full"),
            "vulkan" | "portable_f32" | "portable_f16" => needs.push("vulkan"),
            "matrix_f16" => needs.extend(["vulkan", "matrix"]),
            "hopper_f32" | "hopper_f16" => needs.extend(["vulkan", "hopper"]),
            _ => panic!("there is no test device named `{device}`"),
        }
        tests += &test_attributes(&needs);
        tests += &format!("fn {device}() {{ super::{name}(super::{device_type}::{device}()) }}");
    }
    function.extend(parse(&format!("mod {name} {{ {tests} }}")));
    function
}

fn test_attributes(needs: &[&str]) -> String {
    // Cargo compiles a crate again when a variable that it reads with `option_env!` changes.
    let dependency = r#"const _: Option<&str> = option_env!("VKSERVE_RESOURCES");"#;
    match resources::reason_to_ignore(needs) {
        Some(reason) => format!("{dependency} #[test] #[ignore = {reason:?}]"),
        None => format!("{dependency} #[test]"),
    }
}

fn name_and_parameter_type(function: TokenStream) -> (String, String) {
    let mut signature = function.into_iter().skip_while(|token| token.to_string() != "fn").skip(1);
    let name = signature.next().expect("`test_on` goes on a function");
    let parameter = match signature.next() {
        Some(TokenTree::Group(group)) if group.delimiter() == Delimiter::Parenthesis => group.stream(),
        _ => panic!("a test cannot be generic"),
    };
    let parameter_type = parameter.into_iter().last().expect("the test takes its device as a parameter");
    (name.to_string(), parameter_type.to_string())
}

fn words(list: &str) -> Vec<&str> {
    list.split(',').map(str::trim).filter(|word| !word.is_empty()).collect()
}

fn parse(code: &str) -> TokenStream {
    code.parse().unwrap()
}
