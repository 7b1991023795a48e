//! Builders behind handles, whose options C sets by key and text. A new option therefore needs no new function.

use parking_lot::Mutex;

use super::handles::HandleType;
use super::status::{CError, Result};
use crate::config::OptionDef;

/// A builder that C fills in.
pub trait CBuilder: Clone + Send + 'static {
    /// The handle's type in the header.
    const NAME: &'static str;
    const OPTIONS: &'static [OptionDef<Self>];
}

/// A builder that several threads may change through one handle.
pub struct SharedBuilder<T>(Mutex<T>);

impl<T: CBuilder> HandleType for SharedBuilder<T> {
    const NAME: &'static str = T::NAME;
}

impl<T: CBuilder> SharedBuilder<T> {
    pub fn new(builder: T) -> Self {
        Self(Mutex::new(builder))
    }

    pub fn copy(&self) -> T {
        self.0.lock().clone()
    }

    /// A change that fails leaves the builder as it was.
    pub fn change(&self, change: impl FnOnce(T) -> Result<T>) -> Result<()> {
        let mut builder = self.0.lock();
        *builder = change(builder.clone())?;
        Ok(())
    }

    pub fn set(&self, key: &str, value: &str) -> Result<()> {
        let Some(option) = T::OPTIONS.iter().find(|option| option.c_key().as_deref() == Some(key)) else {
            let keys: Vec<_> = T::OPTIONS.iter().filter_map(OptionDef::c_key).collect();
            return Err(CError::invalid_input(format!(
                "a {} has no option \"{key}\"; it has {}",
                T::NAME,
                keys.join(", ")
            )));
        };
        self.change(|builder| Ok(option.set_from_c(builder, value)?)).map_err(|error| error.context(key))
    }
}
