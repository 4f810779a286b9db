//! The transports that are compared on one node, and the table of how they fared.

use std::ffi::OsStr;

use crate::Options;
use crate::harness::{Flavor, Job, Mpi, Site};
use crate::samples::Samples;
use crate::table::{self, Target};

/// Keeps UCX off the network, and spares each start 400 ms.
const UCX: &str = "UCX_TLS=self,sm UCX_MEM_EVENTS=no UCX_MEM_MMAP_HOOK_MODE=none";
/// Open MPI refuses a provider that cannot reach other nodes.
const LIBFABRIC_SHM: &str = "MPIR_CVAR_CH4_NETMOD=ofi MPIR_CVAR_NOLOCAL=1 FI_PROVIDER=shm";
const PEERS: [(&str, Flavor, &str); 5] = [
    ("Open MPI 4", Flavor::OpenMpi4, "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,vader"),
    ("Open MPI 5", Flavor::OpenMpi5, "OMPI_MCA_pml=ob1 OMPI_MCA_btl=self,sm"),
    ("MPICH 5", Flavor::Mpich5, ""),
    ("MPICH 4 on UCX", Flavor::Mpich4, ""),
    ("libfabric shm", Flavor::Mpich5, LIBFABRIC_SHM),
];

pub struct Side {
    pub name: String,
    pub mpi: Mpi,
    pub is_belay: bool,
    /// Words of the form `NAME=value`.
    variables: String,
}

impl Side {
    /// Belay under each chosen MPI, then the peers.
    pub fn all(options: &Options) -> Vec<Self> {
        let mut sides = Vec::new();
        for mpi in options.mpis() {
            sides.push(Self::belay(&mpi, ""));
            sides.extend(options.variant.iter().map(|variables| Self::belay(&mpi, variables)));
        }
        for (name, flavor, variables) in PEERS {
            sides.extend(Mpi::find(flavor).map(|mpi| Self::peer(name, mpi, variables)));
        }
        sides
    }

    pub fn belay(mpi: &Mpi, variables: &str) -> Self {
        let name = format!("Belay, {} {variables}", mpi.flavor.name()).trim_end().into();
        Self { name, mpi: mpi.clone(), is_belay: true, variables: variables.into() }
    }

    pub fn peer(name: &str, mpi: Mpi, variables: &str) -> Self {
        Self { name: name.into(), mpi, is_belay: false, variables: format!("{UCX} {variables}") }
    }

    pub fn start(&self, site: &Site, ranks: u32, program: &OsStr, arguments: &[&str]) -> Job {
        let variables = (self.variables.split_whitespace())
            .map(|word| word.split_once('=').expect("a variable is given as NAME=value"));
        if !self.is_belay {
            let mut mpirun = self.mpi.mpirun(ranks);
            return site.spawn(mpirun.envs(variables).arg(program).args(arguments));
        }
        // Protection is on, but no checkpoint falls within the run.
        let launch = site.run(program).ranks(ranks).every("1h").args(arguments);
        let launch = variables.fold(launch, |launch, (name, value)| match name {
            "BELAY" => launch.under(&["sh", "-c", r#"shift; exec "$0" "$@""#, value]),
            _ => launch.env(name, value),
        });
        launch.start()
    }
}

/// The order of `count` sides in a round: each round starts elsewhere, and every other goes back.
pub fn turns(count: usize, round: u32) -> impl Iterator<Item = usize> {
    let round = round as usize;
    (0..count).map(move |turn| (round + [turn, count - turn][round % 2]) % count)
}

pub fn heading(title: &str, sides: &[Side]) {
    let (ours, peers): (Vec<_>, Vec<_>) = sides.iter().partition(|side| side.is_belay);
    let peers: Vec<_> = peers.iter().map(|side| side.name.as_str()).collect();
    let peers = peers.join(" / ");
    let mut columns = vec!["", "fastest peer"];
    columns.extend(ours.iter().map(|side| side.name.as_str()));
    columns.extend(["target", &peers]);
    table::heading(title, &columns);
}

/// Sets each of Belay's sides against the peer with the least median.
pub fn row(label: &str, sides: &[Side], times: &[Samples], target: Target) {
    let (ours, peers): (Vec<_>, Vec<_>) = sides.iter().zip(times).partition(|it| it.0.is_belay);
    let (fastest, best) = (peers.iter())
        .min_by(|one, other| one.1.median().total_cmp(&other.1.median()))
        .expect("each MPI is its own peer");
    let mut cells = vec![label.to_owned(), format!("{} {best}", fastest.name)];
    cells.extend(ours.iter().map(|(_, own)| {
        format!("{own}: {:.2} {}", own.over(best).median(), target.verdict(own, best))
    }));
    let medians: Vec<_> = peers.iter().map(|(_, times)| times.brief()).collect();
    cells.extend([target.to_string(), medians.join(" / ")]);
    table::row(&cells);
}
