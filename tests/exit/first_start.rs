//! Exits from another thread than the main one, while a driver is registering exit handlers of its own.

use std::ffi::{CStr, CString, c_int, c_void};
use std::process::Command;
use std::time::Duration;
use std::{mem, ptr, thread};

use crate::child::Backend;
use crate::common::programs::{Compiled, compile, expect, library};
use crate::exits::{imitate_a_drivers_teardown, keep_busy, load_and_run};
use crate::series::{forget_shaders, run_series};

const STATUS: i32 = 7;
/// Real drivers register most of their handlers within this time of the first start.
const EARLY_MICROSECONDS: u64 = 40_000;
const INTERRUPTIONS: usize = 20;

pub fn exit_early(backend: &Backend, runs: usize) {
    run_series("Rust, early in its first start,", backend, runs, |run| {
        let mut child = backend.child(&format!("early {run}"));
        // The layer takes longer to load than the time that is tested.
        child.env_remove("VKSERVE_VALIDATE");
        forget_shaders(&mut child);
        expect(&mut child, STATUS)
    });
}

pub fn play_early_exit(run: u64, backend: &Backend) {
    let rig = backend.rig();
    imitate_a_drivers_teardown(&rig.diagnostics);
    keep_busy(move |round| load_and_run(&rig.builder().start()?, round));
    let delay = Duration::from_micros(fastrand::Rng::with_seed(run).u64(..EARLY_MICROSECONDS));
    let exit = thread::spawn(move || {
        thread::sleep(delay);
        std::process::exit(STATUS)
    });
    _ = exit.join();
}

/// `hosts/driver.c`, with a manifest for the Vulkan loader.
struct StandInDriver {
    library: Compiled,
    manifest: tempfile::NamedTempFile,
}

impl StandInDriver {
    fn new() -> Self {
        let library = compile("tests/exit/hosts/driver.c", &["-shared", "-fPIC", "-Wl,-z,nodelete"]);
        let manifest = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        let driver = serde_json::json!({"library_path": library.path, "api_version": "1.3.0"});
        serde_json::to_writer(&manifest, &serde_json::json!({"file_format_version": "1.0.0", "ICD": driver})).unwrap();
        Self { library, manifest }
    }

    /// Has the loader of `host` open this driver beside the real ones.
    fn add_to<'a>(&self, host: &'a mut Command) -> &'a mut Command {
        // The loader ignores additions where a variable names all the drivers.
        let Some(drivers) = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].into_iter().find_map(std::env::var_os) else {
            return host.env("VK_ADD_DRIVER_FILES", self.manifest.path());
        };
        let all = std::env::split_paths(&drivers).chain([self.manifest.path().to_owned()]);
        host.env("VK_DRIVER_FILES", std::env::join_paths(all).unwrap())
    }

    /// Runs `host`, which gets SIGINT from the driver's constructor.
    fn interrupt(&self, host: &mut Command) -> Result<String, String> {
        expect(self.add_to(host).env("INTERRUPT_THE_HOST", "1"), STATUS)
    }
}

pub fn interrupt_rust(backend: &Backend) {
    let driver = StandInDriver::new();
    for call in ["start", "adapters"] {
        run_series(&format!("Rust, interrupted in `{call}`,"), backend, INTERRUPTIONS, |_| {
            driver.interrupt(&mut backend.child(&format!("interrupted {call}")))
        });
    }
}

pub fn interrupt_c(backend: &Backend) {
    let driver = StandInDriver::new();
    let library = library();
    // A program imports `exit` through a slot that is bound lazily, or is read-only, or belongs to no stub.
    let linkings: [&[&str]; 4] =
        [&["-Wl,-z,lazy"], &["-Wl,-z,relro,-z,now"], &["-fno-plt"], &["-fno-pie", "-no-pie", "-Wl,-z,norelro"]];
    for linking in linkings {
        let host = compile("tests/exit/hosts/host.c", &[linking, &["-ldl", "-lm"]].concat());
        run_series(&format!("C, linked with {linking:?} and interrupted,"), backend, INTERRUPTIONS, |_| {
            driver.interrupt(Command::new(&host.path).arg(&library).args([backend.name(), "no model", "interrupted"]))
        });
    }
}

pub fn play_interrupted(call: &str, backend: &Backend) {
    // SAFETY: a zeroed set is valid, and the process has no other thread yet.
    let ctrl_c = unsafe {
        let mut signals = mem::zeroed();
        libc::sigaddset(&mut signals, libc::SIGINT);
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, ptr::null_mut());
        signals
    };
    let handler = thread::spawn(move || {
        // SAFETY: both pointers are valid for the call.
        unsafe { libc::sigwait(&ctrl_c, &mut 0) };
        std::process::exit(STATUS)
    });
    // Either call may succeed or be stopped by the exit.
    let _engine = (call == "start").then(|| backend.rig().builder().start());
    let _adapters = (call == "adapters").then(vkserve::adapters);
    _ = handler.join();
}

pub fn exit_after_a_late_handler(backend: &Backend) {
    let driver = StandInDriver::new();
    let mut child = backend.child(&format!("late {}", driver.library.path.display()));
    expect(driver.add_to(&mut child), STATUS).unwrap();
}

pub fn play_late_handler(driver: &str, backend: &Backend) {
    let _engine = backend.rig().start();
    let path = CString::new(driver).unwrap();
    // SAFETY: it is a C string, and nothing is loaded.
    let driver = unsafe { libc::dlopen(path.as_ptr(), libc::RTLD_LAZY | libc::RTLD_NOLOAD) };
    assert!(!driver.is_null(), "the loader did not open the driver");
    let find = |library, name: &CStr| {
        // SAFETY: the handle is open, and `name` is a C string.
        ptr::NonNull::new(unsafe { libc::dlsym(library, name.as_ptr()) }).unwrap().as_ptr()
    };
    // SAFETY: the function has this signature.
    let register = unsafe { mem::transmute::<*mut c_void, extern "C" fn()>(find(driver, c"register_late_handler")) };
    // SAFETY: the function has this signature.
    let exit = unsafe { mem::transmute::<*mut c_void, extern "C" fn(c_int)>(find(libc::RTLD_DEFAULT, c"exit")) };
    register();
    _ = thread::spawn(move || exit(STATUS)).join();
}
