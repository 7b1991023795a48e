//! The `vkserve` command.

mod charset;
mod cli;
mod letter_case;

fn main() -> std::process::ExitCode {
    cli::main()
}
