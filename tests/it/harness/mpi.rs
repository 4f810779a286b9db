//! Finds the installed MPI libraries and compiles programs with them.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::process::Command;
use std::{env, fs};

use rustix::fs::Access;

use super::{skip, which};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Flavor {
    /// The distribution's Open MPI.
    OpenMpi4,
    /// conda-forge's Open MPI.
    OpenMpi5,
    /// conda-forge's MPICH.
    Mpich5,
    /// The distribution's MPICH, which cannot load a provider.
    Mpich4,
    /// Intel's packages on PyPI.
    Intel,
    /// conda-forge's MVAPICH.
    Mvapich,
    /// conda-forge's Open MPI 4.1, which cannot load a provider.
    PlainOpenMpi4,
}

impl Flavor {
    /// Those that run on Belay's provider.
    pub const SUPPORTED: [Self; 3] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich5];
    /// Intel MPI runs on it too, but gets only a part of the tests.
    pub const WITH_INTEL: [Self; 4] = [Self::OpenMpi4, Self::OpenMpi5, Self::Mpich5, Self::Intel];

    pub fn name(self) -> &'static str {
        match self {
            Self::OpenMpi4 => "openmpi4",
            Self::OpenMpi5 => "openmpi5",
            Self::Mpich5 => "mpich5",
            Self::Mpich4 => "mpich4",
            Self::Intel => "intel",
            Self::Mvapich => "mvapich",
            Self::PlainOpenMpi4 => "openmpi4-plain",
        }
    }
}

#[derive(Clone, Debug)]
pub struct Mpi {
    pub flavor: Flavor,
    /// What `--mpi` takes.
    pub prefix: PathBuf,
    /// Debian tells its MPIs' tools apart by this.
    suffix: &'static str,
}

impl Mpi {
    pub fn find(flavor: Flavor) -> Option<Self> {
        let suffix = match flavor {
            Flavor::OpenMpi4 => ".openmpi",
            Flavor::Mpich4 => ".mpich",
            _ => "",
        };
        let compiler = match suffix {
            "" => Some(conda_environments().join(flavor.name()).join("bin/mpicc")),
            _ => which(&format!("mpicc{suffix}")),
        };
        let prefix = compiler.filter(|path| path.exists()).and_then(|path| {
            let bin = path.parent()?.canonicalize().ok()?;
            Some(bin.parent()?.to_owned())
        });
        if prefix.is_none() {
            skip(&format!("{} is not installed", flavor.name()));
        }
        prefix.map(|prefix| Self { flavor, prefix, suffix })
    }

    /// Such as `mpicc`, `mpif90` or `mpirun`.
    pub fn tool(&self, name: &str) -> PathBuf {
        self.prefix.join(format!("bin/{name}{}", self.suffix))
    }

    /// The Python whose mpi4py uses this MPI. Debian has none for its MPICH.
    pub fn python(&self) -> PathBuf {
        self.prefix.join("bin/python3")
    }

    /// This MPI's own launcher, ready for the program and its arguments.
    pub fn mpirun(&self, ranks: u32) -> Command {
        let mut command = Command::new(self.tool("mpirun"));
        command.env("OMPI_ALLOW_RUN_AS_ROOT", "1").env("OMPI_ALLOW_RUN_AS_ROOT_CONFIRM", "1");
        match self.flavor {
            Flavor::OpenMpi4 | Flavor::OpenMpi5 | Flavor::PlainOpenMpi4 => {
                command.arg("--oversubscribe")
            }
            Flavor::Mpich4 | Flavor::Mpich5 | Flavor::Mvapich => command.args(["-bind-to", "core"]),
            Flavor::Intel => {
                // It listens on every interface whatever it is told, so it gets only a loopback.
                command = with_only_loopback(&Command::new(self.tool("mpiexec")));
                command.args(["-bootstrap", "fork", "-localhost", "127.0.0.1"])
            }
        };
        command.args(["-n", &ranks.to_string()]);
        command
    }

    /// `mpicc` or `mpif90`, over the system's compilers.
    pub fn compiler(&self, name: &str) -> Command {
        let mut compiler = Command::new(self.tool(name));
        compiler.envs([("OMPI_CC", "gcc"), ("MPICH_CC", "gcc")]);
        compiler.envs([("OMPI_FC", "gfortran"), ("MPICH_FC", "gfortran")]);
        if matches!(self.flavor, Flavor::Mpich5 | Flavor::Mvapich) {
            // It leaves this to conda's own compilers.
            compiler.arg(format!("-Wl,-rpath,{}/lib", self.prefix.display()));
        }
        if self.flavor == Flavor::Intel {
            // PyPI's wrappers know neither where they are nor where their modules are.
            compiler.env("I_MPI_ROOT", &self.prefix);
            compiler.arg(format!("-I{}/include/mpi/gfortran/11.1.0", self.prefix.display()));
        }
        compiler
    }

