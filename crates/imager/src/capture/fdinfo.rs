//! The state that `/proc/PID/fdinfo` gives for a descriptor.

use std::time::Duration;

use belay_image::process::{Lock, LockKind, Object, Watch};

use crate::proc::field;

fn hexadecimal(digits: &str) -> Option<u64> {
    u64::from_str_radix(digits, 16).ok()
}

pub fn flags(info: &str) -> Option<u32> {
    u32::from_str_radix(field(info, "flags")?, 8).ok()
}

pub fn offset(info: &str) -> Option<u64> {
    field(info, "pos")?.parse().ok()
}

/// Reads lines such as `lock: 1: POSIX ADVISORY WRITE 42 fe:00:7 0 EOF`.
pub fn locks(info: &str) -> Vec<Lock> {
    let parse = |line: &str| {
        let words: Vec<_> = line.strip_prefix("lock:")?.split_whitespace().collect();
        let [_, kind, _, access, _, _, first, last] = words[..] else { return None };
        let start = first.parse().ok()?;
        Some(Lock {
            kind: match kind {
                "FLOCK" => LockKind::Flock,
                "POSIX" => LockKind::Posix,
                "OFDLCK" => LockKind::OpenFile,
                _ => return None,
            },
            is_exclusive: access == "WRITE",
            start,
            length: last.parse().map_or(0, |last: u64| last - start + 1),
        })
    };
    info.lines().filter_map(parse).collect()
}

/// The object behind `anon_inode:KIND`; `None` for a kind that cannot be saved.
pub fn kernel_object(kind: &str, info: &str) -> Option<Object> {
    let duration = |key| {
        let (seconds, nanoseconds) = field(info, key)?.trim_matches(['(', ')']).split_once(", ")?;
        Some(Duration::new(seconds.parse().ok()?, nanoseconds.parse().ok()?))
    };
    Some(match kind {
        "[eventfd]" => Object::Event {
            count: hexadecimal(field(info, "eventfd-count")?)?,
            is_semaphore: field(info, "eventfd-semaphore") == Some("1"),
        },
        "[timerfd]" => Object::Timer {
            clock: field(info, "clockid")?.parse().ok()?,
            left: duration("it_value")?,
            interval: duration("it_interval")?,
            ticks: field(info, "ticks")?.parse().ok()?,
        },
        "[signalfd]" => Object::Signals { mask: hexadecimal(field(info, "sigmask")?)? },
        "[eventpoll]" => {
            let lines = info.lines().filter(|line| line.starts_with("tfd:"));
            Object::Epoll { watches: lines.map(watch).collect::<Option<_>>()? }
        }
        _ => return None,
    })
}

fn watch(line: &str) -> Option<Watch> {
    let words: Vec<_> = line.split_whitespace().collect();
    let [_, descriptor, _, events, _, data, ..] = words[..] else { return None };
    Some(Watch {
        descriptor: descriptor.parse().ok()?,
        events: u32::from_str_radix(events, 16).ok()?,
        data: hexadecimal(data)?,
    })
}
