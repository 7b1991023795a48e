//! Parses an ncnn layer's parameters: `ID=VALUE`, where a value is a number, a list of numbers or a string.
//!
//! Reads are tracked, so that a parameter which the lowering did not read fails the load.

use std::cell::Cell;

use super::tokens::{quote, split_word};
use crate::collections::CollectSmall;
use crate::error::{Result, bail, ensure, error};

/// ncnn's special value for "automatic" or "not set".
pub const AUTO: i64 = -233;
/// The parameter with the shapes that the outputs had when the file was optimised.
pub const SHAPE_HINTS: u8 = 30;
/// The parameter that turns off some of ncnn's own kernels for one layer.
const FEATURE_MASK: u8 = 31;
/// A list that starts with its length is written with this id minus its own: `-23310=1,0.25` is parameter 10.
const COUNTED_LIST: i64 = -23300;

enum ParamValue<'a> {
    Numbers(Vec<f64>),
    Text(&'a str),
}

pub struct LayerParams<'a> {
    values: Vec<(u8, ParamValue<'a>)>,
    /// Has a bit for each id that has been read.
    read: Cell<u32>,
}

impl<'a> LayerParams<'a> {
    pub fn parse(mut rest: &'a str) -> Result<Self> {
        let mut values: Vec<(u8, ParamValue)> = Vec::new();
        while !rest.is_empty() {
            let (word, mut after) = split_word(rest);
            let Some((key, Ok(id))) = word.split_once('=').map(|(key, _)| (key, key.parse::<i64>())) else {
                bail!(InvalidModel, "expected a parameter such as 0=1, not {}; are the blobs miscounted?", quote(word));
            };
            let value = match rest[key.len() + 1..].strip_prefix('"') {
                Some(quoted) => {
                    let unclosed = || error!(InvalidModel, "the string of parameter {id} has no closing quote");
                    let text;
                    (text, after) = quoted.split_once('"').ok_or_else(unclosed)?;
                    ParamValue::Text(text)
                }
                None => {
                    unquoted(&word[key.len() + 1..], id <= COUNTED_LIST).map_err(|error| error.context(quote(word)))?
                }
            };
            let own = if id <= COUNTED_LIST { COUNTED_LIST - id } else { id };
            ensure!((0..32).contains(&own), InvalidModel, "there is no parameter {id}");
            // If a parameter is given twice, the last value counts.
            values.retain(|(other, _)| *other != own as u8);
            values.insert(values.partition_point(|(other, _)| *other < own as u8), (own as u8, value));
            rest = after.trim_start();
        }
        values.shrink_to_fit();
        Ok(Self { values, read: Cell::new(1 << SHAPE_HINTS | 1 << FEATURE_MASK) })
    }

    /// Marks parameters as read that only tune ncnn's own kernels, or repeat what the shapes say.
    pub fn ignore(&self, ids: &[u8]) {
        self.read.set(ids.iter().fold(self.read.get(), |read, id| read | 1 << id));
    }

    pub fn check_all_read(&self) -> Result<()> {
        match self.values.iter().find(|(id, _)| self.read.get() & 1 << id == 0) {
            Some((id, _)) => bail!(Unsupported, "parameter {id} is not supported"),
            None => Ok(()),
        }
    }

    /// An absent list is empty.
    pub fn floats(&self, id: u8) -> Result<Vec<f32>> {
        Ok(self.numbers(id)?.iter().map(|&number| number as f32).collect_small())
    }

    pub fn ints(&self, id: u8) -> Result<Vec<i64>> {
        self.numbers(id)?.iter().map(|&number| whole(id, number)).collect_small()
    }

    pub fn float(&self, id: u8, default: f32) -> Result<f32> {
        Ok(self.number(id)?.map_or(default, |number| number as f32))
    }

    /// An integer in the range of an `i32`, so that multiplying two cannot overflow.
    pub fn int(&self, id: u8, default: i64) -> Result<i64> {
        self.number(id)?.map_or(Ok(default), |number| whole(id, number))
    }

    pub fn flag(&self, id: u8) -> Result<bool> {
        Ok(self.int(id, 0)? != 0)
    }

