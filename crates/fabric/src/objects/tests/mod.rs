//! What libfabric's manual promises and MPI programs do not reach. Traffic between processes is
//! tested with real MPIs, in tests/it/messages.rs.

mod caller;
mod one_sided;

use std::ptr::null_mut;

use self::caller::{CONTEXT, HEAP_CALLS, Pair, call, get_info, part};
use crate::sys::*;

/// One for each class of message.
const LENGTHS: [usize; 4] = [20, 2000, 50_000, 1 << 20];

fn pattern(length: usize) -> Vec<u8> {
    (0..=250).cycle().take(length).collect()
}

/// fi_getinfo(3)
#[test]
fn only_what_works_is_offered() {
    let with_caps = |caps| get_info(&fi_info { caps, ..Default::default() }).err();
    const MULTICAST: u64 = 1 << 5;
    assert_eq!(with_caps(flag::TAGGED | flag::DIRECTED_RECV), None);
    assert_eq!(with_caps(flag::TAGGED | MULTICAST), Some(Error::NO_DATA));
    let ep_attr = &mut fi_ep_attr { type_: FI_EP_MSG, ..Default::default() };
    assert_eq!(get_info(&fi_info { ep_attr, ..Default::default() }).err(), Some(Error::NO_DATA));
}

/// fi_av(3)
#[test]
fn addresses_outside_the_job_are_refused() {
    let Pair { sender, .. } = &Pair::open();
    let (mut other_job, mut other_rank) = (sender.name(), sender.name());
    other_job.realm += 1;
    other_rank.number += 1;
    assert_eq!((sender.insert(other_job), sender.insert(other_rank)), (None, None));
    let sent = call!(sender.it, msg => inject(null_mut(), 0, 99));
    assert_eq!(sent, status(Err(Error::INVALID)));
}

/// fi_msg(3)
#[test]
fn parts_are_gathered_and_scattered() {
    let Pair { sender, receiver, .. } = &Pair::open();
    for length in LENGTHS {
        let (mut sent, mut received) = (pattern(length), vec![0; length + 5]);
        let (head, tail) = sent.split_at_mut(7);
        let from = [part(head), part(&mut []), part(tail)];
        let (head, tail) = received.split_at_mut(length / 2);
        let into = [part(head), part(tail)];
        call!(receiver.it, msg => recvv(into.as_ptr(), null_mut(), 2, NO_ADDRESS, CONTEXT));
        call!(sender.it, msg => sendv(from.as_ptr(), null_mut(), 3, receiver.address, CONTEXT));
        let entry = receiver.next().unwrap();
        assert_eq!(
            (entry.op_context, entry.flags, entry.len),
            (CONTEXT, flag::RECV | flag::MSG, length)
        );
        assert_eq!(sender.next().unwrap().flags, flag::SEND | flag::MSG);
        assert!(received[..length] == sent);
    }
    assert_eq!(call!(sender.counter, ops => read()), LENGTHS.len() as u64);
    assert_eq!(call!(receiver.counter, ops => wait(9, 0)), status(Err(Error::TIMED_OUT)));
}

/// fi_msg(3), `FI_MULTI_RECV`
#[test]
fn one_buffer_takes_messages_until_it_is_nearly_full() {
    let Pair { sender, receiver, .. } = &Pair::open();
    let inject = |byte: u8| {
        let bytes = [byte; 100];
        call!(sender.it, msg => injectdata(bytes.as_ptr().cast(), 100, byte.into(), receiver.address))
    };
    inject(0);
    assert!(receiver.next().is_none());
    let mut buffer = [9; 350];
    let whole = part(&mut buffer);
    let message = fi_msg { msg_iov: &whole, iov_count: 1, addr: NO_ADDRESS, ..Default::default() };
    call!(receiver.it, msg => recvmsg(&message, flag::MULTI_RECV));
    assert_eq!([1, 2, 3].map(inject), [0; 3]);
    for index in 0..3 {
        let entry = receiver.next().unwrap();
        assert_eq!(
            (entry.data, entry.buf.addr() - whole.iov_base.addr()),
            (index as u64, 100 * index)
        );
        assert_eq!(entry.flags & flag::MULTI_RECV != 0, index == 2);
    }
    assert!(receiver.next().is_none());
    assert_eq!([buffer[99], buffer[100], buffer[299], buffer[300]], [0, 1, 2, 9]);
}