    /// Compiles a C or Fortran (`.f90`) file, named relative to `tests/programs`.
    pub fn compile(&self, source: impl AsRef<Path>) -> PathBuf {
        self.compile_with(source, &[])
    }

    pub fn compile_with(&self, source: impl AsRef<Path>, flags: &[&str]) -> PathBuf {
        let source = program_source(source);
        let directory = cache().join(format!("{:016x}", self.fingerprint(&source, flags)));
        let program = directory.join(source.file_stem().expect("a source has a name"));
        if program.exists() {
            return program;
        }
        fs::create_dir_all(&directory).expect("the cache is writable");
        // Tests run in parallel, so the program appears under its name only when it is whole.
        let scratch = tempfile::tempdir_in(&directory).expect("the cache is writable");
        let fortran = source.extension().is_some_and(|extension| extension == "f90");
        let mut compiler = self.compiler(if fortran { "mpif90" } else { "mpicc" });
        if !fortran {
            compiler.args(["-D_GNU_SOURCE", "-Wall", "-pthread", "-I"]).arg(program_source(""));
        }
        let output = compiler
            .current_dir(scratch.path())
            .args(["-O2", "-g", "-o", "program"])
            .arg(&source)
            .args(flags)
            .arg("-lm")
            .output()
            .expect("the compiler starts");
        assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        // Unlike a rename, a link never replaces a program that another test is running.
        let linked = fs::hard_link(scratch.path().join("program"), &program);
        assert!(program.exists(), "cannot store {}: {linked:?}", program.display());
        program
    }

    /// Covers the source and every header that it may include.
    fn fingerprint(&self, source: &Path, flags: &[&str]) -> u64 {
        let mut inputs: Vec<_> = [&program_source(""), source.parent().expect("it is absolute")]
            .into_iter()
            .flat_map(|directory| fs::read_dir(directory).expect("the sources exist").flatten())
            .map(|entry| entry.path())
            .filter(|path| path.extension().is_some_and(|extension| extension == "h"))
            .collect();
        inputs.sort();
        inputs.push(source.to_owned());
        let mut hasher = DefaultHasher::new();
        (self.tool("mpicc"), flags).hash(&mut hasher);
        for input in inputs {
            let text = fs::read(&input);
            text.unwrap_or_else(|error| panic!("{}: {error}", input.display())).hash(&mut hasher);
        }
        hasher.finish()
    }
}

/// The same command in a network namespace of its own.
pub(super) fn with_only_loopback(inner: &Command) -> Command {
    let mut command = Command::new("unshare");
    command.args([
        "--map-root-user",
        "--net",
        "sh",
        "-c",
        "ip link set lo up && exec \"$@\"",
        "sh",
    ]);
    command.arg(inner.get_program()).args(inner.get_args());
    command.envs(inner.get_envs().filter_map(|(name, value)| Some((name, value?))));
    command
}

/// The path of a file in `tests/programs`.
pub fn program_source(name: impl AsRef<Path>) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/programs").join(name)
}

/// Where the tests' programs, their inputs and their MPIs are, apart from the system's.
pub(super) fn directories() -> Vec<PathBuf> {
    let _ = fs::create_dir_all(cache());
    let all = [program_source(""), cache(), conda_environments()];
    all.into_iter().filter_map(|directory| directory.canonicalize().ok()).collect()
}

fn user_cache() -> PathBuf {
    env::home_dir().expect("there is a home directory").join(".cache")
}

pub fn conda_environments() -> PathBuf {
    env::var_os("BELAY_TEST_MPIS").map_or_else(|| user_cache().join("belay-test-mpis"), Into::into)
}

/// The benchmarks may be run by another user than the one who built them.
pub(super) fn cache() -> PathBuf {
    let target = Path::new(env!("CARGO_TARGET_TMPDIR"));
    match rustix::fs::access(target, Access::WRITE_OK) {
        Ok(()) => target.join("programs"),
        Err(_) => user_cache().join("belay-test-programs"),
    }
}
