//! The C functions that start and stop an engine, and that load, swap and unload its models.

use super::builder::{CBuilder, SharedBuilder};
use super::handles::{Handle, HandleType, get, insert};
use super::model::ModelHandle;
use super::pointers::{OutArg, StrArg};
use super::report::JsonReport;
use super::status::{Status, ffi_call};
use crate::config::{ENGINE_OPTIONS, OptionDef};
use crate::telemetry::json;
use crate::{Engine, EngineBuilder, Model, ModelSpec, Pending};

impl HandleType for Engine {
    const NAME: &'static str = "vks_engine";
}

impl CBuilder for EngineBuilder {
    const NAME: &'static str = "vks_options";
    const OPTIONS: &'static [OptionDef<Self>] = ENGINE_OPTIONS;
}

#[unsafe(no_mangle)]
extern "C" fn vks_options_new(options: OutArg<Handle>) -> Status {
    options.write_with(|| Ok(insert(SharedBuilder::new(Engine::builder()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_start(options: Handle, engine: OutArg<Handle>) -> Status {
    engine.write_with(|| {
        let builder =
            if options == 0 { Engine::builder() } else { get::<SharedBuilder<EngineBuilder>>(options)?.copy() };
        Ok(insert(builder.start()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_shutdown(engine: Handle, report: OutArg<Handle>) -> Status {
    let report = report.optional();
    ffi_call(|| {
        let summary = get::<Engine>(engine)?.shutdown().wait()?;
        if let Some(report) = report {
            *report = insert(JsonReport::new(json::shutdown(&summary)));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_forget_hangs(engine: Handle) -> Status {
    ffi_call(|| Ok(get::<Engine>(engine)?.forget_hangs()?))
}

type LoadCall = fn(&Engine, &str, ModelSpec) -> Pending<Model>;

fn load_with(engine: Handle, name: StrArg, spec: Handle, model: OutArg<Handle>, load: LoadCall) -> Status {
    model.write_with(|| {
        let engine = get::<Engine>(engine)?;
        let name = name.read("the name")?;
        let spec = get::<SharedBuilder<ModelSpec>>(spec)?;
        Ok(insert(ModelHandle::new(load(&engine, name, spec.copy()).wait()?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_load(engine: Handle, name: StrArg, spec: Handle, model: OutArg<Handle>) -> Status {
    load_with(engine, name, spec, model, |engine, name, spec| engine.load(name, spec))
}

#[unsafe(no_mangle)]
extern "C" fn vks_swap(engine: Handle, name: StrArg, spec: Handle, model: OutArg<Handle>) -> Status {
    load_with(engine, name, spec, model, Engine::swap)
}

#[unsafe(no_mangle)]
extern "C" fn vks_load_version(engine: Handle, name: StrArg, spec: Handle, model: OutArg<Handle>) -> Status {
    load_with(engine, name, spec, model, Engine::load_version)
}

#[unsafe(no_mangle)]
extern "C" fn vks_find_version(engine: Handle, name: StrArg, version: u64, model: OutArg<Handle>) -> Status {
    model.write_with(|| {
        let default = get::<Engine>(engine)?.model(name.read("the name")?)?;
        Ok(insert(ModelHandle::new(default.at_version(version)?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_set_default_version(engine: Handle, name: StrArg, version: u64) -> Status {
    ffi_call(|| Ok(get::<Engine>(engine)?.set_default_version(name.read("the name")?, version)?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_unload_version(engine: Handle, name: StrArg, version: u64) -> Status {
    ffi_call(|| Ok(get::<Engine>(engine)?.unload_version(name.read("the name")?, version).wait()?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_find(engine: Handle, name: StrArg, model: OutArg<Handle>) -> Status {
    model.write_with(|| Ok(insert(ModelHandle::new(get::<Engine>(engine)?.model(name.read("the name")?)?))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_unload(engine: Handle, name: StrArg) -> Status {
    ffi_call(|| Ok(get::<Engine>(engine)?.unload(name.read("the name")?).wait()?))
}
