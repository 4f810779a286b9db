//! A stand-in for a job: a directory, its journal, and journalled system calls.

use std::collections::BTreeMap;
use std::ffi::CString;
use std::fs::{self, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use belay_control::layout;
use belay_journal::{Change, Journal, Outcome, Places, Recorder, Span, Target, Unsynced};
use rustix::fs::{CWD, Mode, OFlags, RenameFlags};
use rustix::io::Result;
use tempfile::TempDir;

pub const MEMORY: &str = "/dev/shm";
pub const DISK: &str = env!("CARGO_TARGET_TMPDIR");

pub struct Job {
    pub journal: Journal,
    pub process: Process,
    pub directory: PathBuf,
    _places: [TempDir; 2],
}

impl Job {
    pub fn new() -> Self {
        Self::on(DISK, DISK)
    }

    pub fn on(files: &str, journal: &str) -> Self {
        let places = [files, journal].map(|parent| TempDir::new_in(parent).unwrap());
        let [work, directory] = [0, 1].map(|index| places[index].path().canonicalize().unwrap());
        let journal = open(&directory);
        journal.roll_back(0).unwrap();
        let process = Process::attach(journal.state(), &work, 0);
        Self { journal, process, directory, _places: places }
    }

    /// As after the agent's death. A rollback must follow.
    pub fn reopen(&mut self) {
        self.journal = open(&self.directory);
        self.process = self.another_process(0);
    }

    pub fn another_process(&self, rank: u32) -> Process {
        Process::attach(self.journal.state(), &self.process.work, rank)
    }

    pub fn commit(&self, epoch: u32) {
        self.cut(epoch).sync().unwrap();
    }

    pub fn cut(&self, epoch: u32) -> Unsynced {
        self.journal.begin_cut(epoch).unwrap();
        self.journal.finish_cut(epoch)
    }

    /// Rolls back, and expects no foreign change.
    #[track_caller]
    pub fn roll_back(&self, epoch: u32) {
        assert_eq!(self.journal.roll_back(epoch).unwrap(), []);
    }

    pub fn segment(&self, epoch: u32) -> PathBuf {
        layout::journal(&self.directory).join(format!("{epoch}.undo"))
    }
}

impl std::ops::Deref for Job {
    type Target = Process;

    fn deref(&self) -> &Process {
        &self.process
    }
}

pub fn open(job: &Path) -> Journal {
    Journal::open(Places { job, working_directory: job, local_images: None }, 4).unwrap()
}

pub struct Process {
    pub recorder: Recorder,
    pub work: PathBuf,
}

pub fn entry(path: &CString) -> Target<'_> {
    Target { descriptor: CWD, path, follow: false }
}

fn followed(path: &CString) -> Target<'_> {
    Target { follow: true, ..entry(path) }
}

impl Process {
    pub fn attach(state: &Path, work: &Path, rank: u32) -> Self {
        let recorder = Recorder::attach(state.as_os_str().as_bytes(), rank).unwrap();
        Self { recorder, work: work.into() }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.work.join(name)
    }

    pub fn c_path(&self, name: &str) -> CString {
        CString::new(self.path(name).as_os_str().as_bytes()).unwrap()
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    /// Writes a file behind the journal's back.
    pub fn plant(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.path(name), content).unwrap();
    }

    pub fn perform<T>(&self, change: Change<'_>, mut call: impl FnMut() -> Result<T>) -> Result<T> {
        while let Some(examined) = change.examine() {
            let mut value = None;
            let mut keep = || call().map(|result| value = Some(result)).map(|()| 0);
            match self.recorder.perform(&examined, &mut keep) {
                Outcome::Done(result) => return result.map(|_| value.expect("the call was made")),
                Outcome::Untracked => break,
                Outcome::Held(hold) => hold.wait(),
            }
        }
        call()
    }

    pub fn open(&self, name: &str, flags: OFlags) -> Result<File> {
        let path = self.c_path(name);
        let (create, truncate) = (flags.contains(OFlags::CREATE), flags.contains(OFlags::TRUNC));
        let change = Change::Open { target: followed(&path), create, truncate };
        let flags = flags | OFlags::WRONLY | OFlags::NONBLOCK | OFlags::CLOEXEC;
        self.perform(change, || rustix::fs::open(&path, flags, 0o644.into())).map(File::from)
    }

