//! The `vkserve` command line, with one file for each subcommand.

mod bench;
mod demo;
mod devices;
mod inspect;
mod log;
mod model_arg;
mod npy;
mod options;
mod print;
mod run;
mod save;
mod serve;
mod signals;
mod text;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::{ArgAction, Parser, Subcommand};

#[derive(Parser)]
#[command(version, about)]
struct Arguments {
    #[command(subcommand)]
    command: Command,

    /// Log what the engine does to stderr; twice for more
    #[arg(short, long, global = true, action = ArgAction::Count, display_order = 100)]
    verbose: u8,
}

#[derive(Subcommand)]
enum Command {
    /// Put models under load, and report throughput and latency
    Bench(Box<bench::BenchArgs>),
    /// Give each text the labels of a classifier
    Classify(text::ClassifyArgs),
    /// Host three bundled models under load, with a hot swap and evictions; needs no network and no GPU
    Demo(demo::DemoArgs),
    /// List every adapter with its kernel tier, or why it is not used
    Devices(devices::DevicesArgs),
    /// Turn each text into a vector
    Embed(text::EmbedArgs),
    /// Show a model's inputs, outputs, operators and memory, what runs where, and whether it is batched
    Inspect(inspect::InspectArgs),
    /// Order texts by how well they answer a query
    Rerank(text::RerankArgs),
    /// Run a model once on arrays from .npy files
    Run(run::RunArgs),
    /// Serve models over HTTP and gRPC, to the clients of Triton, KServe, OpenAI and Cohere
    Serve(Box<serve::ServeArgs>),
}

/// Exits with 0 on success, 1 after a failure, and 2 (inside clap) on bad usage.
pub fn main() -> ExitCode {
    let Arguments { command, verbose } = Arguments::parse();
    match &command {
        Command::Serve(serve) => log::start_for_server(verbose, serve.log),
        _ => log::start(verbose),
    }

    // anstream strips the styles unless stdout is a terminal that wants them.
    let out = &mut anstream::stdout();
    let outcome = match command {
        Command::Bench(bench) => bench.execute(out),
        Command::Classify(classify) => classify.execute(out),
        Command::Demo(demo) => demo.execute(out),
        Command::Devices(devices) => devices.execute(out),
        Command::Embed(embed) => embed.execute(out),
        Command::Inspect(inspect) => inspect.execute(out),
        Command::Rerank(rerank) => rerank.execute(out),
        Command::Run(run) => run.execute(out),
        Command::Serve(serve) => serve.execute(out),
    };
    match outcome.and_then(|()| Ok(out.flush()?)) {
        Ok(()) => ExitCode::SUCCESS,
        // The reader has all that it wants, as in `vkserve devices | head -1`.
        Err(error) if error.downcast_ref().map(io::Error::kind) == Some(io::ErrorKind::BrokenPipe) => ExitCode::SUCCESS,
        Err(error) => {
            print::eprint_line(format_args!("{}: {error:#}", print::styled(print::BAD, "error")));
            ExitCode::FAILURE
        }
    }
}
