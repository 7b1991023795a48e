//! Which of a model's numbered versions serve: the `version_policy` of a TOML file or of Triton's configuration.

use super::pbtxt::PbtxtMessage;
use crate::Result;
use crate::collections::{CollectSmall, sort};
use crate::config::{FromOptionValue, OptionValue, TableReader, ValueData};
use crate::error::ensure;

#[derive(Clone, Debug, PartialEq)]
pub enum VersionPolicy {
    /// This many of the highest versions, and at least one.
    Latest(usize),
    All,
    /// At least one number. They are sorted, and none is repeated.
    Specific(Vec<u64>),
}

impl Default for VersionPolicy {
    fn default() -> Self {
        Self::Latest(1)
    }
}

impl VersionPolicy {
    pub fn specific(mut numbers: Vec<u64>) -> Self {
        sort(&mut numbers);
        numbers.dedup();
        Self::Specific(numbers)
    }

    /// Reads the field `version_policy` of Triton's configuration.
    pub fn from_triton(config: &mut PbtxtMessage) -> Result<Self> {
        let mut given = Vec::new();
        config.read_messages("version_policy", &mut |policy| {
            policy.read_messages("latest", &mut |latest| {
                // In a protocol buffer, 0 means that the number is not set.
                given.push(Self::Latest(latest.value("num_versions")?.unwrap_or(1).max(1)));
                Ok(())
            })?;
            policy.read_messages("all", &mut |_| {
                given.push(Self::All);
                Ok(())
            })?;
            policy.read_messages("specific", &mut |specific| {
                let numbers = specific.values("versions")?;
                ensure!(!numbers.is_empty(), InvalidInput, "`version_policy.specific` names no version");
                given.push(Self::specific(numbers));
                Ok(())
            })
        })?;
        ensure!(given.len() <= 1, InvalidInput, "`version_policy` takes only one of `latest`, `all` and `specific`");
        Ok(given.pop().unwrap_or_default())
    }

    pub fn allows_several(&self) -> bool {
        match self {
            Self::Latest(count) => *count > 1,
            Self::All => true,
            Self::Specific(numbers) => numbers.len() > 1,
        }
    }

    /// Says whether version `number` is to serve. `available` lists the versions that have a model, the highest first.
    pub fn selects(&self, number: u64, available: &[u64]) -> bool {
        match self {
            Self::Latest(count) => available.partition_point(|&other| other > number) < *count,
            Self::All => true,
            Self::Specific(numbers) => numbers.binary_search(&number).is_ok(),
        }
    }

    /// The `available` versions that are to serve, the highest first.
    pub fn select(&self, available: &[u64]) -> Vec<u64> {
        available.iter().copied().filter(|&number| self.selects(number, available)).collect_small()
    }
}

impl FromOptionValue for VersionPolicy {
    fn parse(value: &OptionValue) -> Result<Self> {
        let wrong = || value.is_not("a version policy; write \"all\", { latest = 2 } or { specific = [1, 3] }");
        match &value.data {
            ValueData::String(word) if word == "all" => return Ok(Self::All),
            ValueData::Table(_) => {}
            _ => return Err(wrong()),
        }
        let mut table = TableReader::new(value)?;
        let latest = table.get::<usize>("latest")?;
        let specific = table.get::<Vec<u64>>("specific")?;
        table.finish().map_err(|_| wrong())?;
        match (latest, specific) {
            (Some(count), None) if count > 0 => Ok(Self::Latest(count)),
            (None, Some(numbers)) if !numbers.is_empty() => Ok(Self::specific(numbers)),
            _ => Err(wrong()),
        }
    }
}
