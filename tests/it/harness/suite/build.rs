//! Compiles the suite's programs one at a time, as its `Makefile.am` files describe them.
//! Its own `configure` and libtool would take longer than most of the tests.

use std::fs;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::path::{Path, PathBuf};
use std::process::Command;

use super::super::{Mpi, mpi, program_source};
use super::{Suite, Test};

/// What `configure` finds on Linux with glibc. The suite includes them as `HAVE_...`.
const FEATURES: &str = "DOUBLE__COMPLEX FLOAT__COMPLEX LONG_DOUBLE__COMPLEX LONG_DOUBLE LONG_LONG \
    _BOOL GETRUSAGE H_ADDR_LIST MEMORY_H STDARG_H STDINT_H STDLIB_H STRINGS_H STRING_H UNISTD_H \
    SYS_RESOURCE_H SYS_TIME_H PTHREAD_H PTHREAD_BARRIER_INIT MPI_IO MPI_SPAWN MPI_WIN_CREATE";
const SETTINGS: &str = "#define THREAD_PACKAGE_NAME THREAD_PACKAGE_POSIX\n\
    #define USE_LONG_DOUBLE_COMPLEX 1\n#define MPIO_USES_MPI_REQUEST 1\n#define POINTERINT_t long\n";

const SUPPORT: [&str; 9] = [
    "util/mtest.c",
    "util/mtest_common.c",
    "util/dtypes.c",
    "dtpools/src/dtpools.c",
    "dtpools/src/dtpools_attr.c",
    "dtpools/src/dtpools_custom.c",
    "dtpools/src/dtpools_desc.c",
    "dtpools/src/dtpools_init_verify.c",
    "dtpools/src/dtpools_misc.c",
];

/// What `tests/programs/suite.c` needs.
const HOOKS: [&str; 4] = [
    "suite.o",
    "-fsanitize-coverage=trace-pc",
    "-Wl,--wrap=MPI_Init,--wrap=MPI_Init_thread",
    "-Wl,--wrap=MTest_Finalize,--wrap=MTestSpawnPossible",
];

pub struct Builder {
    pub mpi: Mpi,
    sources: PathBuf,
    /// Holds what is built for this MPI.
    pub directory: PathBuf,
}

impl Builder {
    /// Builds the suite's support library, unless that has been done.
    pub fn new(suite: &Suite, mpi: &Mpi) -> Self {
        let recipe = [include_str!("build.rs"), include_str!("../../../programs/suite.c")];
        let recipe = BuildHasherDefault::<DefaultHasher>::new().hash_one(recipe);
        let directory = format!("mpich-suite/{}-{recipe:016x}", mpi.flavor.name());
        let directory = mpi::cache().join(directory);
        let parent = directory.parent().expect("it was joined");
        fs::create_dir_all(parent).expect("the cache is writable");
        let builder = Self { mpi: mpi.clone(), sources: suite.root.clone(), directory };
        let lock = fs::File::create(builder.directory.with_extension("lock"));
        let lock = lock.expect("the cache is writable");
        lock.lock().expect("the cache has locks");
        if !builder.directory.join("support.a").exists() {
            builder.build_support();
        }
        builder
    }

    fn build_support(&self) {
        let features: String =
            FEATURES.split_whitespace().map(|name| format!("#define HAVE_{name} 1\n")).collect();
        fs::create_dir_all(self.directory.join("include")).expect("the cache is writable");
        for header in ["include/mpitestconf.h", "dtpoolsconf.h"] {
            let text = features.clone() + SETTINGS;
            fs::write(self.directory.join(header), text).expect("the cache is writable");
        }
        let compile = |flags: &[&str], sources: &[&str]| {
            let sources = sources.iter().map(|source| self.sources.join(source));
            run(self.compiler().arg("-c").args(flags).args(sources))
        };
        let object = |source| Path::new(source).with_extension("o").file_name().map(PathBuf::from);
        let mut archive = Command::new("ar");
        archive.current_dir(&self.directory).args(["rcs", "support.a"]);
        // The datatype tests spend most of their time here, filling and checking buffers.
        compile(&["-O1"], &SUPPORT)
            .and_then(|()| run(self.compiler().args(["-c", "-O2"]).arg(program_source("suite.c"))))
            .and_then(|()| compile(&[], &["util/mtest_single.c"]))
            .and_then(|()| compile(&["-DMTEST_USE_THREAD"], &["util/mtest_thread.c"]))
            .and_then(|()| run(archive.args(SUPPORT.into_iter().filter_map(object))))
            .unwrap_or_else(|error| panic!("the suite's support library does not build: {error}"));
    }

    /// The test's program, or what the compiler said.
    pub fn program(&self, test: &Test) -> Result<PathBuf, String> {
        let program = self.directory.join(test.directory).join(&test.program);
        if program.exists() {
            return Ok(program);
        }
        let sources = self.sources.join(test.directory);
        let makefile = fs::read_to_string(sources.join("Makefile.am")).expect("the suite is whole");
        let variable = |suffix| words(&makefile, &format!("{}_{suffix}", test.program));
        let mut files = variable("SOURCES");
        files.retain(|file| file.ends_with(".c"));
        if files.is_empty() {
            files.push(format!("{}.c", test.program));
        }
        let threading: &[&str] = match test.directory.starts_with("threads/") {
            true => &["-DMTEST_USE_THREAD", "mtest_thread.o"],
            false => &["mtest_single.o"],
        };
        // Tests run in parallel, so the program appears under its name only when it is whole.
        let scratch = tempfile::tempdir_in(&self.directory).expect("the cache is writable");
        let built = scratch.path().join("program");
        run(self
            .compiler()
            .args(variable("CPPFLAGS").iter().filter(|flag| flag.starts_with("-D")))
            .args(files.iter().map(|file| sources.join(file)))
            .args(threading)
            .args(HOOKS)
            .args(["support.a", "-lm", "-o"])
            .arg(&built))?;
        fs::create_dir_all(self.directory.join(test.directory)).expect("the cache is writable");
        fs::rename(built, &program).expect("the cache is writable");
        Ok(program)
    }

    fn compiler(&self) -> Command {
        let mut compiler = self.mpi.compiler("mpicc");
        compiler.current_dir(&self.directory).args(["-O0", "-w", "-pipe", "-pthread", "-Iinclude"]);
        // Open MPI hides functions that MPI 3 removed, and the suite uses some.
        compiler.arg("-DOMPI_OMIT_MPI1_COMPAT_DECLS=0");
        for headers in ["include", "dtpools/include"] {
            compiler.arg("-I").arg(self.sources.join(headers));
        }
        compiler
    }
}

/// The value of a variable that a makefile sets on one line.
fn words(makefile: &str, variable: &str) -> Vec<String> {
    let settings = makefile.lines().filter_map(|line| line.split_once('='));
    let values = settings.filter(|(name, _)| name.trim() == variable).map(|(_, value)| value);
    values.flat_map(str::split_whitespace).map(String::from).collect()
}

fn run(command: &mut Command) -> Result<(), String> {
    let output = command.output().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    match output.status.success() {
        true => Ok(()),
        false => Err(String::from_utf8_lossy(&output.stderr).into_owned()),
    }
}
