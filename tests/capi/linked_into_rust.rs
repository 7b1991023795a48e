//! The C API inside a Rust program, which has a `tracing` subscriber of its own.

use std::ffi::{CStr, c_char, c_void};
use std::sync::atomic::{AtomicUsize, Ordering};

use tracing::{Event, Subscriber, span};
use tracing_subscriber::layer::{Context, Layer, SubscriberExt};

const UNSUPPORTED: i32 = 4;
const INTERNAL: i32 = 14;

unsafe extern "C" {
    safe fn vks_last_error() -> *const c_char;
    safe fn vks_release(handle: u64) -> i32;
    safe fn vks_options_new(options: &mut u64) -> i32;
    safe fn vks_start(options: u64, engine: &mut u64) -> i32;
    pub fn vks_set(handle: u64, key: *const c_char, value: *const c_char) -> i32;
    fn vks_spec_from_ncnn(param: *const u8, bytes: usize, bin: *const u8, bin_bytes: usize, spec: &mut u64) -> i32;
    fn vks_load(engine: u64, name: *const c_char, spec: u64, model: &mut u64) -> i32;
    fn vks_set_log(level: i32, callback: extern "C" fn(*mut c_void, i32, *const c_char), user: *mut c_void) -> i32;
}

pub fn last_error() -> String {
    // SAFETY: the pointer is a C string until this thread's next failure.
    unsafe { CStr::from_ptr(vks_last_error()) }.to_str().unwrap().into()
}

/// Loads a model into a new engine, and gives the load's status.
fn load() -> i32 {
    let param = "7767517\n2 2\nInput in 0 1 x 0=2 1=2 2=3\nReLU relu 1 1 x y\n";
    let [mut options, mut engine, mut spec, mut model] = [0; 4];
    // SAFETY: the texts are C strings, and the array goes with its length.
    let status = unsafe {
        assert_eq!(vks_options_new(&mut options), 0);
        assert_eq!(vks_set(options, c"device".as_ptr(), c"cpu".as_ptr()), 0);
        assert_eq!(vks_start(options, &mut engine), 0);
        assert_eq!(vks_spec_from_ncnn(param.as_ptr(), param.len(), std::ptr::null(), 0, &mut spec), 0);
        vks_load(engine, c"relu".as_ptr(), spec, &mut model)
    };
    assert!([options, spec, model, engine].into_iter().all(|handle| handle == 0 || vks_release(handle) == 0));
    status
}

#[test]
fn no_panic_crosses_the_ffi_boundary_and_a_long_message_is_truncated_at_a_character() {
    struct Broken;
    impl<S: Subscriber> Layer<S> for Broken {
        fn on_new_span(&self, _: &span::Attributes, _: &span::Id, _: Context<S>) {
            panic!("a broken subscriber\0{}", "é".repeat(5000));
        }
    }
    assert_eq!(tracing::subscriber::with_default(tracing_subscriber::registry().with(Broken), load), INTERNAL);
    let message = last_error();
    assert!(
        message.starts_with("a panic was caught: a broken subscriber\\0é") && message.ends_with("é..."),
        "{message}"
    );
    assert_eq!(load(), 0);
}

#[test]
fn the_programs_own_subscriber_stays_and_gets_the_log() {
    static EVENTS: AtomicUsize = AtomicUsize::new(0);
    struct Counting;
    impl<S: Subscriber> Layer<S> for Counting {
        fn on_event(&self, _: &Event, _: Context<S>) {
            EVENTS.fetch_add(1, Ordering::SeqCst);
        }
    }
    extern "C" fn ignore(_: *mut c_void, _: i32, _: *const c_char) {}

    assert_eq!(load(), 0);
    tracing::subscriber::set_global_default(tracing_subscriber::registry().with(Counting)).unwrap();
    // SAFETY: the callback lasts, and does nothing.
    assert_eq!(unsafe { vks_set_log(1, ignore, std::ptr::null_mut()) }, UNSUPPORTED);
    let before = EVENTS.load(Ordering::SeqCst);
    assert_eq!(load(), 0);
    assert!(EVENTS.load(Ordering::SeqCst) > before);
}
