//! fi_rma(3), fi_atomic(3) and fi_mr(3).

use std::ptr::{null, null_mut};

use super::caller::{CONTEXT, Endpoint, Pair, call, part};
use super::{LENGTHS, pattern};
use crate::sys::*;

const KEY: u64 = 7;
const BOTH: u64 = flag::REMOTE_READ | flag::REMOTE_WRITE;

struct Window(*mut fid_mr);

impl Window {
    fn open<T>(pair: &Pair, memory: &mut [T], access: u64) -> Result<Self> {
        let (start, length, mut region) = (memory.as_mut_ptr(), size_of_val(memory), null_mut());
        let status = call!(pair.domain,
            mr => reg(start.cast(), length, access, 0, KEY, 0, &mut region, null_mut()));
        if status == 0 { Ok(Self(region)) } else { Err(Error(-status)) }
    }
}

impl Drop for Window {
    fn drop(&mut self) {
        assert_eq!(call!(self.0, fid.ops => close()), 0);
    }
}

impl Pair {
    /// The error of the completion, or 0.
    fn transfer(&self, reads: bool, bytes: &mut [u8], offset: u64, key: u64) -> i32 {
        let (it, to) = (self.sender.it, self.receiver.address);
        let (start, length) = (bytes.as_mut_ptr().cast(), bytes.len());
        let status = match reads {
            true => call!(it, rma => read(start, length, null_mut(), to, offset, key, CONTEXT)),
            false => call!(it, rma => write(start, length, null_mut(), to, offset, key, CONTEXT)),
        };
        let entry = self.sender.next().unwrap();
        let flags = flag::RMA | if reads { flag::READ } else { flag::WRITE };
        assert_eq!((status, entry.op_context, entry.flags), (0, CONTEXT, flags));
        entry.err
    }

    /// What becomes of `target`.
    fn update<T: Copy + PartialEq, const N: usize>(
        &self,
        (datatype, operator): (fi_datatype, fi_op),
        [target, operands, comparands]: [[T; N]; 3],
    ) -> [T; N] {
        let (mut memory, mut results) = (target, operands);
        let _window = Window::open(self, &mut memory, BOTH).unwrap();
        let (it, to, none) = (self.sender.it, self.receiver.address, null_mut());
        let (operands, old) = (operands.as_ptr().cast(), results.as_mut_ptr().cast());
        let status = if operator >= FI_CSWAP {
            call!(it, atomic => compwrite(operands, N, none, comparands.as_ptr().cast(), none, old,
                none, to, 0, KEY, datatype, operator, CONTEXT))
        } else {
            call!(it, atomic => readwrite(operands, N, none, old, none, to, 0, KEY, datatype,
                operator, CONTEXT))
        };
        assert_eq!((status, self.sender.next().unwrap().err), (0, 0));
        assert!(results == target);
        memory
    }
}

fn count(endpoint: &Endpoint) -> u64 {
    call!(endpoint.counter, ops => read())
}

#[test]
fn parts_are_written_and_read_and_the_target_is_told() {
    let pair @ Pair { sender, receiver, .. } = &Pair::open();
    for (done, length) in (0..).zip(LENGTHS) {
        let (mut memory, mut sent, mut read) =
            (vec![0; length + 4], pattern(length), vec![0; length]);
        let _window = Window::open(pair, &mut memory, BOTH).unwrap();
        let (head, tail) = sent.split_at_mut(7);
        let message = fi_msg_rma {
            msg_iov: &[part(head), part(tail)] as *const iovec,
            iov_count: 2,
            addr: receiver.address,
            rma_iov: &fi_rma_iov { addr: 3, len: length, key: KEY },
            rma_iov_count: 1,
            data: 42,
            ..Default::default()
        };
        assert_eq!(call!(sender.it, rma => writemsg(&message, flag::REMOTE_CQ_DATA)), 0);
        assert_eq!(sender.next().unwrap().err, 0);
        assert!(memory[3..=length + 2] == sent && memory[length + 3] == 0);
        let told = receiver.next().unwrap();
        let flags = flag::RMA | flag::REMOTE_WRITE | flag::REMOTE_CQ_DATA;
        assert_eq!((told.flags, told.data, told.len), (flags, 42, length));

        let (head, tail) = read.split_at_mut(length / 2);
        let into = [part(head), part(tail)];
        call!(sender.it, rma => readv(into.as_ptr(), null_mut(), 2, receiver.address, 3, KEY, CONTEXT));
        assert_eq!(sender.next().unwrap().err, 0);
        assert!(read == sent && receiver.next().is_none());
        assert_eq!([count(sender), count(receiver)], [2 * done + 2; 2]);
    }
}

