//! Recognises an MPI library from its file.

use std::fmt;
use std::path::{Path, PathBuf};

use belay_control::Problem;
use serde::Serialize;

use crate::elf::Elf;

/// How to get an MPICH that can load the provider.
pub(crate) const INSTALL_MPICH: &str = "install one with `conda create -p PREFIX -c conda-forge mpich` \
    (or, for C and C++ programs, `pip install --prefix PREFIX mpich`) and pass `--mpi PREFIX`";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    OpenMpi4,
    OpenMpi5,
    Mpich,
}

/// A shared library that implements MPI.
#[derive(Clone, Debug)]
pub struct Library {
    pub path: PathBuf,
    /// `None` for an MPI that Belay does not know.
    pub family: Option<Family>,
    version: Option<String>,
    loads_provider: bool,
    /// The library that links to PMIx: this one, or one of its components.
    pub pmix_client: Option<PathBuf>,
}

impl Library {
    /// `None` if the file is no MPI library.
    pub fn inspect(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let elf = Elf::read(&path).filter(|elf| elf.exports("PMPI_Init"))?;
        let open_mpi = elf.exported_text("ompi_version_string");
        let family = match &open_mpi {
            Some(version) if version.starts_with("4.1.") => Some(Family::OpenMpi4),
            Some(version) if version.starts_with("5.") => Some(Family::OpenMpi5),
            None if elf.exports("MPIR_Dup_fn") => Some(Family::Mpich),
            _ => None,
        };
        let component = |name| open_mpi.as_ref().and_then(|_| find_component(&path, &elf, name));
        let pmix_client = if elf.needs("libpmix.so") {
            Some(path.clone())
        } else {
            component("mca_pmix_ext3x.so")
        };
        let loads_provider = elf.needs("libfabric.so") || component("mca_mtl_ofi.so").is_some();
        let version = open_mpi.or_else(|| elf.exported_text("MPII_Version_string"));
        Some(Self { path, family, version, loads_provider, pmix_client })
    }

    /// The library's family, or why a program cannot be protected on it.
    pub fn protectable(&self) -> Result<Family, Problem> {
        let Some(family) = self.family else {
            return Err(Problem::new(format!("{self} is not an MPI that Belay can protect"))
                .hint("build the program with Open MPI 4.1, Open MPI 5 or MPICH 5"));
        };
        if !self.loads_provider {
            let cause =
                format!("{self} was built without libfabric, so it cannot load Belay's provider");
            return Err(Problem::new(cause).hint(match family {
                Family::Mpich => {
                    format!("the program runs unchanged on an MPICH that has it: {INSTALL_MPICH}")
                }
                _ => "use an Open MPI configured with `--with-ofi`, as Debian's is".to_owned(),
            }));
        }
        if family != Family::Mpich && self.pmix_client.is_none() {
            return Err(Problem::new(format!("{self} has no shared PMIx library to start from"))
                .hint("use an Open MPI configured with `--with-pmix=external`, as Debian's is"));
        }
        Ok(family)
    }

    /// Such as `Open MPI 4.1.4`.
    pub fn name(&self) -> String {
        let product = match (self.family, &self.version) {
            (Some(Family::Mpich), _) => "MPICH",
            (None, None) => "MPI",
            _ => "Open MPI",
        };
        self.version.as_ref().map_or(product.to_owned(), |version| format!("{product} {version}"))
    }
}

impl fmt::Display for Library {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(out, "{} ({})", self.name(), self.path.display())
    }
}

/// Open MPI keeps its components in `openmpi` beside the library; Debian moves and renames that.
fn find_component(library: &Path, elf: &Elf, name: &str) -> Option<PathBuf> {
    let beside = library.parent()?;
    [beside.to_owned(), beside.join("openmpi/lib")]
        .iter()
        .chain(&elf.runpath)
        .flat_map(|base| ["openmpi", "openmpi3"].map(|directory| base.join(directory).join(name)))
        .find(|path| path.is_file())
}