    pub fn content<T>(
        &self,
        file: &File,
        span: Span,
        call: impl FnMut() -> Result<T>,
    ) -> Result<T> {
        self.perform(Change::Content(Target::open_file(file.as_fd()), span), call)
    }

    pub fn write(&self, file: &File, data: &[u8]) -> Result<usize> {
        self.content(file, Span::Cursor { length: data.len() as u64 }, || {
            rustix::io::write(file, data)
        })
    }

    pub fn write_at(&self, file: &File, data: &[u8], offset: u64) -> Result<usize> {
        let span = Span::At { offset, length: data.len() as u64 };
        self.content(file, span, || rustix::io::pwrite(file, data, offset))
    }

    pub fn truncate(&self, file: &File, offset: u64) -> Result<()> {
        self.content(file, Span::From { offset }, || rustix::fs::ftruncate(file, offset))
    }

    pub fn append(&self, name: &str, text: &str) {
        self.write(&self.open(name, OFlags::CREATE | OFlags::APPEND).unwrap(), text.as_bytes())
            .unwrap();
    }

    pub fn replace(&self, name: &str, data: impl AsRef<[u8]>) {
        self.write(&self.open(name, OFlags::CREATE | OFlags::TRUNC).unwrap(), data.as_ref())
            .unwrap();
    }

    pub fn chmod(&self, name: &str, mode: u32) -> Result<()> {
        let path = self.c_path(name);
        self.perform(Change::Attributes(followed(&path)), || rustix::fs::chmod(&path, mode.into()))
    }

    pub fn mkdir(&self, name: &str) -> Result<()> {
        let path = self.c_path(name);
        self.perform(Change::MakeDirectory(entry(&path)), || rustix::fs::mkdir(&path, Mode::RWXU))
    }

    /// `mkdir` must succeed once, though the directory is there.
    pub fn assert_may_make_again(&self, name: &str) {
        let path = self.c_path(name);
        let change = Change::MakeDirectory(entry(&path)).examine().unwrap();
        let again = self.recorder.perform(&change, &mut || unreachable!());
        assert!(matches!(again, Outcome::Done(Ok(0))));
        assert_eq!(self.mkdir(name), Err(rustix::io::Errno::EXIST));
    }

    pub fn symlink(&self, content: &str, name: &str) -> Result<()> {
        let path = self.c_path(name);
        self.perform(Change::Create(entry(&path)), || rustix::fs::symlink(content, &path))
    }

    pub fn link(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.c_path(from), self.c_path(to));
        self.perform(Change::Link { from: entry(&from), to: entry(&to) }, || {
            rustix::fs::link(&from, &to)
        })
    }

    pub fn remove(&self, name: &str) -> Result<()> {
        let path = self.c_path(name);
        let remove = || rustix::fs::unlink(&path).or_else(|_| rustix::fs::rmdir(&path));
        self.perform(Change::Remove(entry(&path)), remove)
    }

    pub fn rename(&self, from: &str, to: &str) -> Result<()> {
        let (from, to) = (self.c_path(from), self.c_path(to));
        let change = Change::Rename { from: entry(&from), to: entry(&to) };
        self.perform(change, || rustix::fs::rename(&from, &to))
    }

    pub fn exchange(&self, first: &str, second: &str) -> Result<()> {
        let (first, second) = (self.c_path(first), self.c_path(second));
        let swap = || rustix::fs::renameat_with(CWD, &first, CWD, &second, RenameFlags::EXCHANGE);
        self.perform(Change::Exchange(entry(&first), entry(&second)), swap)
    }

    /// All that a rollback promises to restore.
    pub fn tree(&self) -> BTreeMap<PathBuf, String> {
        let mut tree = BTreeMap::new();
        let mut directories = vec![self.work.clone()];
        while let Some(directory) = directories.pop() {
            for path in fs::read_dir(directory).unwrap().map(|entry| entry.unwrap().path()) {
                let status = path.symlink_metadata().unwrap();
                let details = if status.is_file() {
                    let hash = xxhash_rust::xxh3::xxh3_64(&fs::read(&path).unwrap());
                    format!("{} bytes, {hash:x}, {:?}", status.len(), status.modified().unwrap())
                } else {
                    format!("{:?}", fs::read_link(&path).ok())
                };
                let name = path.strip_prefix(&self.work).unwrap().into();
                tree.insert(name, format!("{:o}, {details}", status.mode()));
                directories.extend(status.is_dir().then_some(path));
            }
        }
        tree
    }
}
