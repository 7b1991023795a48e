//! The resources that a test can need, and the reason to show when one is absent.
//!
//! `tests/run` looks for the resources with `find.rs`, and lists those that it found in `VKSERVE_RESOURCES`, as in
//! `vulkan,fixtures`. Without that variable, none counts as present.

/// `tests/run` knows these words, and does not count them as a missing resource.
const LEFT_TO_FULL: &str = "left to tests/run --full";

/// The name of each resource, and the reason to ignore a test without it. The first reason that applies is shown.
const RESOURCES: &[(&str, &str)] = &[
    ("full", LEFT_TO_FULL),
    ("vulkan", "needs a Vulkan device"),
    // A hardware GPU, or a full run, which has the time to wait for a software driver.
    ("gpu_or_full", LEFT_TO_FULL),
    ("matrix", "needs a Vulkan device with the matrix tier"),
    ("gpu", "needs a hardware GPU"),
    // `tests/run` knows these words too. No software can stand in for this card.
    ("hopper", "needs an H100 or H200"),
    ("data", "needs the outside test data in VKSERVE_DATA"),
    ("fixtures", "needs the generated fixtures"),
    ("paddle_fixtures", "needs the fixtures that Paddle generates"),
    ("python", "needs python3 with numpy and huggingface_hub"),
    ("cxx", "needs a C++ compiler"),
    ("ptxas", "needs NVIDIA's assembler, ptxas"),
    ("valgrind", "needs valgrind"),
    ("vendor_compilers", "needs glslang and Mesa's compilers for other vendors' GPUs"),
];

/// The reason to ignore a test that `needs` these resources, or `None` if it can run.
pub fn reason_to_ignore(needs: &[&str]) -> Option<String> {
    let listed = std::env::var("VKSERVE_RESOURCES").ok();
    let present: Vec<&str> = listed.as_deref().unwrap_or_default().split_terminator(',').collect();
    for name in needs.iter().chain(&present) {
        assert!(RESOURCES.iter().any(|(known, _)| known == name), "there is no test resource named `{name}`");
    }
    let &(_, reason) = RESOURCES.iter().find(|(name, _)| needs.contains(name) && !present.contains(name))?;
    if listed.is_none() && reason != LEFT_TO_FULL {
        return Some(format!("{reason} (use tests/run)"));
    }
    Some(reason.to_owned())
}
