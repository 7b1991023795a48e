//! A thread other than the main one exits the process while a driver is registering exit handlers of its own.

use std::ffi::{CStr, CString, c_int, c_void};
use std::process::Command;
use std::time::Duration;
use std::{mem, ptr, thread};

use crate::child::Backend;
use crate::common::programs::{Compiled, compile, expect, library};
use crate::repeat::{disable_shader_cache, repeat_exits};
use crate::workload::{keep_busy, load_and_run, register_fake_driver_teardown};

const STATUS: i32 = 7;
/// Real drivers register most of their handlers within this time of the first start.
const EARLY_MICROSECONDS: u64 = 40_000;
const INTERRUPTIONS: usize = 20;

pub fn exit_early(backend: &Backend, runs: usize) {
    repeat_exits("Rust, early in its first start,", backend, runs, |run| {
        let mut child = backend.child(&format!("early {run}"));
        // The layer takes longer to load than the time that is tested.
        child.env_remove("VKSERVE_VALIDATE");
        disable_shader_cache(&mut child);
        expect(&mut child, STATUS)
    });
}

pub fn early_exit_child(run: u64, backend: &Backend) {
    let rig = backend.rig();
    register_fake_driver_teardown(&rig.diagnostics);
    keep_busy(move |round| load_and_run(&rig.builder().start()?, round));
    let delay = Duration::from_micros(fastrand::Rng::with_seed(run).u64(..EARLY_MICROSECONDS));
    let exit = thread::spawn(move || {
        thread::sleep(delay);
        std::process::exit(STATUS)
    });
    _ = exit.join();
}

/// `applications/driver.c`, with a manifest for the Vulkan loader.
struct FakeDriver {
    library: Compiled,
    manifest: tempfile::NamedTempFile,
}

impl FakeDriver {
    fn new() -> Self {
        let library = compile("tests/exit/applications/driver.c", &["-shared", "-fPIC", "-Wl,-z,nodelete"]);
        let manifest = tempfile::Builder::new().suffix(".json").tempfile().unwrap();
        let driver = serde_json::json!({"library_path": library.path, "api_version": "1.3.0"});
        serde_json::to_writer(&manifest, &serde_json::json!({"file_format_version": "1.0.0", "ICD": driver})).unwrap();
        Self { library, manifest }
    }

    /// Makes the Vulkan loader of `application` open this driver beside the real ones.
    fn add_to<'a>(&self, application: &'a mut Command) -> &'a mut Command {
        // The loader ignores additions where a variable names all the drivers.
        let Some(drivers) = ["VK_DRIVER_FILES", "VK_ICD_FILENAMES"].into_iter().find_map(std::env::var_os) else {
            return application.env("VK_ADD_DRIVER_FILES", self.manifest.path());
        };
        let all = std::env::split_paths(&drivers).chain([self.manifest.path().to_owned()]);
        application.env("VK_DRIVER_FILES", std::env::join_paths(all).unwrap())
    }

    /// Runs `application`, which gets SIGINT from the driver's constructor.
    fn interrupt(&self, application: &mut Command) -> Result<String, String> {
        expect(self.add_to(application).env("INTERRUPT_THE_APPLICATION", "1"), STATUS)
    }
}

pub fn interrupt_rust(backend: &Backend) {
    let driver = FakeDriver::new();
    for call in ["start", "adapters"] {
        repeat_exits(&format!("Rust, interrupted in `{call}`,"), backend, INTERRUPTIONS, |_| {
            driver.interrupt(&mut backend.child(&format!("interrupted {call}")))
        });
    }
}

pub fn interrupt_c(backend: &Backend) {
    let driver = FakeDriver::new();
    let library = library();
    // A program imports `exit` through a slot that is bound lazily, or is read-only, or belongs to no stub.
    let linkings: [&[&str]; 4] =
        [&["-Wl,-z,lazy"], &["-Wl,-z,relro,-z,now"], &["-fno-plt"], &["-fno-pie", "-no-pie", "-Wl,-z,norelro"]];
    for linking in linkings {
        let application = compile("tests/exit/applications/application.c", &[linking, &["-ldl", "-lm"]].concat());
        repeat_exits(&format!("C, linked with {linking:?} and interrupted,"), backend, INTERRUPTIONS, |_| {
            driver.interrupt(Command::new(&application.path).arg(&library).args([
                backend.name(),
                "no model",
                "interrupted",
            ]))
        });
    }
}

pub fn interrupted_child(call: &str, backend: &Backend) {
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
    let driver = FakeDriver::new();
    let mut child = backend.child(&format!("late {}", driver.library.path.display()));
    expect(driver.add_to(&mut child), STATUS).unwrap();
}

pub fn late_handler_child(driver: &str, backend: &Backend) {
    let _engine = backend.rig().start();
    let path = CString::new(driver).unwrap();
    // SAFETY: `path` is a C string, and nothing is loaded.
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
