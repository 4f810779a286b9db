//! Tells a prompt from half a line whose rest is only held up.
//!
//! The supervisor cannot: a slow reader, a snapshot or a silent node delays the rest as well.

use std::time::{Duration, Instant};

/// How long half a line waits for its other half.
const LINGER: Duration = Duration::from_millis(500);

#[derive(Default)]
pub struct HalfLine {
    is_open: bool,
    due: Option<Instant>,
}

impl HalfLine {
    pub fn note(&mut self, bytes: &[u8]) {
        self.is_open = !bytes.ends_with(b"\n");
        self.due = self.due.filter(|_| !bytes.contains(&b'\n'));
    }

    /// When it is to be shown. Only time in which the output `is_read` counts.
    pub fn due(&mut self, now: Instant, is_read: bool) -> Option<Instant> {
        self.due = (self.is_open && is_read).then(|| self.due.unwrap_or(now + LINGER));
        self.due
    }
}
