use std::env;
use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

/// Where a command will start, which need not be where we are.
#[derive(Clone, Copy)]
pub struct Surroundings<'a> {
    pub environment: &'a [(OsString, OsString)],
    pub working_directory: &'a Path,
}

impl<'a> Surroundings<'a> {
    /// `None` if it is unset or empty.
    pub fn variable(self, name: &str) -> Option<&'a OsStr> {
        let (_, value) = self.environment.iter().rfind(|(candidate, _)| candidate == name)?;
        (!value.is_empty()).then_some(value)
    }

    /// The directories that a variable such as `PATH` lists, made absolute.
    pub fn directories(self, name: &str) -> impl Iterator<Item = PathBuf> {
        let listed = self.variable(name).into_iter().flat_map(env::split_paths);
        listed.map(move |directory| self.working_directory.join(directory))
    }

    /// The variable `name`, a list, with `first` put in front.
    pub fn prepend(self, name: &str, first: impl Into<OsString>) -> (OsString, OsString) {
        let mut list = first.into();
        if let Some(rest) = self.variable(name) {
            list.push(":");
            list.push(rest);
        }
        (name.into(), list)
    }
}
