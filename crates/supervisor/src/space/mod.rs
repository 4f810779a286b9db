//! Keeps images from taking the disk space that the job's own files need.

#[allow(unsafe_code)]
mod quota;

use std::path::Path;
use std::time::{Duration, Instant};

use belay_control::{Problem, layout};

use crate::directory::{JobDirectory, disk_use};
use crate::machine::Shortage;
use crate::words::Bytes;

/// A twentieth of the disk or quota is always left alone, up to this much.
const MAX_BASE_RESERVE_BYTES: u64 = 1 << 30;
/// So is about as much as other files have grown by in this time.
const GROWTH_HORIZON: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
struct Room {
    free_bytes: u64,
    total_bytes: u64,
}

impl Room {
    /// The tighter of the file system and the user's quotas on it.
    fn at(path: &Path) -> Option<Self> {
        let disk =
            rustix::fs::statvfs(path).ok().filter(|disk| disk.f_blocks > 0).map(|disk| Self {
                free_bytes: disk.f_bavail.saturating_mul(disk.f_frsize),
                total_bytes: disk.f_blocks.saturating_mul(disk.f_frsize),
            });
        disk.into_iter().chain(quota::limits(path)).min_by_key(|room| room.free_bytes)
    }
}

/// How much has lately been written by others than Belay's imaging.
#[derive(Default)]
struct Growth {
    /// When last looked at, and what would have been free then without any images.
    last: Option<(Instant, u64)>,
    /// Fades with age. Negative after deletions.
    recent_bytes: f64,
}

impl Growth {
    fn observe(&mut self, now: Instant, free_without_images: u64) {
        if let Some((then, before)) = self.last.replace((now, free_without_images)) {
            let fading = (-(now - then).div_duration_f64(GROWTH_HORIZON)).exp();
            self.recent_bytes =
                self.recent_bytes * fading + (before as f64 - free_without_images as f64);
        }
    }

    #[expect(
        clippy::cast_possible_truncation,
        reason = "it saturates, and fractions do not matter"
    )]
    fn reserve_bytes(&self, room: Room) -> u64 {
        (room.total_bytes / 20).min(MAX_BASE_RESERVE_BYTES) + self.recent_bytes as u64
    }
}

pub struct Space {
    directory: JobDirectory,
    growth: Growth,
    /// Counting them takes a look at every image, so it is done only after a change.
    image_bytes: Option<u64>,
}

impl Space {
    pub fn new(directory: &JobDirectory) -> Self {
        let mut space =
            Self { directory: directory.clone(), growth: Growth::default(), image_bytes: None };
        space.measure();
        space
    }

    /// What is free, and how much of that must stay so. Nothing if the file system does not say.
    fn measure(&mut self) -> Option<(u64, u64)> {
        let room = Room::at(self.directory.path())?;
        let count = || disk_use(&layout::checkpoints(self.directory.path()));
        let images = *self.image_bytes.get_or_insert_with(count);
        self.growth.observe(Instant::now(), room.free_bytes.saturating_add(images));
        Some((room.free_bytes, self.growth.reserve_bytes(room)))
    }

    pub fn note_images_changed(&mut self) {
        self.image_bytes = None;
    }

    /// While images are being written, other files' growth cannot be told from theirs.
    pub fn is_low(&mut self, is_writing_images: bool) -> bool {
        if is_writing_images {
            let room = Room::at(self.directory.path());
            return room.is_some_and(|room| room.free_bytes < self.growth.reserve_bytes(room));
        }
        self.measure().is_some_and(|(free, reserve)| free < reserve)
    }

    pub fn check(&mut self, image_bytes: u64) -> Result<(), Shortage> {
        self.note_images_changed();
        let Some((free, reserve)) = self.measure() else { return Ok(()) };
        let missing = image_bytes.saturating_add(reserve).saturating_sub(free);
        if missing == 0 {
            return Ok(());
        }
        let problem = Problem::new(format!(
            "not enough disk space or quota in {}: the images need {}, {} is free, \
             and {} is left for the job's own files",
            self.directory.name(),
            Bytes(image_bytes),
            Bytes(free),
            Bytes(reserve),
        ))
        .hint("free some space (`belay clean` removes old images), or use --dir on a larger disk");
        Err(Shortage { problem, missing_bytes: Some(missing) })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_reserve_follows_how_fast_other_files_grow() {
        let room = Room { free_bytes: 0, total_bytes: 2000 };
        let (mut growth, start) = (Growth::default(), Instant::now());
        let at = |second| start + Duration::from_secs(second);
        (0..600).for_each(|second| growth.observe(at(second), 1_000_000 - 1000 * second));
        assert!((59_000..62_000).contains(&growth.reserve_bytes(room)));
        growth.observe(at(3600), 401_000);
        assert_eq!(growth.reserve_bytes(room), 100);
        growth.observe(at(3601), 900_000);
        assert_eq!(growth.reserve_bytes(room), 100);
    }
}
