//! Which devices an engine opens, where its models go, and the reason that is given for everything else.

use std::sync::Arc;

use test_macros::{test_needing, test_on};
use vkserve::DeviceChoice::{Auto, Cpu, Gpu, Uuid, Vulkan};
use vkserve::testing::backend::scripted::Script;
use vkserve::testing::backend::{Diagnostics, Fault, FaultSite, TestOverrides};
use vkserve::{AdapterKind, Engine, Error, ErrorKind, Tier};

use crate::rig::*;

/// A software driver, two GPUs, and one that cannot be used.
fn mixed_machine() -> Arc<Script> {
    let kinds = [AdapterKind::Software, AdapterKind::Discrete, AdapterKind::Integrated, AdapterKind::Discrete];
    let mut adapters: Vec<_> =
        kinds.into_iter().enumerate().map(|(index, kind)| Script::adapter(index, kind)).collect();
    adapters[3].tier = Err("it reports a subgroup size of 0".into());
    Script::new(Ok(adapters))
}

fn ids(engine: &Engine) -> Vec<String> {
    engine.stats().devices.into_iter().map(|device| device.id).collect()
}

#[test]
fn auto_and_gpu_open_every_usable_hardware_gpu_and_say_why_not_the_rest() {
    for choice in [Auto, Gpu] {
        let engine = Rig::with(mixed_machine(), choice).start();
        assert_eq!(ids(&engine), ["vulkan:1", "vulkan:2", "cpu"]);
        assert_eq!(
            engine.stats().passed_over.iter().map(ToString::to_string).collect::<Vec<_>>(),
            [
                "vulkan:0 (Scripted 0): a software driver is used only when it is named",
                "vulkan:3 (Scripted 3): it reports a subgroup size of 0"
            ]
        );
    }
}

#[test]
fn a_named_adapter_is_opened_alone_even_if_it_is_software() {
    for choice in [Vulkan(0), Uuid(Script::adapter(0, AdapterKind::Software).uuid)] {
        let engine = Rig::with(mixed_machine(), choice).start();
        assert_eq!(ids(&engine), ["vulkan:0", "cpu"]);
        assert_mentions(&engine.stats().passed_over, "vulkan:1 (Scripted 1): other devices were chosen");
        assert_eq!(load(&engine, "double", 2).stats().device, "vulkan:0");
    }
}

#[test]
fn a_named_adapter_that_is_missing_or_unusable_fails_the_start() {
    for (choice, words) in [
        (Vulkan(7), "there is no device vulkan:7: this machine has vulkan:0 (Scripted 0), vulkan:1"),
        (Vulkan(3), "vulkan:3 (Scripted 3) cannot be used: it reports a subgroup size of 0"),
    ] {
        let rig = Rig::with(mixed_machine(), choice);
        assert_fails(rig.builder().device(Auto).start(), ErrorKind::DeviceUnavailable, words);
        assert_eq!(rig.diagnostics.leaks.live(), []);
    }
}

#[test]
fn without_a_gpu_auto_states_its_fallback_and_gpu_fails() {
    let no_loader = Err(Error::new(ErrorKind::DeviceUnavailable, "no Vulkan loader was found"));
    let software = Ok(vec![Script::adapter(0, AdapterKind::Software)]);
    for (listing, words) in [(no_loader, "no Vulkan loader"), (Ok(vec![]), "report no device"), (software, "software")]
    {
        let script = Script::new(listing);
        assert_fails(Rig::with(script.clone(), Gpu).builder().start(), ErrorKind::DeviceUnavailable, words);

        let engine = Rig::with(script, Auto).start();
        let model = load(&engine, "double", 2);
        assert_serves(&model, 2);
        assert_eq!(model.stats().device, "cpu");
        assert_mentions(&model.stats().fallbacks, words);
        assert_mentions(&engine.stats().passed_over, words);
        assert_fails(engine.load("m", scaler(2).device(Gpu)).wait(), ErrorKind::DeviceUnavailable, words);
        assert_fails(engine.load("m", scaler(2).cpu_fallback(false)).wait(), ErrorKind::DeviceUnavailable, words);
    }
}

