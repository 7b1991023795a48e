//! Which adapters an engine opens, and why it passes over the others.

use crate::collections::CollectSmall;
use crate::device::{Adapter, AdapterKind};
use crate::error::{Result, bail};
use crate::options::DeviceChoice;
use crate::stats::PassedOver;

#[derive(Debug, Default)]
pub struct AdapterSelection {
    /// Each gets a logical device.
    pub selected: Vec<SelectedAdapter>,
    pub passed_over: Vec<PassedOver>,
}

#[derive(Debug)]
pub struct SelectedAdapter {
    pub adapter: Adapter,
    /// The user asked for this very adapter, so the engine must not start without it.
    pub is_named: bool,
}

/// An adapter as messages name it, such as `vulkan:0 (NVIDIA H100)`.
pub fn adapter_label(adapter: &Adapter) -> String {
    format!("vulkan:{} ({})", adapter.index, adapter.name)
}

/// Applies `choices` to the loader's `listing`. An adapter whose `tier` is an error cannot be used, and naming it fails.
pub fn select_adapters(choices: &[DeviceChoice], listing: Result<Vec<Adapter>>) -> Result<AdapterSelection> {
    let mut selection = AdapterSelection::default();
    let adapters = listing.as_deref().unwrap_or_default();
    let available = match &listing {
        Err(error) => error.to_string(),
        Ok(adapters) if adapters.is_empty() => "the Vulkan drivers report no device".into(),
        Ok(adapters) => {
            format!("this machine has {}", adapters.iter().map(adapter_label).collect_small::<Vec<_>>().join(", "))
        }
    };
    if adapters.is_empty() {
        selection.passed_over.push(PassedOver { name: "Vulkan".into(), reason: available.clone() });
    }

    for choice in choices.iter().filter(|choice| choice.is_named()) {
        let Some(adapter) = adapters.iter().find(|adapter| choice.covers(adapter)) else {
            bail!(DeviceUnavailable, "there is no device {choice}: {available}");
        };
        if let Err(reason) = &adapter.tier {
            bail!(DeviceUnavailable, "{} cannot be used: {reason}", adapter_label(adapter));
        }
        selection.selected.push(SelectedAdapter { adapter: adapter.clone(), is_named: true });
    }

    for adapter in adapters {
        if choices.iter().any(|choice| choice.is_named() && choice.covers(adapter)) {
            continue;
        }
        let reason = if let Err(reason) = &adapter.tier {
            reason.as_str()
        } else if choices.iter().any(|choice| choice.covers(adapter)) {
            selection.selected.push(SelectedAdapter { adapter: adapter.clone(), is_named: false });
            continue;
        } else if adapter.kind == AdapterKind::Software {
            "a software driver is used only when it is named"
        } else {
            "other devices were chosen"
        };
        selection.passed_over.push(PassedOver { name: adapter_label(adapter), reason: reason.into() });
    }
    Ok(selection)
}
