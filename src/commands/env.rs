//! `belay env`.

use std::collections::BTreeMap;

use belay_mpi_abi::settings::provider_settings;

use super::{Format, Outcome};
use crate::PAYLOAD;

pub const HELP: &str = "Nothing is checkpointed: this is only Belay's message layer.

Example:
  eval \"$(belay env)\" && mpirun -n 4 ./simulate";

pub fn run(format: &Format) -> Outcome {
    let provider_path = PAYLOAD.extract()?.to_string_lossy().into_owned();
    let variables: BTreeMap<_, _> = provider_settings()
        .map(|setting| (setting.name, setting.value))
        .chain([("FI_PROVIDER_PATH", provider_path.as_str())])
        .collect();
    format.print(&variables, |variables| {
        let export =
            |(name, value): (_, &&str)| format!("export {name}='{}'", value.replace('\'', r"'\''"));
        variables.iter().map(export).collect()
    })
}
