//! The process's one Vulkan instance. Neither it nor the loader is ever dropped, because drivers crash if they are
//! unloaded while their own exit handlers run.

use std::ffi::{CStr, c_void};
use std::sync::OnceLock;

use ash::{Entry, ext, khr, vk};
use parking_lot::Mutex;

use crate::error::{Error, Result, ensure, error};
use crate::process::{ensure_not_exiting, load_drivers, log_once};

/// Set this to run under the validation layer. Anything that it reports then fails the next call.
const VALIDATE: &str = "VKSERVE_VALIDATE";
const VALIDATION_LAYER: &CStr = c"VK_LAYER_KHRONOS_validation";

static MESSAGES: Mutex<Vec<String>> = Mutex::new(Vec::new());

pub struct VulkanInstance {
    pub entry: &'static Entry,
    pub raw: ash::Instance,
}

impl VulkanInstance {
    pub fn get() -> Result<&'static Self> {
        static INSTANCE: OnceLock<Result<VulkanInstance>> = OnceLock::new();
        ensure_not_exiting()?;
        INSTANCE.get_or_init(|| load_drivers(Self::create)).as_ref().map_err(Error::clone)
    }

    fn create() -> Result<Self> {
        static ENTRY: OnceLock<Entry> = OnceLock::new();
        // SAFETY: this runs the initialisers of the system's Vulkan loader, which we trust as we do the C library.
        let entry =
            unsafe { Entry::load() }.map_err(|why| error!(DeviceUnavailable, "no Vulkan loader was found ({why})"))?;
        let entry = ENTRY.get_or_init(|| entry);
        // SAFETY: a query with no arguments.
        let offered = unsafe { entry.enumerate_instance_extension_properties(None) }.unwrap_or_default();
        // That query has loaded the drivers, which is slow. If the process has begun to exit meanwhile, stop here.
        ensure_not_exiting()?;

        let mut extensions = Vec::new();
        let mut layers = Vec::new();
        let mut flags = vk::InstanceCreateFlags::empty();
        // Without this MoltenVK's devices are hidden.
        if offered.iter().any(|extension| extension.extension_name_as_c_str() == Ok(khr::portability_enumeration::NAME))
        {
            extensions.push(khr::portability_enumeration::NAME.as_ptr());
            flags |= vk::InstanceCreateFlags::ENUMERATE_PORTABILITY_KHR;
        }
        let validate = std::env::var_os(VALIDATE).is_some_and(|value| !value.is_empty());
        if validate {
            extensions.push(ext::debug_utils::NAME.as_ptr());
            layers.push(VALIDATION_LAYER.as_ptr());
        }
        let application = vk::ApplicationInfo::default().engine_name(c"vkserve").api_version(vk::API_VERSION_1_3);
        let info = vk::InstanceCreateInfo::default()
            .flags(flags)
            .application_info(&application)
            .enabled_extension_names(&extensions)
            .enabled_layer_names(&layers);
        // SAFETY: `info` and the names that it points to outlive the call.
        let raw = unsafe { entry.create_instance(&info, None) }.map_err(|result| match result {
            vk::Result::ERROR_INCOMPATIBLE_DRIVER => error!(DeviceUnavailable, "the Vulkan loader found no driver"),
            vk::Result::ERROR_LAYER_NOT_PRESENT => {
                error!(DeviceUnavailable, "{VALIDATE} is set, but there is no validation layer")
            }
            other => error!(DeviceUnavailable, "Vulkan could not be started: {other:?}"),
        })?;

        if validate {
            use vk::{DebugUtilsMessageSeverityFlagsEXT as Severity, DebugUtilsMessageTypeFlagsEXT as Kind};
            let info = vk::DebugUtilsMessengerCreateInfoEXT::default()
                .message_severity(Severity::WARNING | Severity::ERROR)
                .message_type(Kind::VALIDATION | Kind::PERFORMANCE)
                .pfn_user_callback(Some(record_message));
            // SAFETY: the extension is enabled, and the callback lives as long as the process.
            unsafe { ext::debug_utils::Instance::new(entry, &raw).create_debug_utils_messenger(&info, None) }
                .map_err(|result| error!(DeviceUnavailable, "the validation layer cannot report: {result:?}"))?;
        }
        Ok(Self { entry, raw })
    }
}

/// Every message that the validation layer has reported in this process.
pub fn validation_messages() -> Vec<String> {
    MESSAGES.lock().clone()
}

pub(super) fn check_validation() -> Result<()> {
    let messages = validation_messages();
    ensure!(messages.is_empty(), Internal, "the validation layer reported: {}", messages[0]);
    Ok(())
}

unsafe extern "system" fn record_message(
    _severity: vk::DebugUtilsMessageSeverityFlagsEXT,
    _kind: vk::DebugUtilsMessageTypeFlagsEXT,
    data: *const vk::DebugUtilsMessengerCallbackDataEXT<'_>,
    _user: *mut c_void,
) -> vk::Bool32 {
    // SAFETY: the layer passes a pointer that is valid for this call, to a structure whose message is a C string.
    if let Some(message) = unsafe { data.as_ref().and_then(|data| data.message_as_c_str()) } {
        let message = message.to_string_lossy();
        log_once!(key: &message, error, %message, "Vulkan validation");
        MESSAGES.lock().push(message.into_owned());
    }
    vk::FALSE
}
