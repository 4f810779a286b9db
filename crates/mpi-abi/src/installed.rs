//! Looks for MPI libraries where the user's environment points.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::Library;
use crate::product::Interface;
use crate::surroundings::Surroundings;

/// The last two are Intel MPI's and Cray MPICH's.
const LIBRARY_DIRECTORIES: [&str; 5] =
    ["lib", "lib64", "lib/x86_64-linux-gnu", "lib/release", "lib-abi-mpich"];

/// Every MPI that the environment leads to, then the system's, each once.
pub fn installed_mpis(
    environment: &[(OsString, OsString)],
    working_directory: &Path,
) -> Vec<Library> {
    let directories = search_path(Surroundings { environment, working_directory });
    libraries_in(directories, &all_names()).collect()
}

/// Those with this interface that Belay can protect, the likeliest first: in these `directories`,
/// then where the environment leads.
pub fn usable(
    interface: Interface,
    mut directories: Vec<PathBuf>,
    surroundings: Surroundings<'_>,
) -> impl Iterator<Item = Library> {
    directories.extend(search_path(surroundings));
    libraries_in(directories, interface.parts()[0])
        .filter(move |mpi| mpi.interface() == Some(interface) && mpi.protectable().is_ok())
}

/// The MPIs under an installation prefix, or in that very directory.
pub fn under(prefix: &Path) -> Vec<Library> {
    let directories = library_directories(prefix).chain([prefix.to_owned()]).collect();
    libraries_in(directories, &all_names()).collect()
}

fn all_names() -> Vec<&'static str> {
    Interface::ALL.map(|interface| interface.parts()[0]).concat()
}

fn search_path(surroundings: Surroundings<'_>) -> Vec<PathBuf> {
    let environments = ["CONDA_PREFIX", "VIRTUAL_ENV", "I_MPI_ROOT", "CRAY_MPICH_DIR"]
        .into_iter()
        .flat_map(|name| surroundings.directories(name));
    let with_tools = surroundings.directories("PATH").filter_map(|directory| {
        let mut tools = ["mpichversion", "mpiexec"].into_iter();
        let tool = tools.find_map(|tool| directory.join(tool).canonicalize().ok())?;
        Some(tool.parent()?.parent()?.to_owned())
    });
    let prefixes = environments.chain(with_tools);
    (prefixes.flat_map(|prefix| library_directories(&prefix)))
        .chain(surroundings.directories("LD_LIBRARY_PATH"))
        .chain(library_directories(Path::new("/usr")))
        .collect()
}

fn library_directories(prefix: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    LIBRARY_DIRECTORIES.map(|directory| prefix.join(directory)).into_iter()
}

fn libraries_in(
    directories: Vec<PathBuf>,
    names: &[&str],
) -> impl Iterator<Item = Library> + use<> {
    let mut files = Vec::new();
    for directory in directories {
        for file in names.iter().filter_map(|name| directory.join(name).canonicalize().ok()) {
            if !files.contains(&file) {
                files.push(file);
            }
        }
    }
    files.into_iter().filter_map(|file| Library::inspect(&file))
}
