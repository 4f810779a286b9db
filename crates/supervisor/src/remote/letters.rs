//! Requests and answers as files, beside the lock. Whoever can write there may control the job.

use std::os::unix::fs::{MetadataExt, chown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};
use std::{fs, process, thread};

use belay_control::Problem;
use serde::{Deserialize, Serialize};

use super::{Answer, Caller};
use crate::directory::lock::Holder;
use crate::directory::records::{self, Durability};
use crate::driver::{Inbox, Message};
use crate::machine::Request;
use crate::words::cannot;

const REQUEST: &str = "request";
const ANSWER: &str = "answer";
/// Each look costs a file server a request, for as long as the job runs.
const COLLECT_INTERVAL: Duration = Duration::from_secs(1);
const ANSWER_INTERVAL: Duration = Duration::from_millis(100);
/// A supervisor answers a stop just after it has let go of the lock.
const LAST_WORD_LIMIT: Duration = Duration::from_secs(3);

#[derive(Serialize, Deserialize)]
struct Letter {
    /// So that no later supervisor acts on it.
    addressee: String,
    request: Request,
}

#[derive(Serialize, Deserialize)]
struct Reply {
    answer: Answer,
}

/// Listing the directory makes NFS check what it remembers of the names in it.
fn files(directory: &Path, extension: &str) -> impl Iterator<Item = PathBuf> {
    let paths = fs::read_dir(directory).into_iter().flatten().flatten().map(|entry| entry.path());
    paths.filter(move |path| path.extension().is_some_and(|it| it == extension))
}

pub fn collect(directory: PathBuf, identity: String, inbox: Inbox) {
    thread::spawn(move || {
        loop {
            for path in files(&directory, REQUEST) {
                if let Ok(Letter { addressee, request }) = records::read(&path)
                    && addressee == identity
                    && fs::remove_file(&path).is_ok()
                {
                    let reply = move |answer: &Answer| {
                        let (path, answer) = (path.with_extension(ANSWER), answer.clone());
                        let _ = records::write(&path, &Reply { answer }, Durability::Cached);
                    };
                    inbox.post(Message::Request(Caller(Box::new(reply)), request));
                }
            }
            thread::sleep(COLLECT_INTERVAL);
        }
    });
}

/// Gives nothing if the supervisor ends first.
pub fn ask(directory: &Path, holder: &Holder, request: Request) -> Result<Option<Answer>, Problem> {
    let unique = format!("{}-{}", jiff::Timestamp::now().as_nanosecond(), process::id());
    let [sent, awaited] = [REQUEST, ANSWER].map(|it| directory.join(&unique).with_extension(it));
    let letter = Letter { addressee: holder.identity().to_owned(), request };
    records::write(&sent, &letter, Durability::Cached).map_err(cannot("write", &sent))?;
    // Root's file would be closed to the job's owner.
    let _ = fs::metadata(directory).and_then(|found| chown(&sent, Some(found.uid()), None));
    let mut last_seen = Instant::now();
    let reply = loop {
        let is_there = files(directory, ANSWER).any(|path| path == awaited);
        if is_there || last_seen.elapsed() > LAST_WORD_LIMIT {
            break records::read::<Reply>(&awaited).ok();
        }
        if holder.is_alive() {
            last_seen = Instant::now();
        }
        thread::sleep(ANSWER_INTERVAL);
    };
    let _ = [sent, awaited].map(fs::remove_file);
    Ok(reply.map(|reply| reply.answer))
}
