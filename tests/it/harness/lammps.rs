//! A LAMMPS run whose results are known to the last bit.

use std::time::Duration;

use super::{Flavor, Job, Launch, Mpi, PATIENCE, Site, installed, program_source};

/// On a busy machine, ranks that spin take ten times as long.
const LONG_RUN: Duration = PATIENCE.saturating_mul(4);
const STEPS_A_ROW: usize = 50;

pub struct Melt {
    arguments: Vec<String>,
    ranks: u32,
    table: Vec<String>,
    dump: String,
}

impl Melt {
    /// Runs it under `mpirun`, undisturbed. `None` if the test is to be skipped.
    pub fn new(ranks: u32, steps: usize) -> Option<Self> {
        let mpi = Mpi::find(Flavor::OpenMpi4).filter(|_| installed("lmp"))?;
        let input = program_source("melt.lmp").display().to_string();
        let arguments = ["-in", &input, "-var", "steps", &steps.to_string()].map(String::from);
        let site = Site::new();
        let mut mpirun = mpi.mpirun(ranks);
        mpirun.args(["--bind-to", "none", "--mca", "mpi_yield_when_idle", "1", "lmp"]);
        let job = site.spawn(mpirun.args(&arguments));
        let outcome = job.finish_within(LONG_RUN).success();
        let table = thermodynamics(&outcome.stdout);
        assert_eq!(table.len(), 1 + steps / STEPS_A_ROW + 1, "{outcome}");
        Some(Self { arguments: arguments.into(), ranks, table, dump: site.read("melt.dump") })
    }

    pub fn launch(&self, site: &Site) -> Launch {
        site.run("lmp").ranks(self.ranks).args(&self.arguments)
    }

    #[track_caller]
    pub fn wait_for_step(job: &Job, step: usize) {
        let reached = || (thermodynamics(&job.stdout()).len() > step / STEPS_A_ROW).then_some(());
        job.wait_for("more steps", reached);
    }

    #[track_caller]
    pub fn check_ending(&self, job: Job) {
        let site = job.site.clone();
        let outcome = job.finish_within(LONG_RUN).success();
        assert_eq!(thermodynamics(&outcome.stdout), self.table, "{outcome}");
        assert_eq!(thermodynamics(&site.read("log.lammps")), self.table, "{outcome}");
        assert!(site.read("melt.dump") == self.dump, "the dumps differ\n{outcome}");
    }
}

/// The rows of LAMMPS's thermodynamic table.
fn thermodynamics(output: &str) -> Vec<String> {
    let table = output.lines().skip_while(|line| !line.trim_start().starts_with("Step"));
    table.take_while(|line| !line.starts_with("Loop time")).map(String::from).collect()
}
