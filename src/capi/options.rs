//! `vks_set`: options as keys and text, so that a new one needs no new function.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::time::Duration;

use parking_lot::Mutex;

use super::handles::{Handle, Kind, Object};
use super::inference::Request;
use super::pointers::Text;
use super::spec::Spec;
use super::status::{Failure, Result, Status, guard};
use crate::{EngineBuilder, Picture};

pub type Setter<T> = fn(T, Value) -> Result<T>;

/// A builder that C fills in.
pub trait Options: Clone + Send + 'static {
    /// Its type in the header.
    const NAME: &'static str;
    const KEYS: &'static [(&'static str, Setter<Self>)];
}

/// A builder behind a handle.
pub struct Draft<T>(Mutex<T>);

impl<T: Options> Kind for Draft<T> {
    const NAME: &'static str = T::NAME;
}

impl<T: Options> Draft<T> {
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

    fn set(&self, key: &str, value: &str) -> Result<()> {
        let Some((_, setter)) = T::KEYS.iter().find(|known| known.0 == key) else {
            let keys: Vec<_> = T::KEYS.iter().map(|known| known.0).collect();
            return Err(Failure::input(format!("a {} has no option \"{key}\"; it has {}", T::NAME, keys.join(", "))));
        };
        self.change(|builder| setter(builder, Value(value))).map_err(|failure| failure.at(key))
    }
}

/// The text of an option.
#[derive(Clone, Copy)]
pub struct Value<'a>(pub &'a str);

impl Value<'_> {
    pub fn whole<T: FromStr>(self) -> Result<T> {
        self.0.trim().parse().map_err(|_| self.is_not("a whole number in range"))
    }

    pub fn flag(self) -> Result<bool> {
        self.one_of(&[true, false])
    }

    pub fn milliseconds(self) -> Result<Duration> {
        let time = self.0.trim().parse().ok().and_then(|time: f64| Duration::try_from_secs_f64(time / 1e3).ok());
        time.ok_or_else(|| self.is_not("a number of milliseconds"))
    }

    pub fn number<T: FromStr>(self) -> Result<T> {
        self.0.trim().parse().map_err(|_| self.is_not("a number"))
    }

    pub fn list<T>(self, item: fn(Self) -> Result<T>) -> Result<Vec<T>> {
        self.0.split(',').map(Self).map(item).collect()
    }

    /// Split at the last comma, since a name in front may have one.
    pub fn pair(self) -> Result<(Self, Self)> {
        let (first, second) = self.0.rsplit_once(',').ok_or_else(|| self.is_not("two values with a comma between"))?;
        Ok((Self(first), Self(second)))
    }

    pub fn shapes(self) -> Result<BTreeMap<String, Vec<usize>>> {
        serde_json::from_str(self.0).map_err(|_| self.is_not(r#"shapes by name, such as {"x": [1, 3, 224, 224]}"#))
    }

    /// The choice that displays as this.
    pub fn one_of<T: ToString + Copy>(self, choices: &[T]) -> Result<T> {
        let found = choices.iter().copied().find(|choice| choice.to_string() == self.0);
        found.ok_or_else(|| self.is_not(&choices.iter().map(T::to_string).collect::<Vec<_>>().join(" or ")))
    }

    pub fn is_not(self, expected: &str) -> Failure {
        Failure::input(format!("\"{}\" is not {expected}", self.0))
    }
}

#[unsafe(no_mangle)]
extern "C" fn vks_set(handle: Handle, key: Text, value: Text) -> Status {
    fn set<T: Options>(object: &Object, key: &str, value: &str) -> Option<Result<()>> {
        object.as_a::<Draft<T>>().map(|draft| draft.set(key, value))
    }
    guard(|| {
        let object = Object::find(handle)?;
        let key = key.read("the key")?;
        let value = value.read("the value")?;
        let kinds = [set::<EngineBuilder>, set::<Spec>, set::<Picture>, set::<Request>];
        let outcome = kinds.iter().find_map(|set| set(&object, key, value));
        outcome.ok_or_else(|| object.is_not("vks_options, vks_spec, vks_picture or vks_request"))?
    })
}
