//! The one way in which agents agree: each gives a part, and all get every part.

use std::collections::HashMap;

use belay_control::NodeId;
use belay_control::node::{Event, Parts, Topic};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::node::Node;

type Continuation = Box<dyn FnOnce(&mut Node<'_>, Parts)>;

/// The gathers that this agent has joined and that are not complete. A halt drops them.
#[derive(Default)]
pub struct Gathers(HashMap<Topic, Continuation>);

impl Node<'_> {
    /// Goes on with `next` once every seated node has come with the same `topic`, which must not
    /// be in use. The parts are in the order of their nodes; with `None` everywhere it is a barrier.
    pub fn gather<T: Serialize + DeserializeOwned>(
        &mut self,
        topic: impl Into<Topic>,
        part: Option<T>,
        next: impl FnOnce(&mut Node<'_>, Vec<(NodeId, T)>) + 'static,
    ) {
        let topic = topic.into();
        let part = part.map(|part| postcard::to_stdvec(&part).expect("it is plain data"));
        let decode = |(node, bytes): (NodeId, Vec<u8>)| {
            (node, postcard::from_bytes(&bytes).expect("all agents come from one build"))
        };
        let next = move |node: &mut Node<'_>, parts: Parts| {
            next(node, parts.into_iter().map(decode).collect());
        };
        self.gathers.0.insert(topic.clone(), Box::new(next));
        self.tell(Event::Gather { topic, part });
    }

    pub fn gathered(&mut self, topic: &Topic, parts: Parts) {
        if let Some(next) = self.gathers.0.remove(topic) {
            next(self, parts);
        }
    }
}