/// fi_tagged(3)
#[test]
fn messages_are_peeked_claimed_and_discarded() {
    let Pair { sender, receiver, .. } = &Pair::open();
    for length in LENGTHS {
        let (sent, mut received) = (pattern(length), vec![0; length]);
        let mut receive = |flags| {
            assert_eq!(receiver.receive(NO_ADDRESS, 4, &mut received, flags), 0);
            receiver.next().map(|entry| (Error(entry.err), entry.len)).unwrap()
        };
        (0..3).for_each(|_| sender.send(receiver, 4, &sent));
        assert!(receiver.next().is_none());
        assert_eq!(receive(flag::PEEK), (Error(0), length));
        assert_eq!(receive(flag::PEEK | flag::DISCARD).0, Error(0));
        assert_eq!(receive(flag::PEEK | flag::CLAIM), (Error(0), length));
        assert_eq!(receive(flag::CLAIM | flag::DISCARD).0, Error(0));
        assert_eq!(receive(flag::PEEK | flag::CLAIM), (Error(0), length));
        assert_eq!(receive(flag::PEEK).0, Error::NO_MESSAGE);
        assert_eq!(receive(flag::CLAIM), (Error(0), length));
        assert!(received == sent);
        assert_eq!(std::iter::from_fn(|| sender.next()).count(), 3);
    }
    assert_eq!(receiver.receive(NO_ADDRESS, 4, &mut [], flag::CLAIM), status(Err(Error::NO_ENTRY)));
}

/// fi_cq(3) and fi_endpoint(3)
#[test]
fn truncated_and_cancelled_receives_are_errors() {
    let Pair { sender, receiver, .. } = &Pair::open();
    let (mut passed_over, mut short) = ([0; 10], [0; 10]);
    receiver.receive(receiver.address, 1, &mut passed_over, 0);
    for length in LENGTHS {
        let sent = pattern(length);
        receiver.receive(sender.address, 1, &mut short, 0);
        sender.send(receiver, 1, &sent);
        let entry = receiver.next().unwrap();
        assert_eq!((Error(entry.err), entry.len, entry.olen), (Error::TRUNCATED, 10, length - 10));
        assert_eq!((sender.next().unwrap().err, &short[..]), (0, &sent[..10]));
    }
    call!(receiver.it, ops => cancel(CONTEXT));
    assert_eq!((Error(receiver.next().unwrap().err), passed_over), (Error::CANCELLED, [0; 10]));
}

#[test]
fn frames_in_flight_survive_restores_that_leave_the_heap_alone() {
    let Pair { sender, receiver, .. } = &Pair::open();
    let sent = LENGTHS.map(pattern);
    sent.iter().for_each(|bytes| sender.send(receiver, 2, bytes));
    let before = HEAP_CALLS.get();
    crate::request_snapshot(3);
    crate::request_snapshot(8);
    assert_eq!(HEAP_CALLS.get(), before);
    // A request that finds the lock held is met when it is released.
    crate::node::with(|node| {
        crate::request_snapshot(9);
        assert_eq!(node.engine.epoch(), 8);
    });
    assert_eq!(crate::node::with(|node| node.engine.epoch()), 9);
    for bytes in &sent {
        let mut received = vec![0; bytes.len()];
        receiver.receive(sender.address, 2, &mut received, 0);
        assert_eq!(receiver.next().unwrap().len, bytes.len());
        assert!(received == *bytes);
    }
}
