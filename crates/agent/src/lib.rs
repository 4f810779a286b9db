//! Starts, watches, images and restores the ranks of one node.

pub fn run() -> std::process::ExitCode {
    std::process::ExitCode::FAILURE
}