    /// An integer that is `least` or more.
    pub fn at_least(&self, least: usize, id: u8, default: usize) -> Result<usize> {
        let value = self.int(id, default as i64)?;
        ensure!(value >= least as i64, InvalidModel, "parameter {id} must be {least} or more, not {value}");
        Ok(value as usize)
    }

    /// A size that must be given.
    pub fn positive(&self, id: u8) -> Result<usize> {
        self.at_least(1, id, 0)
    }

    /// One of `options`, which are numbered from `first`. The default is the first option.
    pub fn choice<T: Copy>(&self, id: u8, first: i64, options: &[T]) -> Result<T> {
        let value = self.int(id, first)?;
        let option = usize::try_from(value - first).ok().and_then(|index| options.get(index));
        option.copied().ok_or_else(|| error!(Unsupported, "{id}={value} is not supported"))
    }

    /// Refuses `what` if the flag `id` asks for it.
    pub fn forbid(&self, id: u8, what: &str) -> Result<()> {
        let value = self.int(id, 0)?;
        ensure!(value == 0, Unsupported, "{what} ({id}={value}) is not supported");
        Ok(())
    }

    /// A string, or `None` if the parameter is absent or empty.
    pub fn text(&self, id: u8) -> Result<Option<&'a str>> {
        match self.get(id) {
            Some(ParamValue::Numbers(_)) => bail!(InvalidModel, "parameter {id} must be a string in quotes"),
            Some(ParamValue::Text("")) | None => Ok(None),
            Some(ParamValue::Text(text)) => Ok(Some(text)),
        }
    }

    /// The number of dims that the size parameters w, h, c and d imply. A size of `absent` or less is not stated.
    pub fn stated_dims(&self, absent: i64) -> Option<i64> {
        let is_stated = |id: &u8| self.int(*id, absent).is_ok_and(|size| size > absent);
        [0, 1, 2, 11].iter().rposition(is_stated).map(|index| index as i64 + 1)
    }

    fn get(&self, id: u8) -> Option<&ParamValue<'a>> {
        self.ignore(&[id]);
        self.values.iter().find(|(other, _)| *other == id).map(|(_, value)| value)
    }

    fn numbers(&self, id: u8) -> Result<&[f64]> {
        match self.get(id) {
            Some(ParamValue::Text(text)) => bail!(InvalidModel, "parameter {id} must be a number, not {}", quote(text)),
            Some(ParamValue::Numbers(numbers)) => Ok(numbers),
            None => Ok(&[]),
        }
    }

    fn number(&self, id: u8) -> Result<Option<f64>> {
        match self.numbers(id)? {
            [_, _, ..] => {
                bail!(InvalidModel, "parameter {id} must be one number, not a list; is that a decimal comma?")
            }
            numbers => Ok(numbers.first().copied()),
        }
    }
}

fn unquoted(text: &str, counted: bool) -> Result<ParamValue<'_>> {
    ensure!(!text.is_empty(), InvalidModel, "the parameter has no value: the file may be truncated");
    if !counted && text.starts_with(char::is_alphabetic) && text.parse::<f64>().is_err() {
        return Ok(ParamValue::Text(text));
    }
    // C's suffix for a float turns up in files that were edited by hand.
    let number = |word: &str| {
        let parsed = word.parse().or_else(|_| word.trim_end_matches(['f', 'F']).parse());
        parsed.map_err(|_| error!(InvalidModel, "{} is not a number", quote(word)))
    };
    let mut numbers: Vec<f64> = text.split_terminator(',').map(number).collect_small::<Result<_>>()?;
    if counted {
        let stated = numbers.remove(0);
        let found = numbers.len();
        ensure!(stated == found as f64, InvalidModel, "the list counts {stated} numbers, but has {found}");
    }
    Ok(ParamValue::Numbers(numbers))
}

fn whole(id: u8, number: f64) -> Result<i64> {
    ensure!(f64::from(number as i32) == number, InvalidModel, "parameter {id} must be a 32-bit integer, not {number}");
    Ok(number as i64)
}
