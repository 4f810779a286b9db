//! Finds the program that a command names, and what it would load.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};

use belay_control::Problem;
use rustix::fs::{Access, access};

use crate::elf::Elf;
use crate::product::Interface;
use crate::surroundings::Surroundings;
use crate::{Library, container};

const LAUNCHERS: [&str; 5] = ["mpirun", "mpiexec", "orterun", "prterun", "srun"];

/// A program that imports none of these can reach no MPI beyond its own libraries.
const REACHES_FURTHER: [&str; 14] = [
    "dlmopen",
    "dlopen",
    "execl",
    "execle",
    "execlp",
    "execv",
    "execve",
    "execveat",
    "execvp",
    "execvpe",
    "popen",
    "posix_spawn",
    "posix_spawnp",
    "system",
];

/// As much of a script's first line as Linux reads.
const SHEBANG_BYTES: u64 = 256;
const SET_ID_BITS: u32 = 0o6000;

pub enum Program {
    Script,
    Binary(Box<Binary>),
}

/// A dynamically linked program.
pub struct Binary {
    /// As the user wrote it.
    pub name: String,
    path: PathBuf,
    loader: PathBuf,
    elf: Elf,
}

/// The libraries of a program by name, in the loader's order, each with its file if it was found.
pub struct Libraries(Vec<(String, Option<PathBuf>)>);

impl Program {
    /// Refuses a program that cannot start, or that the rank library cannot be loaded into.
    pub fn find(word: &OsStr, surroundings: Surroundings<'_>) -> Result<Self, Problem> {
        let name = word.to_string_lossy().into_owned();
        let stem = Path::new(word).file_stem().unwrap_or_default();
        if LAUNCHERS.iter().any(|launcher| stem == *launcher) {
            return Err(Problem::new(format!("`{name}` is a launcher, and Belay takes its place"))
                .hint("leave it out: `belay run -n N -- PROGRAM`"));
        }
        let path = locate(word, surroundings)?;
        container::check_file(&name, &path)?;
        let mut start = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(SHEBANG_BYTES).read_to_end(&mut start))
            .map_err(|error| {
                Problem::new(format!("cannot read `{name}`: {error}"))
                    .hint(format!("a checkpoint needs to; run `chmod +r {}`", path.display()))
            })?;
        if let Some(line) = start.strip_prefix(b"#!") {
            return check_interpreter(&name, line, surroundings).map(|()| Self::Script);
        }
        let Some(elf) = Elf::read(&path) else {
            return Err(if start.starts_with(&object::elf::ELFMAG) {
                Problem::new(format!("`{name}` is damaged, or built for another processor"))
                    .hint("build it again, for x86-64")
            } else {
                Problem::new(format!("`{name}` is neither a compiled program nor a script"))
                    .hint("if it is a script, give it a first line such as `#!/bin/sh`")
            });
        };
        let Some(loader) = elf.interpreter.clone() else {
            return Err(if elf.needed.is_empty() {
                Problem::new(format!("`{name}` is statically linked, so Belay cannot load into it"))
                    .hint("link it again without `-static`")
            } else {
                Problem::new(format!("`{name}` is a library, not a program"))
                    .hint("name the program that uses it")
            });
        };
        if path.metadata().is_ok_and(|file| file.permissions().mode() & SET_ID_BITS != 0) {
            return Err(Problem::new(format!(
                "`{name}` is setuid or setgid, so Belay cannot load into it"
            ))
            .hint("run a copy that is not: `chmod u-s,g-s COPY`"));
        }
        // The loader takes `$ORIGIN` from the path that it is given.
        let path = path.canonicalize().unwrap_or(path);
        Ok(Self::Binary(Box::new(Binary { name, path, loader, elf })))
    }
}

