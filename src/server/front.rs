//! What both protocols share: the server's state, its readiness, and who may do what.

use std::net::SocketAddr;
use std::ops::Deref;
use std::sync::Arc;
use std::time::{Duration, Instant};

use subtle::ConstantTimeEq;
use tokio::sync::watch;

use super::access::Provenance;
use super::failure::{Result, require};
use super::observe::Traffic;
use super::repository::{Repository, Standing, Survey};
use super::room::ByteLimit;
use super::unread::AnswerLimit;
use crate::Health;

/// [`ServerBuilder`](super::ServerBuilder) says what each means.
pub struct Settings {
    pub token: Option<String>,
    pub model_control: Option<bool>,
    pub allowed_hosts: Vec<String>,
    pub strict_readiness: bool,
    pub triton_metrics: bool,
    pub max_body: usize,
    pub max_incoming: usize,
    pub max_outgoing: Option<usize>,
    pub client_timeout: Duration,
    pub idle_timeout: Duration,
    pub drain_timeout: Duration,
    pub max_connections: usize,
    pub workers: usize,
}

impl Settings {
    pub fn max_outgoing(&self) -> usize {
        self.max_outgoing.unwrap_or(self.max_incoming / 2)
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    Serving,
    /// It still serves, and says that it is not ready.
    Draining,
    /// Connections end once they have their answers.
    Closing,
}

pub struct Shared {
    pub repository: Repository,
    pub settings: Settings,
    pub traffic: Traffic,
    pub started: Instant,
    pub incoming: Arc<ByteLimit>,
    pub outgoing: AnswerLimit,
    stage: watch::Sender<Stage>,
}

impl Shared {
    pub fn new(repository: Repository, settings: Settings) -> Self {
        Self {
            repository,
            traffic: Traffic::default(),
            started: Instant::now(),
            incoming: ByteLimit::new(settings.max_incoming, "too many large requests are arriving at once; try again"),
            outgoing: AnswerLimit::new(settings.max_outgoing()),
            stage: watch::Sender::new(Stage::Serving),
            settings,
        }
    }

    pub fn advance(&self, stage: Stage) {
        self.stage.send_modify(|current| *current = stage.max(*current));
    }

    pub fn closing(&self) -> impl Future<Output = ()> + Send + use<> {
        let mut stage = self.stage.subscribe();
        async move { drop(stage.wait_for(|&stage| stage == Stage::Closing).await) }
    }

    pub fn is_ready(&self) -> bool {
        self.unready(&self.repository.survey()).is_none()
    }

    /// Why requests should go elsewhere, if they should.
    pub fn unready(&self, survey: &Survey) -> Option<String> {
        if *self.stage.borrow() != Stage::Serving || survey.engine.health == Health::Stopped {
            return Some("it is shutting down".into());
        } else if survey.starting {
            return Some("its models are loading".into());
        } else if let Some(device) = survey.engine.devices.iter().find(|device| device.health == Health::Recovering) {
            return Some(format!("{} is being rebuilt", device.id));
        }
        let mut due = survey.models.iter().filter(|model| model.is_due);
        let sick = due.clone().find(|model| model.standing != Standing::Ready)?;
        let others_serve = !self.settings.strict_readiness && due.any(|model| model.standing == Standing::Ready);
        (!others_serve).then(|| format!("model \"{}\" cannot serve", sick.name))
    }

    /// `given` is the token that a call came with.
    pub fn check_token(&self, given: Option<&[u8]>) -> Result<()> {
        let Some(token) = &self.settings.token else { return Ok(()) };
        require!(given.is_some(), Unauthorized, "this server needs the header \"Authorization: Bearer TOKEN\"");
        require!(bool::from(token.as_bytes().ct_eq(given.unwrap_or_default())), Unauthorized, "the token is wrong");
        Ok(())
    }
}

/// What follows `scheme` in an `Authorization` header.
pub fn credentials<'a>(header: &'a [u8], scheme: &str) -> Option<&'a [u8]> {
    let (name, rest) = header.split_at_checked(scheme.len())?;
    (name.eq_ignore_ascii_case(scheme.as_bytes()) && rest.starts_with(b" ")).then(|| rest.trim_ascii())
}

/// The server as one listener or mount shows it.
#[derive(Clone)]
pub struct Front {
    shared: Arc<Shared>,
    model_control: bool,
    /// Whether only its loopback address protects it, because there is no token.
    trusts_loopback: bool,
    pub is_mounted: bool,
}

impl Front {
    /// Who can reach a mount is not known, so it has no `address`.
    pub fn new(shared: &Arc<Shared>, address: Option<SocketAddr>) -> Self {
        let Settings { token, model_control, .. } = &shared.settings;
        let is_local = address.is_some_and(|address| address.ip().to_canonical().is_loopback());
        let model_control = model_control.unwrap_or(is_local || token.is_some());
        let trusts_loopback = is_local && token.is_none();
        Self { shared: shared.clone(), model_control, trusts_loopback, is_mounted: address.is_none() }
    }

    pub fn check_provenance(&self, provenance: &Provenance) -> Result<()> {
        if self.trusts_loopback { provenance.check(&self.settings.allowed_hosts) } else { Ok(()) }
    }

    /// Whether a call may load or unload. `headers` are the names of all its headers.
    pub fn check_control<'h>(&self, provenance: &Provenance, headers: impl Iterator<Item = &'h str>) -> Result<()> {
        require!(
            self.model_control,
            Forbidden,
            "loading and unloading are off on this address; the server needs a token, or model control turned on"
        );
        let is_page = provenance.origin.is_some() && self.settings.token.is_none();
        require!(!is_page, Forbidden, "without a token, web pages may not load or unload models");
        let is_by_default = self.trusts_loopback && self.settings.model_control.is_none();
        require!(
            !(is_by_default && provenance.is_proxied(headers)),
            Forbidden,
            "this call came through a proxy; to load or unload, the server needs a token, or model control turned on"
        );
        Ok(())
    }
}

impl Deref for Front {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.shared
    }
}
