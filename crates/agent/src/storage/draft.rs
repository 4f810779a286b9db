//! An image that gets its name only once it is whole.

use std::fs::{self, File};
use std::io;
use std::path::PathBuf;

use belay_image::Writer;

use crate::system;

/// Dropping it removes what has been written.
pub struct Draft {
    temporary: PathBuf,
    path: PathBuf,
}

impl Draft {
    pub fn new(path: PathBuf) -> Self {
        // Several nodes may be making the same copy.
        Self { temporary: path.with_extension(format!("{:016x}.part", system::random())), path }
    }

    pub fn writer(&self) -> Writer {
        Writer::new(self.temporary.clone())
    }

    /// Once the writer has finished.
    pub fn publish(&self) -> io::Result<()> {
        fs::rename(&self.temporary, &self.path)?;
        self.path.parent().map_or(Ok(()), |directory| File::open(directory)?.sync_all())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.temporary);
    }
}
