//! `hosts.json`: what a resumed job must know about where it ran.

use std::path::PathBuf;
use std::thread;

use belay_control::Problem;
use belay_control::node::Job;
use belay_hosts::Needs;
use serde::{Deserialize, Serialize};

use super::roster::Roster;
use crate::directory::records::{self, Durability};
use crate::words::cannot;

const HOSTS: &str = "hosts.json";

#[derive(Serialize, Deserialize)]
pub struct HostsRecord {
    /// An earlier job in the same directory has another.
    token: u64,
    #[serde(flatten)]
    pub roster: Roster,
    pub needs: Needs,
}

impl HostsRecord {
    /// None for a new job.
    pub fn read(job: &Job) -> Option<Self> {
        records::read(&path(job)).ok().filter(|record: &Self| record.token == job.token)
    }

    /// It is synced in the background, which is done long before a checkpoint could be.
    pub fn write(job: &Job, roster: &Roster, needs: &Needs) -> Result<(), Problem> {
        let record = Self { token: job.token, roster: roster.clone(), needs: needs.clone() };
        let path = path(job);
        records::write(&path, &record, Durability::Cached).map_err(cannot("write", &path))?;
        let _ = thread::Builder::new().spawn(move || records::sync(&path));
        Ok(())
    }
}

fn path(job: &Job) -> PathBuf {
    job.directory.join(HOSTS)
}
