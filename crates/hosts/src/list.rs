//! `--hosts`, and the host files of PBS, Open MPI and MPICH, which one grammar covers.

use std::collections::HashMap;
use std::net::Ipv6Addr;

use belay_control::Problem;
use serde::{Deserialize, Serialize};

use crate::{MAX_HOSTS, MAX_RANKS_ON_HOST, names};

/// Options of Open MPI and MPICH that say nothing about where ranks go.
const IGNORED: [&str; 7] =
    ["ifhn", "binding", "boards", "sockets", "cores", "sockets_per_board", "cores_per_socket"];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Host {
    pub name: String,
    pub user: Option<String>,
    /// Of its ssh server.
    pub port: Option<u16>,
    pub slots: Option<u32>,
    pub max_slots: Option<u32>,
}

/// Each host once, in the order of first mention.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct HostList {
    pub hosts: Vec<Host>,
    /// Whether a name without a count is one slot, as it is beside `a:4` or a repeated name.
    /// Otherwise it stands for all its cores.
    pub bare_is_one: bool,
}

impl HostList {
    /// `a:4,b:4`, `n[1-4]:8`, `me@a,b`.
    pub fn from_flag(text: &str) -> Result<Self, Problem> {
        let mut reader = Reader::default();
        let read = reader.line(text).and_then(|()| reader.finish());
        read.map_err(|cause| {
            Problem::new(format!("--hosts: {cause}")).hint("write it as a:4,b:4 or n[1-4]:8 or a,b")
        })
    }

    /// `name` is what messages call the file.
    pub fn from_file(text: &str, name: &str) -> Result<Self, Problem> {
        let problem =
            |cause| Problem::new(cause).hint("write one host a line, as `a`, `a:4` or `a slots=4`");
        let mut reader = Reader::default();
        let lines = text.trim_start_matches('\u{feff}').lines().zip(1..);
        for (line, number) in lines {
            for part in line.split('\r') {
                let content = part.split('#').next().and_then(|it| it.split("//").next());
                reader
                    .line(content.unwrap_or_default())
                    .map_err(|cause| problem(format!("{name}, line {number}: {cause}")))?;
            }
        }
        reader.finish().map_err(|cause| problem(format!("{name}: {cause}")))
    }
}

#[derive(Default)]
struct Reader {
    list: HostList,
    places: HashMap<String, usize>,
    /// Open MPI's `^name`.
    excluded: Vec<String>,
}

impl Reader {
    fn line(&mut self, line: &str) -> Result<(), String> {
        let line = tighten(line);
        let mut words = line.split(' ').peekable();
        while let Some(entries) = words.next() {
            let options: Vec<_> =
                std::iter::from_fn(|| words.next_if(|word| word.contains('='))).collect();
            // `a 4` must not become a host called 4, which ssh would take for an address.
            if let Some(number) = words.peek().filter(|word| word.parse::<u32>().is_ok()) {
                return Err(format!("the count {number} is not joined to its host"));
            }
            for entry in names::split(entries).filter(|entry| !entry.is_empty()) {
                self.entry(entry, &options)?;
            }
        }
        Ok(())
    }

    fn entry(&mut self, entry: &str, options: &[&str]) -> Result<(), String> {
        if let Some(pattern) = entry.strip_prefix('^') {
            self.excluded.extend(names::expand(pattern)?);
            return (self.excluded.len() <= MAX_HOSTS).then_some(()).ok_or_else(names::too_many);
        }
        let mut host = Host::default();
        let (user, entry) = entry.split_once('@').map_or((None, entry), |(a, b)| (Some(a), b));
        let (pattern, count) = split_count(entry);
        self.list.bare_is_one |= count.is_some();
        host.slots = count.map(slot_count).transpose()?;
        user.map(|user| host.set("user", user)).transpose()?;
        for (key, value) in options.iter().filter_map(|option| option.split_once('=')) {
            host.set(key, value)?;
        }
        host.slots = host.slots.or(host.max_slots);
        if host.max_slots.is_some() && host.max_slots < host.slots {
            return Err(format!("{pattern} has more slots than its max_slots"));
        }
        let names = names::expand(pattern)?;
        names.into_iter().try_for_each(|name| self.add(Host { name, ..host.clone() }))
    }

