//! `vkserve serve`: starts a server from flags, and drains it on a signal.

use std::io::Write;
use std::net::{SocketAddr, ToSocketAddrs};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use clap::{Args, ValueEnum};
use humantime::parse_duration;
use tracing::{info, warn};
use vkserve::Engine;
use vkserve::cli_support::raise_open_file_limit;
use vkserve::server::{Loading, Server, ServerBuilder};

use super::model_arg;
use super::options::{OptionFlags, if_given, one_of, parse_size, read_token};
use super::signals::Signals;
use crate::letter_case::CaseInsensitiveNames;

const LOADING: &[(&str, Loading)] =
    &[("start", Loading::AtStart), ("request", Loading::OnRequest), ("first-use", Loading::OnFirstUse)];

#[derive(Args)]
pub struct ServeArgs {
    #[arg(value_name = "PATH", required = true)]
    #[arg(
        help = "A folder of models, a model's file, a checkpoint's folder, or hf:OWNER/REPO[@REVISION][/FILE]; NAME=PATH names one model"
    )]
    paths: Vec<PathBuf>,

    /// Where to listen for HTTP, or off
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8000", value_parser = parse_address)]
    http: ListenAddress,

    /// Where to listen for gRPC, or off
    #[arg(long, value_name = "ADDR", default_value = "127.0.0.1:8001", value_parser = parse_address)]
    grpc: ListenAddress,

    /// When models are loaded: all at the start, when a client asks for the load, or also on first use
    #[arg(long, value_name = "WHEN", default_value = "start", value_parser = one_of(LOADING))]
    load: Loading,

    /// Swap a model once its changed files are whole, looking this often [default: 1s]
    #[arg(long, value_name = "INTERVAL", value_parser = parse_duration)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "1s")]
    watch: Option<Duration>,

    /// Demand the bearer token in this file of every call but health checks [default: $VKSERVE_TOKEN, if set]
    #[arg(long, value_name = "FILE")]
    token_file: Option<PathBuf>,

    /// Whether clients may load and unload models [default: on with a token, and on loopback but not through a proxy]
    #[arg(long, value_name = "SWITCH", value_parser = one_of(&[("on", true), ("off", false)]))]
    model_control: Option<bool>,

    /// Without a token, loopback refuses a Host or Origin that is not this machine; allow this name too. May be repeated
    #[arg(long, value_name = "NAME")]
    allow_host: Vec<String>,

    /// Be unready if any model cannot serve, and not only if none can
    #[arg(long)]
    strict_readiness: bool,

    /// Add Triton's nv_inference_* series to /metrics
    #[arg(long)]
    triton_metrics: bool,

    /// How the log on stderr is written; -v adds a line for each request
    #[arg(long, value_name = "FORMAT", default_value = "text")]
    pub log: LogFormat,

    #[command(flatten)]
    limits: LimitArgs,

    #[command(flatten)]
    options: OptionFlags,
}

#[derive(Args)]
#[command(next_help_heading = "Limits")]
struct LimitArgs {
    /// The largest request, also once it is decompressed [default: 256MiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_body: Option<u64>,

    /// The most bytes of all requests that have not reached their model's queue [default: 2GiB]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_incoming: Option<u64>,

    /// The most bytes of all answers that clients have not read [default: half of the limit on requests]
    #[arg(long, value_name = "SIZE", value_parser = parse_size)]
    max_outgoing: Option<u64>,

    /// The most open connections [default: 4096]
    #[arg(long, value_name = "N")]
    max_connections: Option<usize>,

    /// How long a client may stall in sending a request or in reading an answer [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    client_timeout: Option<Duration>,

    /// How long a connection stays open without a request [default: 5m]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    idle_timeout: Option<Duration>,

    /// How long to go on serving after SIGTERM, unready, while load balancers turn away
    #[arg(long, value_name = "DURATION", default_value = "0s", value_parser = parse_duration)]
    drain_delay: Duration,

    /// How long to wait after that for the requests under way [default: 30s]
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    drain_timeout: Option<Duration>,

