//! The `usrun` command.

fn main() -> std::process::ExitCode {
    usrun::cli::main()
}
