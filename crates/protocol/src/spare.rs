//! Buffers for messages that come before their receives. `malloc` would give large ones back to the
//! kernel each time, and the page faults cost several times the copy.

const LEAST_BYTES: usize = 4 << 10;
const MOST_BYTES_IN_ALL: usize = 2 << 20;
const MOST_BUFFERS: usize = 32;

#[derive(Clone, Default, Hash)]
pub(crate) struct SpareBuffers(Vec<Vec<u8>>);

impl SpareBuffers {
    /// An empty buffer with room for `bytes`, and little more.
    pub fn take(&mut self, bytes: usize) -> Vec<u8> {
        let fits = |buffer: &Vec<u8>| (bytes..=bytes + bytes / 8).contains(&buffer.capacity());
        let spare = (bytes >= LEAST_BYTES).then(|| self.0.iter().rposition(fits)).flatten();
        spare.map_or_else(|| Vec::with_capacity(bytes), |index| self.0.remove(index))
    }

    pub fn keep(&mut self, mut buffer: Vec<u8>) {
        if buffer.capacity() < LEAST_BYTES {
            return;
        }
        buffer.clear();
        self.0.push(buffer);
        while self.0.len() > MOST_BUFFERS
            || self.0.iter().map(Vec::capacity).sum::<usize>() > MOST_BYTES_IN_ALL
        {
            self.0.remove(0);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_is_used_again_only_for_about_its_own_size() {
        let mut spare = SpareBuffers::default();
        (0..100).for_each(|_| spare.keep(vec![1; 100_000]));
        assert_eq!(spare.0.len(), MOST_BYTES_IN_ALL / 100_000);
        let capacities = [50_000, 95_000, 100_001].map(|bytes| spare.take(bytes).capacity());
        assert_eq!(capacities, [50_000, 100_000, 100_001]);
        assert!(spare.take(100_000).is_empty());
    }
}