    /// The threads that serve connections [default: one for every two cores, 8 at most]
    #[arg(long, value_name = "N")]
    workers: Option<usize>,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum LogFormat {
    Text,
    Json,
}

#[derive(Clone)]
struct ListenAddress {
    /// `None` for `off`.
    socket: Option<SocketAddr>,
    /// The text that was typed, if it is a host name for loopback. Clients will send that name as `Host`.
    loopback_name: Option<String>,
}

impl ServeArgs {
    pub fn execute(&self, out: &mut dyn Write) -> Result<()> {
        ensure!(self.http.socket.or(self.grpc.socket).is_some(), "--http and --grpc are both off");
        let token = read_token(self.token_file.as_deref())?;
        let is_unprotected =
            [self.http.socket, self.grpc.socket].iter().flatten().any(|socket| !socket.ip().is_loopback())
                && token.is_none();
        let open_files = raise_open_file_limit();
        let engine = self.options.start_engine()?;
        let mut builder = self.builder(&engine);
        for path in &self.paths {
            builder = add_path(builder, path, &self.options)?;
        }
        // Signals are caught only from here on, so that Ctrl-C can still interrupt a download.
        let mut signals = Signals::catch().context("cannot catch signals")?;
        let server = if_given(builder, token, ServerBuilder::token).start()?;

        for (scheme, address) in [("http", server.http_address()), ("grpc", server.grpc_address())] {
            // A closed stdout does not stop the server.
            let _ = address.iter().try_for_each(|address| writeln!(out, "listening on {scheme}://{address}"));
        }
        info!(open_files, "listening");
        let stats = engine.stats();
        for device in &stats.devices {
            info!(device = device.id, name = device.name, notes = ?device.notes, "opened");
        }
        for adapter in &stats.passed_over {
            info!(adapter = adapter.name, reason = adapter.reason, "not used");
        }
        if is_unprotected {
            warn!("there is no token, so anyone who can reach the server can run its models");
        }

        signals.wait();
        info!("draining");
        server.drain();
        signals.exit_on_next()?;
        std::thread::sleep(self.limits.drain_delay);
        server.shutdown();
        let report = engine.shutdown().wait()?;
        info!(refused_requests = report.refused_requests, stuck_threads = report.stuck_threads, "stopped");
        Ok(())
    }

    fn builder(&self, engine: &Engine) -> ServerBuilder {
        let limits = &self.limits;
        let model_options = self.options.model.clone();
        let mut builder = Server::builder(engine)
            .loading(self.load)
            .strict_readiness(self.strict_readiness)
            .triton_metrics(self.triton_metrics)
            .defaults(move |spec| model_options.apply(spec));
        builder = if_given(builder, self.http.socket, ServerBuilder::http);
        builder = if_given(builder, self.grpc.socket, ServerBuilder::grpc);
        builder = if_given(builder, self.watch, ServerBuilder::watch);
        builder = if_given(builder, self.model_control, ServerBuilder::model_control);
        let names = self.allow_host.iter().chain(&self.http.loopback_name).chain(&self.grpc.loopback_name);
        for name in names {
            builder = builder.allow_host(name);
        }
        builder = if_given(builder, limits.max_body, ServerBuilder::max_body);
        builder = if_given(builder, limits.max_incoming, ServerBuilder::max_incoming);
        builder = if_given(builder, limits.max_outgoing, ServerBuilder::max_outgoing);
        builder = if_given(builder, limits.max_connections, ServerBuilder::max_connections);
        builder = if_given(builder, limits.client_timeout, ServerBuilder::client_timeout);
        builder = if_given(builder, limits.idle_timeout, ServerBuilder::idle_timeout);
        builder = if_given(builder, limits.drain_timeout, ServerBuilder::drain_timeout);
        if_given(builder, limits.workers, ServerBuilder::workers)
    }
}

/// Adds one PATH argument. A folder is a repository, unless it is given a name or holds a model's configuration.
///
/// A hub repository with an ONNX file and a checkpoint is served from both, the second for text. That is left out if
/// `options` name tensors, since they would be the ONNX file's.
fn add_path(builder: ServerBuilder, argument: &Path, options: &OptionFlags) -> Result<ServerBuilder> {
    let named = argument.to_str().filter(|_| !argument.exists()).and_then(|text| text.split_once('='));
    let (name, model) = named.map_or((None, argument), |(name, path)| (Some(name.to_owned()), Path::new(path)));
    let path = model_arg::locate(model, Path::new(""))?;
    let name = match name {
        Some(name) => name,
        None if !path.is_dir() => model_arg::name(model),
        None if has_configuration(&path) => model_arg::name(&path.canonicalize()?),
        None => return Ok(builder.repository(path)),
    };
    let is_onnx = path.extension().is_some_and(|extension| extension == "onnx");
    let for_text = (is_onnx && !options.name_tensors()).then(|| model_arg::locate_for_text(model)).transpose()?;
    let builder = builder.model(&name, &path);
    Ok(match for_text {
        Some(checkpoint) if checkpoint != path => builder.text_model(&name, checkpoint),
        _ => builder,
    })
}

fn has_configuration(folder: &Path) -> bool {
    let names = CaseInsensitiveNames::in_folder(folder);
    let has = |name: &str| !names.matching(name.as_ref()).is_empty();
    let is_checkpoint = has("config.json") && (has("model.safetensors") || has("model.safetensors.index.json"));
    has("config.pbtxt") || has("config.toml") || is_checkpoint
}

fn parse_address(text: &str) -> Result<ListenAddress, &'static str> {
    let address = || text.to_socket_addrs().ok()?.min_by_key(SocketAddr::is_ipv6);
    let hint = "write a host and a port, as in 0.0.0.0:8000 or [::1]:8000, or off";
    let socket = if text == "off" { None } else { Some(address().ok_or(hint)?) };
    let is_loopback = socket.is_some_and(|socket| socket.ip().is_loopback());
    let loopback_name = (is_loopback && text.parse::<SocketAddr>().is_err()).then(|| text.into());
    Ok(ListenAddress { socket, loopback_name })
}
