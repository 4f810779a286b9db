//! Recognises an MPI library from its file.

use std::fmt;
use std::path::{Path, PathBuf};

use belay_control::Problem;
use serde::Serialize;

use crate::elf::Elf;
use crate::parts::{Part, crays_part};
use crate::product::{Interface, Product};

/// Where Intel MPI's own libfabric is, from its `libmpi`: in PyPI's and conda's packages, and in
/// oneAPI since and before 2024.
const INTELS_LIBFABRIC: [&str; 5] = [
    ".",
    "libfabric",
    "../opt/mpi/libfabric/lib",
    "../../opt/mpi/libfabric/lib",
    "../../libfabric/lib",
];

/// The MPIs that take the same settings.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Family {
    OpenMpi4,
    OpenMpi5,
    /// MPICH, and MVAPICH from version 4 on.
    Mpich,
    IntelMpi,
}

impl Family {
    /// Whether its handles are MPICH's, and it starts from PMI-1.
    pub fn is_like_mpich(self) -> bool {
        matches!(self, Self::Mpich | Self::IntelMpi)
    }
}

/// A shared library that implements MPI.
#[derive(Clone, Debug)]
pub struct Library {
    pub path: PathBuf,
    pub(crate) product: Product,
    version: Option<String>,
    loads_provider: bool,
    /// Tells MVAPICH 4 from 3, neither of which need export its version.
    has_mpi_4: bool,
    /// The library that links to PMIx: this one, or one of its components.
    pub pmix_client: Option<PathBuf>,
}

impl Library {
    /// Whether its `rdma` component waits for a lock that it holds, at the first access to a
    /// dynamic window.
    pub fn hangs_in_dynamic_rdma_windows(&self) -> bool {
        let is_faulty = |version| ["4.1.1", "4.1.2", "4.1.3", "4.1.4"].contains(&version);
        matches!(self.product, Product::OpenMpi) && self.version.as_deref().is_some_and(is_faulty)
    }

    /// `None` if the file is no MPI library.
    pub fn inspect(path: &Path) -> Option<Self> {
        let path = path.canonicalize().ok()?;
        let elf = Elf::read(&path).filter(|elf| elf.exports("PMPI_Init"))?;
        let (mut product, version) = Product::of(&elf);
        let file = path.file_name()?.to_string_lossy();
        if file.starts_with("libmpi_abi") {
            product = Product::StandardAbi;
        } else if crays_part(&file).is_some() {
            product = Product::CrayMpich;
        }
        let component =
            |name| (product == Product::OpenMpi).then(|| find_component(&path, &elf, name))?;
        let pmix_client = if elf.needs("libpmix.so") {
            Some(path.clone())
        } else {
            component("mca_pmix_ext3x.so")
        };
        // Intel MPI loads libfabric by hand.
        let loads_provider = product == Product::IntelMpi
            || elf.needs("libfabric.so")
            || component("mca_mtl_ofi.so").is_some();
        let has_mpi_4 = elf.exports("PMPI_Session_init");
        Some(Self { path, product, version, loads_provider, has_mpi_4, pmix_client })
    }

    /// The library's family, or why a program cannot be protected on it.
    pub fn protectable(&self) -> Result<Family, Problem> {
        let refuse = |why: &str| Err(Problem::new(format!("{self} {why}")).hint(self.remedy()));
        let family = match (self.product, self.series()) {
            (Product::OpenMpi, Some((4, 1))) => Family::OpenMpi4,
            (Product::OpenMpi, Some((5, _))) => Family::OpenMpi5,
            (Product::Mpich, _) => Family::Mpich,
            (Product::IntelMpi, Some((..2021, _))) => return refuse("is too old for Belay"),
            (Product::IntelMpi, _) => Family::IntelMpi,
            (Product::Mvapich, _) if self.loads_provider && !self.has_mpi_4 => {
                return refuse("is too old for Belay");
            }
            (Product::Mvapich, _) => Family::Mpich,
            (Product::CrayMpich, _) => {
                return refuse("starts only through Cray's own PMI, which Belay does not serve");
            }
            (Product::StandardAbi, _) => {
                return Err(Problem::new(format!(
                    "{self} has the standard ABI, which Belay lacks"
                ))
                .hint("build the program with the same MPI's plain `mpicc`, for its `libmpi`"));
            }
            (Product::OpenMpi | Product::Unknown, _) => {
                return refuse("is not an MPI that Belay can protect");
            }
        };
        if !self.loads_provider {
            return refuse(
                "was built without a shared libfabric, so it cannot load Belay's provider",
            );
        }
        if !family.is_like_mpich() && self.pmix_client.is_none() {
            return refuse("has no shared PMIx library to start from");
        }
        Ok(family)
    }

    fn remedy(&self) -> String {
        match self.interface() {
            Some(interface) => interface.remedy(),
            None => "build the program with Open MPI 4.1 or 5, MPICH 5 or Intel MPI".to_owned(),
        }
    }

    /// `None` if no MPI that Belay can protect has the same.
    pub(crate) fn interface(&self) -> Option<Interface> {
        let differs =
            self.product == Product::OpenMpi && !matches!(self.series(), Some((3..=5, _)));
        self.product.interface().filter(|_| !differs)
    }

    /// Whether its binary interface is Open MPI's or else MPICH's; `None` if it is neither.
    pub fn is_open_mpi(&self) -> Option<bool> {
        self.interface().map(|interface| interface == Interface::OpenMpi)
    }

    /// The major and the minor version.
    pub(crate) fn series(&self) -> Option<(u32, u32)> {
        let mut numbers = self.version.as_ref()?.split(|it: char| !it.is_ascii_digit());
        let mut next = || numbers.next()?.parse().ok();
        Some((next()?, next().unwrap_or(0)))
    }

    /// Such as `Open MPI 4.1.4`.
    pub fn name(&self) -> String {
        let product = self.product;
        self.version.as_ref().map_or(product.to_string(), |version| format!("{product} {version}"))
    }

    /// One of the libraries that come with it. Intel MPI may keep its own a level further down.
    pub(crate) fn part(&self, names: &[&str]) -> Option<PathBuf> {
        let is_itself = |own: Part| own == names;
        if self.interface().is_some_and(|interface| is_itself(interface.parts()[0])) {
            return Some(self.path.clone());
        }
        let levels = if self.product == Product::IntelMpi { 2 } else { 1 };
        (self.path.ancestors().skip(1).take(levels))
            .flat_map(|directory| names.iter().map(|name| directory.join(name)))
            .find(|path| path.is_file())
    }

    /// The libfabric that Intel MPI comes with, and finds only if its `vars.sh` has been read.
    pub fn own_libfabric(&self) -> Option<PathBuf> {
        let beside = self.path.parent().filter(|_| self.product == Product::IntelMpi)?;
        let file = |directory| beside.join(directory).join("libfabric.so.1").canonicalize().ok();
        INTELS_LIBFABRIC.into_iter().find_map(file)
    }
}

impl Interface {
    /// How to get an MPI with this interface that can load the provider.
    pub(crate) fn remedy(self) -> String {
        let (needs, package) = match self {
            Self::Mpich => ("libfabric", "mpich"),
            Self::OpenMpi => ("`--with-ofi --with-pmix=external`", "openmpi"),
        };
        format!(
            "the program runs unchanged on an {self} built with {needs}: install one with \
             `conda create -p PREFIX -c conda-forge {package}` and pass `--mpi PREFIX`"
        )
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
