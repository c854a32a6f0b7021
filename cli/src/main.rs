fn main() -> std::process::ExitCode {
    shardfeed_cli::standalone().into()
}
