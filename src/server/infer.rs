//! An inference, between the reading of its request and the writing of its answer.

use std::time::{Duration, Instant};

use prost::bytes::Bytes;

use super::classify::classify;
use super::describe;
use super::failure::{Failure, Result, failure, require};
use super::front::Front;
use super::repository::{Fit, Served};
use super::room::Room;
use crate::protocol::{datatype, tensor_bytes, wire_shape};
use crate::{Outputs, Tensor};

/// The most inputs, and the most outputs, that a request may list.
pub const MOST_TENSORS: usize = 1024;

#[derive(Default)]
pub struct Query {
    pub inputs: Vec<(String, Tensor)>,
    /// With none, it gets all.
    pub outputs: Vec<Wanted>,
    /// 1 is the highest, and 0 the model's default.
    pub priority: u64,
    pub timeout: Option<Duration>,
    /// How long the client will wait. Unlike `timeout`, it does not replace a shorter default.
    pub patience: Option<Duration>,
    /// Held until the model's queue, which has a limit of its own, has the inputs.
    pub room: Room,
}

#[derive(Default)]
pub struct Wanted {
    pub name: String,
    /// If not 0, it gets so many classes in place of the values.
    pub classes: u64,
    /// Over HTTP, whether it is to be sent as bytes.
    pub binary: Option<bool>,
}

pub struct Answer {
    pub version: u64,
    pub outputs: Vec<(Wanted, Values)>,
}

pub enum Values {
    Numbers(Tensor),
    Texts { shape: Vec<usize>, texts: Vec<String> },
}

impl Query {
    /// Takes one of the request's parameters. `number` is its value if that is a whole number from 0 up.
    pub fn set(&mut self, key: &str, number: Option<u64>) -> Result<()> {
        match key {
            "priority" => self.priority = count(key, number)?,
            "timeout" => self.timeout = Some(Duration::from_micros(count(key, number)?)).filter(|it| !it.is_zero()),
            "sequence_id" => require!(number == Some(0), Invalid, "sequences are not supported: models keep no state"),
            _ => {}
        }
        Ok(())
    }
}

impl Wanted {
    /// As [`Query::set`].
    pub fn set(&mut self, key: &str, number: Option<u64>) -> Result<()> {
        require!(key != "shared_memory_region", Invalid, "shared memory is not supported");
        if key == "classification" {
            self.classes = count(key, number)?;
        }
        Ok(())
    }
}

pub fn count(key: &str, number: Option<u64>) -> Result<u64> {
    number.ok_or_else(|| failure!(Invalid, "the parameter \"{key}\" must be a whole number from 0 up"))
}

impl Values {
    pub fn datatype(&self) -> &'static str {
        if let Self::Numbers(tensor) = self { datatype(tensor.dtype()) } else { "BYTES" }
    }

    pub fn shape(&self) -> &[usize] {
        match self {
            Self::Numbers(tensor) => tensor.shape(),
            Self::Texts { shape, .. } => shape,
        }
    }

    /// The bytes that it takes in memory.
    pub fn size(&self) -> usize {
        match self {
            Self::Numbers(tensor) => tensor.as_bytes().len(),
            Self::Texts { texts, .. } => texts.iter().map(|text| size_of::<String>() + text.len()).sum(),
        }
    }

    /// Each text follows its length.
    pub fn into_bytes(self) -> Bytes {
        match self {
            Self::Numbers(tensor) => tensor_bytes(tensor),
            Self::Texts { texts, .. } => texts
                .iter()
                .flat_map(|text| (text.len() as u32).to_le_bytes().into_iter().chain(text.bytes()))
                .collect(),
        }
    }
}

