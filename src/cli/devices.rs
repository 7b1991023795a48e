//! `vkserve devices`: lists the machine's adapters, and which of them `--device auto` opens.

use std::io::Write;

use anyhow::Result;
use clap::Args;
use serde_json::{Value, json};
use vkserve::cli_support::json;
use vkserve::{Adapter, AdapterKind};

use super::print::{self, HEADING, styled};

const JSON_VERSION: u32 = 1;

#[derive(Args)]
pub struct DevicesArgs {
    /// Print JSON
    #[arg(long)]
    json: bool,
}

impl DevicesArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        let (adapters, vulkan_error) = match vkserve::adapters() {
            Ok(adapters) if adapters.is_empty() => (adapters, Some("no driver offers a device".to_owned())),
            Ok(adapters) => (adapters, None),
            Err(error) => (Vec::new(), Some(error.to_string())),
        };
        let threads = std::thread::available_parallelism().map_or(1, usize::from);
        let has_gpu = adapters.iter().any(|adapter| unused_reason(adapter).is_none());
        let cpu_reason = has_gpu.then_some("used when named, and for what no GPU can do");

        if self.json {
            let cpu = json!({
                "id": "cpu", "name": "CPU", "kind": "cpu", "threads": threads,
                "usable": true, "default": !has_gpu, "reason": cpu_reason,
            });
            let devices: Vec<_> = adapters.iter().map(describe).chain([cpu]).collect();
            return Ok(print::json(out, JSON_VERSION, json!({ "devices": devices, "vulkan_error": vulkan_error }))?);
        }

        let mut entry = |id: &str, name: &str, lines: &[String]| {
            writeln!(out, "{}", styled(HEADING, format_args!("{id:<10}{name}")))?;
            lines.iter().try_for_each(|line| writeln!(out, "{:10}{line}", ""))
        };
        let status =
            |reason: Option<&str>| reason.map_or_else(|| styled(print::GOOD, "used by default"), str::to_owned);
        if let Some(reason) = vulkan_error {
            entry("vulkan", "not available", &[reason])?;
        }
        for adapter in &adapters {
            let Adapter { index, name, uuid, kind, driver, api_version, memory_bytes, tier, notes, .. } = adapter;
            let reason = status(unused_reason(adapter));
            let facts = [
                tier.as_ref()
                    .map_or_else(|_| format!("cannot be used: {reason}"), |tier| format!("{tier} tier, {reason}")),
                format!("{kind}, {}, Vulkan {api_version}, {driver}", print::bytes(*memory_bytes)),
                format!("UUID {uuid}"),
            ];
            entry(&format!("vulkan:{index}"), name, &[&facts[..], notes].concat())?;
        }
        Ok(entry("cpu", &format!("CPU, {threads} threads"), &[status(cpu_reason)])?)
    }
}

/// The reason why `auto` does not open this adapter, or `None` if it does.
fn unused_reason(adapter: &Adapter) -> Option<&str> {
    match (&adapter.tier, adapter.kind) {
        (Err(reason), _) => Some(reason),
        (_, AdapterKind::Software) => {
            Some("used only when named: a software driver is far slower than the CPU back end")
        }
        _ => None,
    }
}

fn describe(adapter: &Adapter) -> Value {
    let fields = ["name", "kind", "uuid", "driver", "api_version", "memory_bytes", "tier", "notes"];
    let mut described = print::select_fields(json::adapter(adapter), &fields);
    described["id"] = format!("vulkan:{}", adapter.index).into();
    described["usable"] = adapter.tier.is_ok().into();
    described["default"] = unused_reason(adapter).is_none().into();
    described["reason"] = unused_reason(adapter).into();
    described
}
