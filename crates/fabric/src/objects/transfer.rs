//! What all the forms of send and receive come down to.

use belay_protocol::{Envelope, Machine, Receive, Region, Selector, Send};

use super::info::INJECT_BYTES;
use crate::node::Node;
use crate::sys::{Error, NO_ADDRESS, Result, fi_addr_t, flag};
use crate::tables::{Bounce, Direction, Entry, Operation};

/// One call's arguments, but for its buffer.
#[derive(Clone, Copy, Default)]
pub struct Call {
    pub endpoint: u8,
    pub address: fi_addr_t,
    pub tag: Option<u64>,
    pub ignore: u64,
    pub data: Option<u64>,
    pub context: usize,
    /// Without any, the endpoint's own apply.
    pub flags: Option<u64>,
}

impl Call {
    #[inline(always)]
    fn envelope(&self, to_endpoint: u8) -> Envelope {
        Envelope {
            from_endpoint: self.endpoint,
            to_endpoint,
            tagged: self.tag.is_some(),
            has_data: self.data.is_some(),
            tag: self.tag.unwrap_or(0),
            data: self.data.unwrap_or(0),
        }
    }

    #[inline(always)]
    fn operation(&self, direction: &Direction, direction_flag: u64) -> Operation {
        const OURS: u64 = flag::SEND | flag::RECV | flag::MSG | flag::TAGGED;
        let given = self.flags.unwrap_or(direction.flags) & !OURS;
        // Only untagged receives can take many messages.
        let kind = if self.tag.is_some() {
            given & !flag::MULTI_RECV | flag::TAGGED
        } else {
            given | flag::MSG
        };
        let flags = kind | direction_flag;
        Operation { context: self.context, flags, endpoint: self.endpoint, bounce: None }
    }
}

fn total_length(parts: &[Region]) -> usize {
    parts.iter().map(|part| part.length).sum()
}

impl Node {
    #[inline(always)]
    pub fn inject(&mut self, call: Call, payload: Region) -> Result {
        if payload.length > INJECT_BYTES {
            return Err(Error::MESSAGE_SIZE);
        }
        let tables = &self.link.tables;
        let port = tables.port(tables.enabled(call.endpoint)?.address_vector, call.address)?;
        // Queueing it would be worse: the caller thinks it sent, and may not poll again for hours.
        self.engine
            .inject(&mut self.link, port.peer, call.envelope(port.endpoint), payload)
            .map_err(|_| Error::AGAIN)?;
        self.link.tables.count_sent(call.endpoint);
        self.dispatch(port.peer, payload.length);
        self.note_activity();
        Ok(())
    }

    #[inline(always)]
    pub fn send(&mut self, call: Call, parts: &[Region]) -> Result {
        let endpoint = self.link.tables.enabled(call.endpoint)?;
        let port = self.link.tables.port(endpoint.address_vector, call.address)?;
        let mut operation = call.operation(&endpoint.sending, flag::SEND);
        let flags = operation.flags;
        let payload = self.payload(&mut operation, flags, parts);
        let send = Send {
            to: port.peer,
            envelope: call.envelope(port.endpoint),
            payload,
            confirmed: operation.flags & (flag::DELIVERY_COMPLETE | flag::MATCH_COMPLETE) != 0,
            context: operation,
        };
        self.engine.send(&mut self.link, send);
        self.dispatch(port.peer, payload.length);
        self.note_activity();
        Ok(())
    }

    #[inline(always)]
    pub fn payload(&mut self, operation: &mut Operation, flags: u64, parts: &[Region]) -> Region {
        match parts {
            [] => Region::default(),
            [part] if flags & flag::INJECT == 0 => *part,
            _ => self.gather(operation, parts),
        }
    }

    fn gather(&mut self, operation: &mut Operation, parts: &[Region]) -> Region {
        let mut bytes = Vec::with_capacity(total_length(parts));
        for part in parts {
            self.link.append(*part, &mut bytes);
        }
        self.bounce(operation, Bounce { bytes, parts: Vec::new() })
    }

    pub fn bounce(&mut self, operation: &mut Operation, bounce: Bounce) -> Region {
        let (key, region) = self.link.tables.add_bounce(bounce);
        operation.bounce = Some(key);
        region
    }

    #[inline(always)]
    pub fn receive(&mut self, call: Call, parts: &[Region]) -> Result {
        let endpoint = self.link.tables.enabled(call.endpoint)?;
        let mut operation = call.operation(&endpoint.receiving, flag::RECV);
        let is_claimed = operation.flags & (flag::PEEK | flag::CLAIM) == flag::CLAIM;
        let source = match endpoint.is_directed && call.address != NO_ADDRESS && !is_claimed {
            true => Some(self.link.tables.port(endpoint.address_vector, call.address)?),
            false => None,
        };
        let selector = Selector {
            endpoint: call.endpoint,
            tagged: call.tag.is_some(),
            source,
            tag: call.tag.unwrap_or(0),
            ignore: call.ignore,
        };
        let until_below =
            (operation.flags & flag::MULTI_RECV != 0).then_some(endpoint.min_multi_receive_bytes);
        if operation.flags & (flag::PEEK | flag::CLAIM | flag::DISCARD) != 0 {
            // A reference would keep it on the stack in the common case too, and reading it back from
            // there waits for every earlier store, such as those of the last message sent.
            return self.probe(operation, &Selector { ..selector }, parts);
        }
        if until_below.is_some() && parts.len() > 1 {
            return Err(Error::INVALID);
        }
        let buffer = self.landing(&mut operation, parts);
        self.engine
            .receive(&mut self.link, Receive { selector, buffer, until_below, context: operation });
        self.dispatch_replies();
        self.note_activity();
        Ok(())
    }

    #[inline(always)]
    pub fn landing(&mut self, operation: &mut Operation, parts: &[Region]) -> Region {
        match parts {
            [] => Region::default(),
            [part] => *part,
            _ => {
                let bytes = vec![0; total_length(parts)];
                self.bounce(operation, Bounce { bytes, parts: parts.to_vec() })
            }
        }
    }

    /// `FI_PEEK`, `FI_CLAIM` and `FI_DISCARD`, as in fi_tagged(3).
    fn probe(&mut self, mut operation: Operation, selector: &Selector, parts: &[Region]) -> Result {
        let has = |flag| operation.flags & flag != 0;
        let (peeks, claims, discards) = (has(flag::PEEK), has(flag::CLAIM), has(flag::DISCARD));
        let key = operation.context;
        if !peeks && !claims || peeks && claims && discards {
            return Err(Error::BAD_FLAGS);
        }
        if peeks {
            self.engine.end_lull();
            self.progress();
            match self.engine.peek(selector, (claims || discards).then_some(key)) {
                Some(_) if discards => {}
                Some((envelope, length)) => {
                    let entry = Entry::received(&envelope, Region { address: 0, length });
                    self.link.tables.report(operation, entry);
                    self.note_activity();
                    return Ok(());
                }
                None => {
                    let entry = Entry { error: Some(Error::NO_MESSAGE), ..Entry::default() };
                    self.link.tables.report(operation, entry);
                    return Ok(());
                }
            }
        }
        self.note_activity();
        let buffer = self.landing(&mut operation, if discards { &[] } else { parts });
        if self.engine.receive_claimed(&mut self.link, key, buffer, operation) {
            self.dispatch_replies();
            return Ok(());
        }
        operation.bounce.map(|key| self.link.tables.take_bounce(key));
        Err(Error::NO_ENTRY)
    }
}
