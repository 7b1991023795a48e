//! Starting and stopping engines, and loading models into them.

use super::handles::{Handle, Kind, get, insert};
use super::model::Described;
use super::options::{Draft, Options};
use super::pointers::{Out, Text};
use super::report::Report;
use super::status::{Status, guard};
use crate::config::{ENGINE_OPTIONS, OptionDef};
use crate::telemetry::json;
use crate::{Engine, EngineBuilder, ModelSpec};

impl Kind for Engine {
    const NAME: &'static str = "vks_engine";
}

impl Options for EngineBuilder {
    const NAME: &'static str = "vks_options";
    const OPTIONS: &'static [OptionDef<Self>] = ENGINE_OPTIONS;
}

#[unsafe(no_mangle)]
extern "C" fn vks_options_new(options: Out<Handle>) -> Status {
    options.give(|| Ok(insert(Draft::new(Engine::builder()))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_start(options: Handle, engine: Out<Handle>) -> Status {
    engine.give(|| {
        let builder = if options == 0 { Engine::builder() } else { get::<Draft<EngineBuilder>>(options)?.copy() };
        Ok(insert(builder.start()?))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_shutdown(engine: Handle, report: Out<Handle>) -> Status {
    let report = report.optional();
    guard(|| {
        let ended = get::<Engine>(engine)?.shutdown().wait()?;
        if let Some(report) = report {
            *report = insert(Report::new(json::shutdown(&ended)));
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_forget_hangs(engine: Handle) -> Status {
    guard(|| Ok(get::<Engine>(engine)?.forget_hangs()?))
}

#[unsafe(no_mangle)]
extern "C" fn vks_load(engine: Handle, name: Text, spec: Handle, model: Out<Handle>) -> Status {
    model.give(|| {
        let engine = get::<Engine>(engine)?;
        let name = name.read("the name")?;
        let spec = get::<Draft<ModelSpec>>(spec)?;
        Ok(insert(Described::new(engine.load(name, spec.copy()).wait()?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_swap(engine: Handle, name: Text, spec: Handle, model: Out<Handle>) -> Status {
    model.give(|| {
        let engine = get::<Engine>(engine)?;
        let name = name.read("the name")?;
        let spec = get::<Draft<ModelSpec>>(spec)?;
        Ok(insert(Described::new(engine.swap(name, spec.copy()).wait()?)))
    })
}

#[unsafe(no_mangle)]
extern "C" fn vks_find(engine: Handle, name: Text, model: Out<Handle>) -> Status {
    model.give(|| Ok(insert(Described::new(get::<Engine>(engine)?.model(name.read("the name")?)?))))
}

#[unsafe(no_mangle)]
extern "C" fn vks_unload(engine: Handle, name: Text) -> Status {
    guard(|| Ok(get::<Engine>(engine)?.unload(name.read("the name")?).wait()?))
}