    fn add(&mut self, host: Host) -> Result<(), String> {
        let hosts = &mut self.list.hosts;
        let place = *self.places.entry(host.name.to_ascii_lowercase()).or_insert(hosts.len());
        let Some(known) = hosts.get_mut(place) else {
            hosts.push(host);
            return (hosts.len() <= MAX_HOSTS).then_some(()).ok_or_else(names::too_many);
        };
        self.list.bare_is_one = true;
        let slots = known.slots.unwrap_or(1) + host.slots.unwrap_or(1);
        if slots > MAX_RANKS_ON_HOST {
            return Err(format!("{} has more than {MAX_RANKS_ON_HOST} slots", host.name));
        }
        known.slots = Some(slots);
        known.max_slots = known.max_slots.zip(host.max_slots).map(|(one, other)| one + other);
        known.user = known.user.take().or(host.user);
        known.port = known.port.or(host.port);
        Ok(())
    }

    fn finish(mut self) -> Result<HostList, String> {
        self.excluded.sort();
        let hosts = &mut self.list.hosts;
        hosts.retain(|it| it.slots != Some(0) && self.excluded.binary_search(&it.name).is_err());
        if hosts.is_empty() { Err("no host is named".into()) } else { Ok(self.list) }
    }
}

impl Host {
    fn set(&mut self, key: &str, value: &str) -> Result<(), String> {
        let bad = |what| format!("`{}` is not {what}", value.escape_debug());
        match key.to_ascii_lowercase().replace('-', "_").as_str() {
            "slots" | "slot" | "cpu" | "count" | "np" => self.slots = Some(slot_count(value)?),
            "max_slots" | "slots_max" | "max_cpu" | "cpu_max" | "max_count" | "count_max" => {
                self.max_slots = Some(slot_count(value)?);
            }
            "user" | "username" | "user_name" if names::is_valid(value) => {
                self.user = Some(value.into());
            }
            "user" | "username" | "user_name" => return Err(bad("a user's name")),
            "port" => self.port = Some(value.parse().map_err(|_| bad("a port"))?),
            key if IGNORED.contains(&key) => {}
            _ => return Err(format!("`{}` is not an option of a host", key.escape_debug())),
        }
        Ok(())
    }
}

/// One space between words, and none around `=` or after `,`.
fn tighten(line: &str) -> String {
    let spaced = line.split_whitespace().collect::<Vec<_>>().join(" ");
    spaced.replace(" =", "=").replace("= ", "=").replace(", ", ",").replace(": ", ":")
}

/// An IPv6 address has colons of its own, so it takes a count only as `[::1]:4`.
fn split_count(entry: &str) -> (&str, Option<&str>) {
    let is_address = |text: &str| text.parse::<Ipv6Addr>().is_ok();
    match entry.strip_prefix('[').and_then(|rest| rest.split_once(']')) {
        Some((address, rest)) if is_address(address) => {
            (address, (!rest.is_empty()).then(|| rest.trim_start_matches(':')))
        }
        _ if is_address(entry) => (entry, None),
        _ => entry.split_once(':').map_or((entry, None), |(name, count)| (name, Some(count))),
    }
}

fn slot_count(text: &str) -> Result<u32, String> {
    let count = text.parse().ok().filter(|&count| count <= MAX_RANKS_ON_HOST);
    count.ok_or(format!(
        "`{}` is not a count of slots up to {MAX_RANKS_ON_HOST}",
        text.escape_debug()
    ))
}

#[cfg(test)]
mod tests;