/// Searches as a shell would.
fn locate(word: &OsStr, surroundings: Surroundings<'_>) -> Result<PathBuf, Problem> {
    let name = word.display();
    let here = surroundings.working_directory.join(word);
    let runnable = |path: &PathBuf| path.is_file() && access(path, Access::EXEC_OK).is_ok();
    let path = if word.as_bytes().contains(&b'/') {
        here
    } else {
        let mut directories: Vec<_> = surroundings.directories("PATH").collect();
        if directories.is_empty() {
            directories = vec!["/bin".into(), "/usr/bin".into()];
        }
        let candidates = || directories.iter().map(|directory| directory.join(word));
        let found =
            candidates().find(runnable).or_else(|| candidates().find(|path| path.is_file()));
        found.ok_or_else(|| {
            Problem::new(format!("the program `{name}` was not found on PATH")).hint(
                if here.is_file() {
                    format!("write `./{name}` for the one in this directory")
                } else {
                    "check the spelling, or give its path".to_owned()
                },
            )
        })?
    };
    match path.metadata() {
        Err(error) => Err(Problem::new(format!("the program `{name}` was not found: {error}"))
            .hint("check the path, or build the program first")),
        Ok(file) if !file.is_file() => {
            let kind = if file.is_dir() { "a directory" } else { "a special file" };
            Err(Problem::new(format!("`{name}` is {kind}")).hint("name the program itself"))
        }
        Ok(_) if !runnable(&path) => Err(Problem::new(format!("`{name}` is not executable")).hint(
            format!("run `chmod +x {}`, or move it off a `noexec` file system", path.display()),
        )),
        Ok(_) => Ok(path),
    }
}

fn check_interpreter(
    script: &str,
    line: &[u8],
    surroundings: Surroundings<'_>,
) -> Result<(), Problem> {
    let line = line.split(|&byte| byte == b'\n').next().unwrap_or_default();
    if line.ends_with(b"\r") {
        return Err(Problem::new(format!("the script `{script}` has Windows line endings"))
            .hint("convert it with `dos2unix`"));
    }
    let words = line.split(u8::is_ascii_whitespace).filter(|word| !word.is_empty());
    let mut words = words.map(OsStr::from_bytes);
    let first = words.next().unwrap_or_default();
    let interpreter = surroundings.working_directory.join(first);
    let through_env = words
        .next()
        .filter(|word| interpreter.ends_with("env") && !word.as_bytes().starts_with(b"-"));
    let missing = match locate(interpreter.as_os_str(), surroundings) {
        Ok(_) => through_env.filter(|word| locate(word, surroundings).is_err()),
        Err(_) => Some(first),
    };
    missing.map_or(Ok(()), |missing| {
        let missing = missing.display();
        Err(Problem::new(format!(
            "the interpreter `{missing}` of the script `{script}` is missing"
        ))
        .hint("install it, or correct the script's first line"))
    })
}

impl Binary {
    pub fn calls_mpi(&self) -> bool {
        self.elf.needs("libmpi")
    }

    /// Asks the program's own loader, as `ldd` does, with `changes` made to the environment.
    fn trace(
        &self,
        surroundings: Surroundings<'_>,
        changes: &[(OsString, OsString)],
    ) -> Result<Output, Problem> {
        let Self { name, loader, .. } = self;
        let is_glibc =
            loader.file_name().is_some_and(|file| file.as_bytes().starts_with(b"ld-linux"));
        if !is_glibc {
            return Err(Problem::new(format!("`{name}` is loaded by {}", loader.display()))
                .hint("Belay needs glibc; build the program against it"));
        }
        let variables = surroundings.environment.iter().chain(changes);
        Command::new(loader)
            .arg(&self.path)
            .env_clear()
            .envs(variables.map(|(name, value)| (name, value)))
            .env("LD_TRACE_LOADED_OBJECTS", "1")
            .current_dir(surroundings.working_directory)
            .stdin(Stdio::null())
            .output()
            .map_err(|error| error.to_string())
            .and_then(|output| match output.status.success() {
                true => Ok(output),
                false => Err(String::from_utf8_lossy(&output.stderr).trim().to_owned()),
            })
            .map_err(|cause| {
                Problem::new(format!("{} cannot load `{name}`: {cause}", loader.display()))
                    .hint("build the program again on this machine")
            })
    }

    /// A symbol of MPI's that the program or one of its libraries would fail to find.
    pub fn undefined_mpi_symbol(
        &self,
        surroundings: Surroundings<'_>,
        changes: &[(OsString, OsString)],
    ) -> Result<Option<String>, Problem> {
        let binding = ["LD_BIND_NOW", "LD_WARN"].map(|name| (name.into(), "1".into()));
        let output = self.trace(surroundings, &[changes, &binding].concat())?;
        let complaints = String::from_utf8_lossy(&output.stderr);
        let mut symbols = complaints
            .lines()
            .filter_map(|line| line.strip_prefix("undefined symbol: ")?.split(['\t', ',']).next());
        Ok(symbols.find(|symbol| is_mpis(symbol)).map(str::to_owned))
    }