#[test]
fn a_gpu_that_fails_to_open_is_passed_over_unless_it_was_named() {
    for fault in [Fault::Fail(ErrorKind::OutOfMemory), Fault::Panic] {
        let rig = Rig::with(Script::gpus(2), Gpu);
        rig.diagnostics.faults.inject(FaultSite::OpenDevice, 0, fault);
        let engine = rig.start();
        assert_eq!(ids(&engine).len(), 2);
        assert_mentions(&engine.stats().passed_over, "at OpenDevice");
        assert_serves(&load(&engine, "double", 2), 2);
        rig.finish(engine);

        rig.diagnostics.faults.inject(FaultSite::OpenDevice, 0, fault);
        let named = rig.builder().device(Vulkan(0)).device(Vulkan(1));
        assert_fails(named.start(), ErrorKind::DeviceUnavailable, "at OpenDevice");
        assert_eq!(rig.diagnostics.leaks.live(), []);
    }
}

#[test_needing(vulkan)]
fn a_real_device_with_subgroups_of_zero_is_refused_by_that_reason() {
    let mut rig = Rig::vulkan();
    rig.diagnostics = Diagnostics::new(TestOverrides { subgroup_size: Some(0), ..TestOverrides::default() }, false);
    assert_fails(rig.builder().start(), ErrorKind::DeviceUnavailable, "a subgroup size of 0");
    assert_eq!(rig.diagnostics.leaks.live(), []);
}

#[test]
fn a_forced_tier_that_a_gpu_lacks_is_not_ignored() {
    assert_fails(Rig::scripted().builder().tier(Tier::Matrix).start(), ErrorKind::DeviceUnavailable, "no tensor cores");
}

#[test]
fn an_engine_for_the_cpu_asks_no_driver() {
    let rig = Rig::with(Script::gpus(1), Cpu);
    let _never_reached = rig.script().hold_listing();
    let engine = rig.start();
    let stats = load(&engine, "double", 2).stats();
    assert_eq!((stats.device.as_str(), stats.fallbacks.len(), engine.stats().passed_over.len()), ("cpu", 0, 0));
    rig.finish(engine);
}

#[test]
fn a_model_goes_where_it_asks_or_to_the_emptiest_gpu() {
    let engine = Rig::with(Script::gpus(2), Gpu).start();
    let wishes = [Vulkan(1), Vulkan(1), Auto, Gpu, Cpu];
    let place =
        |(name, wish): (usize, _)| engine.load(name.to_string(), scaler(2).device(wish)).wait().unwrap().stats();
    let places: Vec<_> = wishes.into_iter().enumerate().map(place).map(|stats| stats.device).collect();
    assert_eq!(places, ["vulkan:1", "vulkan:1", "vulkan:0", "vulkan:0", "cpu"]);
    let elsewhere = engine.load("m", scaler(2).device(Vulkan(2))).wait();
    assert_fails(elsewhere, ErrorKind::DeviceUnavailable, "the engine has no device vulkan:2");
}

#[test]
fn a_model_that_does_not_fit_tries_each_gpu_and_then_the_cpu() {
    let rig = Rig::with(Script::gpus(2), Auto);
    rig.script().set_max_models(0);
    let engine = rig.start();
    let model = load(&engine, "double", 2);
    assert_serves(&model, 2);
    let full = |gpu| format!("placed on cpu because vulkan:{gpu}: the scripted device is full");
    [0, 1].into_iter().for_each(|gpu| assert_mentions(&model.stats().fallbacks, &full(gpu)));
    rig.finish(engine);
}

#[test_on(scripted, vulkan)]
fn an_adapter_named_twice_gives_two_devices(mut rig: Rig) {
    if rig.device == Gpu {
        rig.device = Vulkan(0);
    }
    let engine = rig.builder().device(rig.device.clone()).start().unwrap();
    let models = [load(&engine, "double", 2), load(&engine, "triple", 3)];
    assert_eq!(models.each_ref().map(|model| model.stats().device), [1, 2].map(|n| ids(&engine).remove(n - 1)));
    assert_eq!(ids(&engine)[1], format!("{}#2", rig.device));
    assert_serves(&models[0], 2);
    assert_serves(&models[1], 3);
    rig.finish(engine);
}