#[test]
fn a_refused_access_is_an_error_entry_and_touches_nothing() {
    let pair = &Pair::open();
    for (length, reads) in LENGTHS.into_iter().flat_map(|length| [(length, false), (length, true)])
    {
        let (mut memory, mut bytes) = (vec![1; length], vec![2; length]);
        let mut refusal = |offset, key| Error(pair.transfer(reads, &mut bytes, offset, key));
        let other_way = if reads { flag::REMOTE_WRITE } else { flag::REMOTE_READ };
        let window = Window::open(pair, &mut memory, other_way).unwrap();
        assert_eq!(Window::open(pair, &mut [0], BOTH).err(), Some(Error::KEY_IN_USE));
        assert_eq!(refusal(0, KEY), Error::DENIED);
        drop(window);
        assert_eq!(refusal(0, KEY), Error::UNKNOWN_KEY);
        let _window = Window::open(pair, &mut memory, BOTH).unwrap();
        assert_eq!(refusal(0, KEY + 1), Error::UNKNOWN_KEY);
        assert_eq!([refusal(1, KEY), refusal(u64::MAX, KEY)], [Error::OUT_OF_BOUNDS; 2]);
        assert!(memory == vec![1; length] && bytes == vec![2; length]);
        assert_eq!(pair.transfer(reads, &mut bytes, 0, KEY), 0);
        assert!(memory == bytes);
    }
}

#[test]
fn operators_do_what_the_manual_says() {
    let pair = &Pair::open();
    let (target, operands, comparands) = ([6, -3, 0], [3, 5, 7], [6, -4, 1]);
    for (operator, expected) in [
        (FI_MIN, [3, -3, 0]),
        (FI_MAX, [6, 5, 7]),
        (FI_SUM, [9, 2, 7]),
        (FI_PROD, [18, -15, 0]),
        (FI_LOR, [1, 1, 1]),
        (FI_LAND, [1, 1, 0]),
        (FI_LXOR, [0, 0, 1]),
        (FI_BOR, [7, -3, 7]),
        (FI_BAND, [2, 5, 0]),
        (FI_BXOR, [5, -8, 7]),
        (FI_ATOMIC_READ, target),
        (FI_ATOMIC_WRITE, operands),
        (FI_CSWAP, [3, -3, 0]),
        (FI_CSWAP_NE, [6, 5, 7]),
        (FI_CSWAP_LE, [3, 5, 0]),
        (FI_CSWAP_LT, [6, 5, 0]),
        (FI_CSWAP_GE, [3, -3, 7]),
        (FI_CSWAP_GT, [6, -3, 7]),
        (FI_MSWAP, [2, 5, 1]),
    ] {
        let arrays: [[i32; 3]; 3] = [target, operands, comparands];
        assert_eq!(pair.update((FI_INT32, operator), arrays), expected, "{operator}");
        for index in 0..3 {
            let lone = pair.update((FI_INT64, operator), arrays.map(|it| [i64::from(it[index])]));
            assert_eq!(lone, [expected[index].into()], "{operator}");
        }
    }
    assert_eq!(pair.update((FI_UINT8, FI_MAX), [[200_u8], [100], [0]]), [200]);
    assert_eq!(pair.update((FI_INT16, FI_SUM), [[i16::MAX], [1], [0]]), [i16::MIN]);
    assert_eq!(pair.update((FI_UINT128, FI_SUM), [[u128::MAX / 2], [1], [0]]), [1 << 127]);
    assert_eq!(pair.update((FI_DOUBLE, FI_SUM), [[0.5_f64], [0.25], [0.0]]), [0.75]);
    let complex: [[[f32; 2]; 1]; 3] = [[[1.0, 2.0]], [[3.0, 4.0]], [[0.0; 2]]];
    assert_eq!(pair.update((FI_FLOAT_COMPLEX, FI_PROD), complex), [[-5.0, 10.0]]);

    let query = |datatype, operator| {
        Error(-call!(pair.domain, ops => query_atomic(datatype, operator, null_mut(), 0)))
    };
    for (datatype, operator) in [(FI_DOUBLE, FI_BOR), (FI_LONG_DOUBLE, FI_SUM), (FI_INT8, FI_CSWAP)]
    {
        assert_eq!(query(datatype, operator), Error::NO_SUCH_OPERATION);
    }
    let (none, to) = (null_mut(), pair.receiver.address);
    let too_many = call!(pair.sender.it,
        atomic => write(CONTEXT, 513, none, to, 0, KEY, FI_INT64, FI_SUM, none));
    assert_eq!(too_many, status(Err(Error::MESSAGE_SIZE)));
    let no_target = fi_msg_rma { rma_iov: null(), ..Default::default() };
    assert_eq!(call!(pair.sender.it, rma => readmsg(&no_target, 0)), status(Err(Error::INVALID)));
}

/// More than sequence numbers can count, in an order that matters, with restores among them.
#[test]
fn a_flood_of_atomics_is_applied_once_and_in_order() {
    let pair @ Pair { sender, receiver, .. } = &Pair::open();
    let (mut memory, mut expected, mut refusals) = ([1_u64], 1_u64, 0);
    let _window = Window::open(pair, &mut memory, BOTH).unwrap();
    for step in 0..70_000_u64 {
        let (operator, operand) = if step % 2 == 0 { (FI_SUM, step) } else { (FI_PROD, 3) };
        expected =
            if step % 2 == 0 { expected.wrapping_add(step) } else { expected.wrapping_mul(3) };
        let operand = (&raw const operand).cast();
        while call!(sender.it,
            atomic => inject(operand, 1, receiver.address, 0, KEY, FI_UINT64, operator))
            != 0
        {
            refusals += 1;
            count(sender);
        }
        if step % 9973 == 0 {
            crate::request_snapshot(crate::node::with(|node| node.engine.epoch()) + 1);
        }
    }
    assert_eq!(call!(sender.counter, ops => wait(70_000, 60_000)), 0);
    assert!(memory == [expected] && refusals > 0 && sender.next().is_none());
}
