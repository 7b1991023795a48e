//! Device selection: `auto`, `gpu`, `cpu`, `vulkan:N` or a UUID.

use std::fmt;
use std::str::FromStr;

use crate::device::{Adapter, AdapterKind};
use crate::error::{Error, Result, bail};

/// Selects the devices that an engine opens, or those of an engine's devices that a model may use.
///
/// The text form is `auto`, `gpu`, `cpu`, `vulkan:N` or a UUID.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum DeviceChoice {
    /// Every hardware GPU, or the CPU if none can be used.
    #[default]
    Auto,
    /// Every hardware GPU, with an error if none can be used.
    Gpu,
    /// The CPU back end.
    Cpu,
    /// The adapter with this [`index`](Adapter::index), even if it is a software driver.
    Vulkan(usize),
    /// The adapter with this [`uuid`](Adapter::uuid), even if it is a software driver.
    Uuid(String),
}

impl DeviceChoice {
    /// True if this names one adapter, which must then exist and work.
    pub(crate) fn is_named(&self) -> bool {
        matches!(self, Self::Vulkan(_) | Self::Uuid(_))
    }

    /// True if an engine with this choice opens `adapter`.
    pub(crate) fn covers(&self, adapter: &Adapter) -> bool {
        match self {
            Self::Auto | Self::Gpu => adapter.kind != AdapterKind::Software,
            Self::Cpu => false,
            Self::Vulkan(index) => *index == adapter.index,
            Self::Uuid(uuid) => uuid.eq_ignore_ascii_case(&adapter.uuid),
        }
    }
}

impl FromStr for DeviceChoice {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let lower = text.to_ascii_lowercase();
        if let Some(index) = lower.strip_prefix("vulkan:").and_then(|index| index.parse().ok()) {
            return Ok(Self::Vulkan(index));
        }
        // nvidia-smi prints the same UUID after "GPU-".
        let hex = lower.strip_prefix("gpu-").unwrap_or(&lower).replace('-', "");
        Ok(match lower.as_str() {
            "auto" => Self::Auto,
            "gpu" => Self::Gpu,
            "cpu" => Self::Cpu,
            _ if hex.len() == 32 && hex.bytes().all(|digit| digit.is_ascii_hexdigit()) => {
                Self::Uuid([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
            }
            _ => bail!(InvalidInput, "\"{text}\" is not a device; write auto, gpu, cpu, vulkan:N or a UUID"),
        })
    }
}

impl fmt::Display for DeviceChoice {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.pad("auto"),
            Self::Gpu => f.pad("gpu"),
            Self::Cpu => f.pad("cpu"),
            Self::Vulkan(index) => f.pad(&format!("vulkan:{index}")),
            Self::Uuid(uuid) => f.pad(uuid),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const UUID: &str = "0123abcd-0000-1111-2222-333344445555";

    #[test]
    fn every_spelling_survives_a_round_trip() {
        for text in ["auto", "gpu", "cpu", "vulkan:12", UUID] {
            assert_eq!(text.parse::<DeviceChoice>().unwrap().to_string(), text);
        }
    }

    #[test]
    fn a_uuid_is_read_as_other_tools_print_it() {
        for text in [UUID.to_uppercase(), UUID.replace('-', ""), format!("GPU-{UUID}")] {
            assert_eq!(text.parse(), Ok(DeviceChoice::Uuid(UUID.into())));
        }
    }

    #[test]
    fn anything_else_is_refused_with_the_spellings() {
        for text in ["", "cuda", "vulkan:", "vulkan:-1", &UUID[1..], &"é".repeat(16)] {
            let error = text.parse::<DeviceChoice>().unwrap_err().to_string();
            assert!(error.ends_with("write auto, gpu, cpu, vulkan:N or a UUID"), "{error}");
        }
    }
}
