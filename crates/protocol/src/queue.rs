//! Receives or messages in the order of their coming. A match is nearly always at the front; when
//! it is not, an index keeps a flood that is received backwards from taking quadratic time.

use std::collections::{BTreeSet, VecDeque};

use crate::{Port, Selector};

/// So many items are looked at one by one.
const SCANNED: usize = if cfg!(test) { 2 } else { 32 };
/// The messages are indexed for so many kinds of receive at once.
const MOST_SHAPES: usize = 8;

/// Which parts of an envelope a receive looks at.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    has_source: bool,
    ignore: u64,
}

impl Shape {
    fn of(selector: &Selector) -> Self {
        Self { has_source: selector.source.is_some(), ignore: selector.ignore }
    }

    /// The same for a message and a receive that match. Others may share it.
    fn key(self, source: Option<Port>, tag: u64) -> u64 {
        let source = source.filter(|_| self.has_source).map_or(0, |port| port.peer as u64 + 1);
        let mix =
            |key: u64, word: u64| (key.rotate_left(29) ^ word).wrapping_mul(0x9e37_79b9_7f4a_7c15);
        [self.ignore, source, tag & !self.ignore].into_iter().fold(0, mix)
    }
}

#[derive(Clone, Hash)]
pub(crate) struct Queue<T> {
    /// While there is an index, an item that is taken leaves a gap.
    items: VecDeque<Option<T>>,
    index: Option<Box<Index>>,
}

#[derive(Clone, Default, Hash)]
struct Index {
    /// Keys and positions.
    entries: BTreeSet<(u64, usize)>,
    /// Each with the number of items that have been entered for it.
    shapes: Vec<(Shape, usize)>,
    entered: usize,
    gaps: usize,
}

impl<T> Default for Queue<T> {
    fn default() -> Self {
        Self { items: VecDeque::new(), index: None }
    }
}

impl<T> Queue<T> {
    #[inline]
    pub fn is_empty(&self) -> bool {
        self.items.is_empty()
    }

    #[inline(always)]
    pub fn push(&mut self, item: T) {
        self.items.push_back(Some(item));
    }

    #[inline]
    pub fn at(&mut self, position: usize) -> &mut T {
        self.items[position].as_mut().expect("it was found")
    }

    #[inline(always)]
    pub fn remove(&mut self, position: usize) -> T {
        let item = match position {
            0 if self.index.is_none() => self.items.pop_front().flatten(),
            _ => self.remove_within(position),
        };
        item.expect("it was found")
    }

    #[inline(never)]
    fn remove_within(&mut self, position: usize) -> Option<T> {
        let Some(index) = &mut self.index else { return self.items.remove(position)? };
        let item = self.items[position].take();
        index.gaps += 1;
        if 2 * index.gaps >= self.items.len() {
            self.index = None;
            self.items.retain(Option::is_some);
            self.items.shrink_to(2 * self.items.len().max(SCANNED));
        }
        item
    }

    pub fn into_items(self) -> impl Iterator<Item = T> {
        self.items.into_iter().flatten()
    }

    pub fn position(&self, is_wanted: impl Fn(&T) -> bool) -> Option<usize> {
        self.items.iter().position(|item| item.as_ref().is_some_and(&is_wanted))
    }

    /// `Err` if only the index can tell.
    #[inline(always)]
    fn scan(&self, is_wanted: impl Fn(&T) -> bool) -> Result<Option<usize>, ()> {
        let mut front = self.items.iter().take(SCANNED);
        let found = front.position(|item| item.as_ref().is_some_and(&is_wanted));
        if found.is_some() || self.items.len() <= SCANNED { Ok(found) } else { Err(()) }
    }

    /// The oldest message that `selector` takes. `origin` gives a message's source and tag.
    #[inline(always)]
    pub fn message_for(
        &mut self,
        selector: &Selector,
        origin: impl Fn(&T) -> (Port, u64),
    ) -> Option<usize> {
        let is_wanted = |item: &T| selector.accepts(origin(item));
        self.scan(is_wanted).unwrap_or_else(|()| self.look_up_message(selector, &origin))
    }

    #[inline(never)]
    fn look_up_message(
        &mut self,
        selector: &Selector,
        origin: impl Fn(&T) -> (Port, u64),
    ) -> Option<usize> {
        let (index, shape) = (self.index.get_or_insert_default(), Shape::of(selector));
        let known = index.shapes.iter().position(|(other, _)| *other == shape);
        let entered = known.map_or(0, |at| index.shapes.remove(at).1);
        if index.shapes.len() == MOST_SHAPES {
            **index = Index { gaps: index.gaps, ..Index::default() };
        }
        index.shapes.push((shape, self.items.len()));
        for position in entered..self.items.len() {
            if let Some((source, tag)) = self.items[position].as_ref().map(&origin) {
                index.entries.insert((shape.key(Some(source), tag), position));
            }
        }
        let key = shape.key(selector.source, selector.tag);
        index.first(&self.items, key, |item| selector.accepts(origin(item)))
    }

    /// The oldest receive that takes a message of that source and tag.
    #[inline(always)]
    pub fn receive_for(
        &mut self,
        origin: (Port, u64),
        selector: impl Fn(&T) -> &Selector,
    ) -> Option<usize> {
        let is_wanted = |item: &T| selector(item).accepts(origin);
        self.scan(is_wanted).unwrap_or_else(|()| self.look_up_receive(origin, &selector))
    }

    #[inline(never)]
    fn look_up_receive(
        &mut self,
        origin @ (source, tag): (Port, u64),
        selector: impl Fn(&T) -> &Selector,
    ) -> Option<usize> {
        let index = self.index.get_or_insert_default();
        for position in std::mem::replace(&mut index.entered, self.items.len())..self.items.len() {
            if let Some(selector) = self.items[position].as_ref().map(&selector) {
                let shape = Shape::of(selector);
                if !index.shapes.contains(&(shape, 0)) {
                    index.shapes.push((shape, 0));
                }
                index.entries.insert((shape.key(selector.source, selector.tag), position));
            }
        }
        (0..index.shapes.len())
            .filter_map(|at| {
                let key = index.shapes[at].0.key(Some(source), tag);
                index.first(&self.items, key, |item| selector(item).accepts(origin))
            })
            .min()
    }
}

impl Index {
    /// Drops the entries of gaps on its way.
    fn first<T>(
        &mut self,
        items: &VecDeque<Option<T>>,
        key: u64,
        is_wanted: impl Fn(&T) -> bool,
    ) -> Option<usize> {
        let mut from = 0;
        loop {
            let &(_, position) = self.entries.range((key, from)..=(key, usize::MAX)).next()?;
            match &items[position] {
                Some(item) if is_wanted(item) => return Some(position),
                Some(_) => {}
                None => drop(self.entries.remove(&(key, position))),
            }
            from = position + 1;
        }
    }
}
