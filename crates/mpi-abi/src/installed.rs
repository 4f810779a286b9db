//! Looks for MPI libraries where the user's environment points.

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use crate::Library;
use crate::surroundings::Surroundings;

pub const MPICH_NAMES: [&str; 2] = ["libmpi.so.12", "libmpich.so.12"];
const OPEN_MPI_NAME: &str = "libmpi.so.40";

const LIBRARY_DIRECTORIES: [&str; 3] = ["lib", "lib64", "lib/x86_64-linux-gnu"];

/// Every MPI that the environment leads to, then the system's, each once.
pub fn installed_mpis(
    environment: &[(OsString, OsString)],
    working_directory: &Path,
) -> Vec<Library> {
    let directories = search_path(Surroundings { environment, working_directory });
    libraries_in(directories, &all_names()).collect()
}

/// The MPICHs that the environment leads to, the likeliest first.
pub fn mpichs(surroundings: Surroundings<'_>) -> impl Iterator<Item = Library> {
    libraries_in(search_path(surroundings), &MPICH_NAMES)
}

/// The MPIs under an installation prefix, or in that very directory.
pub fn under(prefix: &Path) -> Vec<Library> {
    let directories = library_directories(prefix).chain([prefix.to_owned()]).collect();
    libraries_in(directories, &all_names()).collect()
}

fn all_names() -> Vec<&'static str> {
    [&MPICH_NAMES[..], &[OPEN_MPI_NAME]].concat()
}

fn search_path(surroundings: Surroundings<'_>) -> Vec<PathBuf> {
    let environments =
        ["CONDA_PREFIX", "VIRTUAL_ENV"].into_iter().flat_map(|name| surroundings.directories(name));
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
