//! `belay measure`.

mod network;
mod speed;

use clap::Subcommand;

use super::Outcome;

pub const HELP: &str = "Example:
  belay measure speed --hosts n[1-4] -n 64
  belay measure network --hosts n1,n2 --html network.html";

#[derive(Subcommand)]
pub enum Quantity {
    /// Each link's latency, bandwidth, overlap and LogGP parameters, beside the MPI's own
    #[command(after_help = network::HELP)]
    Network(network::Arguments),
    /// Each node's relative speed with all its cores busy, and the ranks that it would get
    #[command(after_help = speed::HELP)]
    Speed(speed::Arguments),
}

pub fn run(quantity: Quantity) -> Outcome {
    match quantity {
        Quantity::Network(arguments) => network::run(arguments),
        Quantity::Speed(arguments) => speed::run(arguments),
    }
}