    pub fn libraries(
        &self,
        surroundings: Surroundings<'_>,
        changes: &[(OsString, OsString)],
    ) -> Result<Libraries, Problem> {
        let output = self.trace(surroundings, changes)?;
        let listing = String::from_utf8_lossy(&output.stdout);
        let entries = listing.lines().filter_map(|line| {
            let line = line.trim();
            if let Some(name) = line.strip_suffix(" => not found") {
                return Some((name.to_owned(), None));
            }
            let (entry, _address) = line.rsplit_once(" (0x")?;
            let path = entry.split_once(" => ").map_or(entry, |(_, path)| path);
            let name = Path::new(path).file_name()?.to_string_lossy().into_owned();
            Some((name, Some(surroundings.working_directory.join(path))))
        });
        Ok(Libraries(entries.collect()))
    }

    /// The program or else its first library that calls `MPI_Win_allocate_shared`.
    pub fn maker_of_shared_windows(&self, libraries: &Libraries) -> Option<String> {
        let files = libraries.0.iter().filter_map(|(name, path)| Some((name, path.as_ref()?)));
        let mut files = [(&self.name, &self.path)].into_iter().chain(files);
        files.find(|(_, path)| crate::windows::are_made_by(path)).map(|(name, _)| name.clone())
    }

    /// For a program with no MPI among its libraries: passes one that may yet start or load one.
    pub fn check_may_reach_mpi(&self, libraries: &Libraries) -> Result<(), Problem> {
        let name = &self.name;
        if self.elf.contains("PMPI_Init") {
            return Err(Problem::new(format!(
                "`{name}` has its MPI statically linked, so Belay cannot get underneath it"
            ))
            .hint("link it again with the shared MPI library"));
        }
        let reaches = |elf: &Elf| REACHES_FURTHER.iter().any(|function| elf.imports(function));
        let mut others = libraries.0.iter().filter_map(|(_, path)| Elf::read(path.as_ref()?));
        if reaches(&self.elf) || others.any(|elf| reaches(&elf)) {
            return Ok(());
        }
        Err(Problem::new(format!("`{name}` is not an MPI program: it links to no MPI library"))
            .hint("build it with `mpicc` or `mpifort`, or run it without Belay"))
    }
}

/// Whether it belongs to an MPI's interface, in C, C++ or any Fortran compiler's spelling.
fn is_mpis(symbol: &str) -> bool {
    let symbol = symbol.trim_start_matches('_').to_ascii_lowercase();
    ["mpi", "pmpi", "ompi_", "opal_", "orte_", "zn3mpi"]
        .iter()
        .any(|start| symbol.starts_with(start))
}

impl Libraries {
    /// The MPI whose functions the program would call.
    pub fn mpi(&self) -> Option<Library> {
        let candidates = self.0.iter().filter(|(name, _)| name.starts_with("libmpi"));
        candidates.filter_map(|(_, path)| path.as_deref()).find_map(Library::inspect)
    }

    /// The interface of the MPI that they include, if another can take its place.
    pub fn interface(&self, own: Option<&Library>) -> Option<Interface> {
        Interface::ALL.into_iter().find(|&interface| {
            own.is_none_or(|own| own.interface() == Some(interface))
                && self.names().any(|name| interface.part_named(name).is_some())
        })
    }

    /// Where those are that belong to the MPI.
    pub fn directories_of(&self, interface: Interface) -> Vec<PathBuf> {
        let parts = self.0.iter().filter(|(name, _)| interface.part_named(name).is_some());
        parts.filter_map(|(_, path)| Some(path.as_ref()?.parent()?.to_owned())).collect()
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.0.iter().map(|(name, _)| name.as_str())
    }

    pub fn includes(&self, file: &Path) -> bool {
        self.0.iter().any(|(_, path)| path.as_deref() == Some(file))
    }

    pub fn check_complete(&self, program: &str) -> Result<(), Problem> {
        let mut missing = Vec::new();
        for (name, _) in self.0.iter().filter(|(_, path)| path.is_none()) {
            if !missing.contains(&name.as_str()) {
                missing.push(name.as_str());
            }
        }
        if missing.is_empty() {
            return Ok(());
        }
        let missing = missing.join(", ");
        Err(Problem::new(format!("`{program}` needs libraries that were not found: {missing}"))
            .hint("install them, or add their directory to LD_LIBRARY_PATH"))
    }
}