/// Answers `query`, or counts against the model that it could not be read. Dropping the call cancels the inference.
/// The answer comes with the room that it takes among the unread ones.
pub async fn infer(
    front: &Front,
    name: &str,
    version: &str,
    query: Result<Query>,
    began: Instant,
) -> Result<(Answer, Room)> {
    let refuse = |_: &Failure| front.repository.loaded(name).iter().for_each(|served| served.entry.tally.refuse());
    let Query { inputs, outputs, priority, timeout, patience, mut room } = query.inspect_err(refuse)?;
    // A number may take more bytes than it was sent in.
    room.grow_to(inputs.iter().map(|(_, tensor)| tensor.as_bytes().len()).sum())?;
    let arrived = Instant::now();
    let deadline = timeout.into_iter().chain(patience).min().and_then(|limit| arrived.checked_add(limit));

    // The inputs are checked and reshaped for one version. If a swap replaces it first, that is done again.
    let (served, inference) = loop {
        let served = front.repository.serve_inference(name, version, deadline).await?;
        check_outputs(&served, &outputs).inspect_err(refuse)?;
        let inputs = served.notes.faces.inward(&inputs).inspect_err(refuse)?;
        let scheduling = &served.notes.scheduling;
        let mut request = served.model.request().priority(scheduling.priority(priority));
        let timeouts = scheduling.timeouts(priority, timeout);
        if let Some(timeout) = timeouts.total.into_iter().chain(patience).min() {
            // The engine names the timeout in its error, so one that has hardly begun is passed on whole.
            let spent = Some(arrived.elapsed()).filter(|spent| spent.as_millis() > 0).unwrap_or_default();
            request = request.timeout(timeout.saturating_sub(spent));
        }
        if let Some(timeout) = timeouts.queue {
            request = request.queue_timeout(timeout);
        }
        if let Some(inference) = request.infer_pinned(inputs) {
            break (served, inference);
        }
    };
    drop(inputs);
    drop(room);
    // The threads of a mount are its host's, and are never kept awake.
    let results = if front.is_mounted { inference.await } else { served.entry.tempo.wait(inference).await }?;

    let answer = Answer { version: results.version(), outputs: select(&served, &results, outputs)? };
    let room = front.outgoing.reserve(answer.outputs.iter().map(|(_, values)| values.size()).sum())?;
    served.entry.tally.succeed(began.elapsed());
    Ok((answer, room))
}

fn check_outputs(served: &Served, wanted: &[Wanted]) -> Result<()> {
    let known = served.notes.shown(served.model.outputs()).map(|output| output.name());
    for (index, Wanted { name, .. }) in wanted.iter().enumerate() {
        let exists = known.clone().any(|known| known == name);
        require!(exists, Invalid, "the model has no output {name:?}; it has {:?}", Vec::from_iter(known));
        require!(wanted[..index].iter().all(|it| it.name != *name), Invalid, "output {name:?} is asked for twice");
    }
    Ok(())
}

/// The labels of an output. If its number of classes depends on the request, the load could not check them.
fn labels<'a>(served: &'a Served, output: &str, tensor: &Tensor) -> Result<&'a [String]> {
    let Some(labels) = served.notes.labels(output) else { return Ok(&[]) };
    let shape = wire_shape(tensor.shape());
    match labels.fit(&shape) {
        Fit::No { classes } => Err(failure!(Invalid, "{}", labels.misfit(output, &shape, classes))),
        Fit::Yes | Fit::Unknown => Ok(&labels.names),
    }
}

fn select(served: &Served, results: &Outputs, mut wanted: Vec<Wanted>) -> Result<Vec<(Wanted, Values)>> {
    if wanted.is_empty() {
        let shown = served.notes.shown(served.model.outputs());
        wanted.extend(shown.map(|output| Wanted { name: output.name().into(), ..Wanted::default() }));
    }
    let values = |wanted: Wanted| {
        let name = &wanted.name;
        let tensor = results.get(name).ok_or_else(|| failure!(Internal, "the model gave no output {name:?}"))?;
        let tensor = served.notes.faces.outward(name, tensor)?;
        let values = match wanted.classes {
            0 => Values::Numbers(tensor),
            count => classify(&tensor, count, describe::max_batch_size(served) > 0, labels(served, name, &tensor)?)?,
        };
        Ok((wanted, values))
    };
    wanted.into_iter().map(values).collect()
}
