//! Triton's model configuration: the settings that vkserve has, and a warning for each other one.

use std::collections::BTreeMap;
use std::time::Duration;

use super::config::{Config, Labels};
use super::faces::{Face, Side};
use super::pbtxt::Message;
use super::recipe::Notes;
use crate::{DeviceChoice, Result};

pub fn translate(mut message: Message, name: &str, notes: &mut Notes) -> Result<Config> {
    let mut config = Config::default();
    // The model's file tells its format.
    message.skip(&["platform", "backend"]);
    message.allow("name", &[name]);
    config.file = message.value("default_model_filename")?.filter(|file: &String| !file.is_empty());
    notes.max_batch_size = message.value("max_batch_size")?;
    config.max_batch = notes.max_batch_size.map(|size| size.max(1));
    let has_rows = notes.max_batch_size > Some(0);

    tensors(&mut message, has_rows, &mut config, notes)?;
    message.each("dynamic_batching", |batching| scheduling(batching, &mut config, notes))?;
    message.each("model_warmup", |request| warm_up(request, has_rows, &mut config))?;
    message.each("version_policy", |policy| {
        policy.each("specific", |specific| {
            let versions = specific.values::<u64>("versions")?;
            config.model_version = versions.iter().max().copied();
            notes
                .warnings
                .extend((versions.len() > 1).then(|| "of `version_policy`'s versions the highest serves".into()));
            Ok(())
        })?;
        policy.each("latest", |latest| {
            latest.allow("num_versions", &["1"]);
            Ok(())
        })
    })?;
    let mut kinds = Vec::new();
    message.each("instance_group", |group| {
        group.skip(&["name"]);
        group.allow("count", &["1"]);
        kinds.push(group.value::<String>("kind")?);
        Ok(())
    })?;
    let is_cpu = !kinds.is_empty() && kinds.iter().all(|kind| kind.as_deref() == Some("KIND_CPU"));
    config.device = is_cpu.then_some(DeviceChoice::Cpu);

    notes.warnings.extend(message.keys().iter().map(|key| format!("Triton's `{key}` has no effect here")));
    Ok(config)
}

fn tensors(message: &mut Message, has_rows: bool, config: &mut Config, notes: &mut Notes) -> Result<()> {
    let (mut labels, whole) =
        (BTreeMap::new(), |sizes| Vec::from_iter(has_rows.then_some(-1).into_iter().chain(sizes)));
    for (key, side) in [("input", Side::Input), ("output", Side::Output)] {
        message.each(key, |tensor| {
            // Types are the model's own, and a format is only a hint to clients.
            tensor.skip(&["data_type", "format"]);
            let (name, mut inner): (String, _) = (tensor.value("name")?.unwrap_or_default(), None);
            tensor.each("reshape", |reshape| reshape.values("shape").map(|shape| inner = Some(whole(shape))))?;
            let file = tensor.value("label_filename")?.filter(|file: &String| !file.is_empty());
            labels.extend(file.map(|file| (name.clone(), file)));
            notes.faces.0.push(Face { side, name, shown: whole(tensor.values("dims")?), inner });
            Ok(())
        })?;
    }
    config.labels = Some(Labels::ByOutput(labels));
    Ok(())
}

fn scheduling(batching: &mut Message, config: &mut Config, notes: &mut Notes) -> Result<()> {
    let positive = |message: &mut Message, key| Result::Ok(message.value::<u64>(key)?.filter(|&number| number > 0));
    config.batch_delay = positive(batching, "max_queue_delay_microseconds")?.map(Duration::from_micros);
    notes.default_priority = positive(batching, "default_priority_level")?.unwrap_or(notes.default_priority);
    // Any level is taken.
    batching.skip(&["priority_levels"]);
    batching.each("default_queue_policy", |policy| {
        config.timeout = positive(policy, "default_timeout_microseconds")?.map(Duration::from_micros);
        config.queue_capacity = positive(policy, "max_queue_size")?.map(|size| size as usize);
        policy.allow("timeout_action", &["REJECT"]);
        policy.allow("allow_timeout_override", &["true"]);
        Ok(())
    })
}

fn warm_up(request: &mut Message, has_rows: bool, config: &mut Config) -> Result<()> {
    request.skip(&["name"]);
    request.allow("count", &["0", "1"]);
    let (rows, mut shapes) = (request.value::<usize>("batch_size")?.unwrap_or(1).max(1), BTreeMap::new());
    request.each_entry("inputs", |name, input| {
        input.skip(&["data_type", "zero_data", "random_data"]);
        shapes.insert(name.into(), has_rows.then_some(rows).into_iter().chain(input.values("dims")?).collect());
        Ok(())
    })?;
    config.warm_up.push(shapes);
    Ok(())
}
