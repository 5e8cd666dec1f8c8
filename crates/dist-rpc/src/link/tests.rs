use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::wire::{
    Action, Carried, Chain, ChainEnd, Head, Hop, MAX_HOPS, Malformed, Note, Request, ShutdownResult, Status, TAG, Trace,
};
use super::*;

const PIECE: usize = 16 << 10;

fn request(id: u64) -> Request<'static> {
    let (action, timeout) = (Action::Call, Duration::from_secs(1));
    Request { id, action, nested: false, timeout, types: 0, object: 0, name: "echo".into() }
}

fn response(id: u64) -> Head<'static> {
    Head::Response { id, status: Status::Ok }
}

fn pattern(len: usize) -> Vec<u8> {
    (0..len).map(|index| (index * 31 + len) as u8 ^ (index >> 8) as u8).collect()
}

fn payload(body: usize, buffers: &[(u32, usize)]) -> Outgoing<'static> {
    let buffer = |&(log_width, count): &(u32, usize)| {
        let mut words = Words::with_capacity(1 << log_width, count << log_width).unwrap();
        words.extend(&pattern(count << log_width));
        Arc::new(words)
    };
    Outgoing { body: Body::Owned(pattern(body)), buffers: buffers.iter().map(buffer).collect() }
}

/// Takes up to `most` pieces out, with a refusal before each.
fn pieces(outbox: &mut Outbox, most: usize) -> Vec<Vec<u8>> {
    let mut pieces = Vec::new();
    while pieces.len() < most && !outbox.is_empty() {
        let Ok(_) = outbox.send_one(|_| Ok::<_, Infallible>(false));
        let Ok(_) = outbox.send_one(|parts| {
            pieces.push(parts.concat());
            Ok::<_, Infallible>(true)
        });
    }
    assert!(pieces.iter().all(|piece| (1..=PIECE).contains(&piece.len())));
    pieces
}

fn events(inbox: &mut Inbox, pieces: &[Vec<u8>]) -> Result<Vec<Event>, Malformed> {
    let mut events = Vec::new();
    pieces.iter().try_for_each(|piece| inbox.accept(TAG, piece, |event| events.push(event)))?;
    Ok(events)
}

fn messages(events: Vec<Event>) -> Vec<(u64, Result<Payload, Refusal>)> {
    let message = |event| match event {
        Event::Message(Head::Request(Request { id, .. }) | Head::Response { id, .. }, payload) => (id, payload),
        other => panic!("not a message: {other:?}"),
    };
    events.into_iter().map(message).collect()
}

fn sizes() -> impl Strategy<Value = Vec<(usize, Vec<(u32, usize)>)>> {
    let body = prop_oneof![0..100_usize, 8190..8196_usize, 0..60_000_usize];
    vec((body, vec((0..4_u32, 1..5000_usize), 0..3)), 1..24)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 128, rng_seed: RngSeed::Fixed(5), failure_persistence: None, ..Default::default() })]

    #[test]
    fn every_message_arrives_whole_and_once(sizes in sizes(), pace in 0..4_usize) {
        let (mut outbox, mut sent) = (Outbox::new(PIECE), Vec::new());
        for (id, (body, buffers)) in (0..).zip(&sizes) {
            let head = if id % 2 == 0 { response(id) } else { Head::Request(request(id)) };
            outbox.push(&head, payload(*body, buffers));
            sent.extend(pieces(&mut outbox, pace));
        }
        sent.extend(pieces(&mut outbox, usize::MAX));
        prop_assert_eq!(outbox.streamed_replies(), 0);
        let mut arrived = messages(events(&mut Inbox::new(1 << 20, Arc::default()), &sent).unwrap());
        arrived.sort_by_key(|&(id, _)| id);
        let expected = (0..).zip(&sizes).map(|(id, (body, buffers))| (id, Ok(payload(*body, buffers).into_payload())));
        prop_assert!(arrived.into_iter().eq(expected));
    }

    #[test]
    fn cut_and_garbled_pieces_give_nothing_over_the_limit(
        sizes in sizes(),
        damage in vec((any::<usize>(), 0..80_usize, any::<u8>(), any::<bool>()), 1..4),
    ) {
        let mut outbox = Outbox::new(PIECE);
        (0..).zip(&sizes).for_each(|(id, (body, buffers))| outbox.push(&Head::Request(request(id)), payload(*body, buffers)));
        let mut sent = pieces(&mut outbox, usize::MAX);
        for (piece, at, byte, cut) in damage {
            let piece = piece % sent.len();
            match sent[piece].get_mut(at) {
                Some(old) if !cut => *old = byte,
                _ => sent[piece].truncate(at),
            }
        }
        for event in events(&mut Inbox::new(50_000, Arc::default()), &sent).unwrap_or_default() {
            if let Event::Message(_, Ok(Payload { body, buffers })) = event {
                prop_assert!(body.len() + buffers.iter().map(|words| words.bytes().len()).sum::<usize>() <= 50_000);
            }
        }
    }

    #[test]
    fn a_carried_request_must_be_whole(args in vec(any::<u8>(), 0..50), cut in any::<usize>()) {
        let carried = || Carried { caller: 3, callee: 1, request: request(9), args: &args };
        let bytes = carried().encode();
        prop_assert_eq!(Carried::decode(&bytes), Ok(carried()));
        prop_assert!(Carried::decode(&bytes[..cut % bytes.len()]).is_err());
        prop_assert!(Carried::decode(&[&bytes[..], &[0]].concat()).is_err());
    }
}

#[test]
fn the_documented_example_is_what_is_sent() {
    let mut outbox = Outbox::new(PIECE);
    outbox.push(&Head::Request(request(7)), b"hi".to_vec().into());
    let hex: Vec<String> = pieces(&mut outbox, 1)[0].iter().map(|byte| format!("{byte:02x}")).collect();
    let documented = "01 0700000000000000 00 00 00ca9a3b00000000 0000000000000000 0000000000000000 0400 6563686f 0000 \
                      0200000000000000 6869";
    assert_eq!(hex.concat(), documented.replace(' ', ""));
}

#[test]
fn small_messages_share_a_piece_and_overtake_large_ones() {
    let (mut outbox, mut inbox) = (Outbox::new(PIECE), Inbox::new(1 << 30, Arc::default()));
    outbox.push(&response(0), payload(4 << 20, &[]));
    assert!(events(&mut inbox, &pieces(&mut outbox, 3)).unwrap().is_empty());
    outbox.push(&response(1), payload(40_000, &[]));
    (2..66).for_each(|id| outbox.push(&response(id), payload(64, &[])));
    assert_eq!(messages(events(&mut inbox, &pieces(&mut outbox, 1)).unwrap()).len(), 64);
    assert_eq!(messages(events(&mut inbox, &pieces(&mut outbox, 6)).unwrap())[0].0, 1);
}

#[test]
fn a_message_over_the_limit_is_refused_at_its_head_and_skipped() {
    let (mut outbox, mut inbox) = (Outbox::new(PIECE), Inbox::new(100_000, Arc::default()));
    outbox.push(&response(0), payload(50_000, &[(2, 12_501)]));
    let refused = messages(events(&mut inbox, &pieces(&mut outbox, 1)).unwrap());
    assert_eq!(refused, [(0, Err(Refusal::TooLarge { size: 100_004 }))]);
    outbox.push(&response(1), payload(100_000, &[]));
    let rest = messages(events(&mut inbox, &pieces(&mut outbox, usize::MAX)).unwrap());
    assert_eq!(rest, [(1, Ok(payload(100_000, &[]).into_payload()))]);
}

#[test]
fn a_cancelled_stream_and_a_returned_loan_are_broken_off() {
    let mut outbox = Outbox::new(PIECE);
    outbox.push(&Head::Request(request(0)), payload(1 << 20, &[]));
    let mut sent = lend(&pattern(1 << 20), |loan| {
        outbox.push(&Head::Request(request(1)), Body::Lent(loan).into());
        pieces(&mut outbox, 4)
    });
    outbox.push_note(&Note::Cancel { id: 0 });
    sent.extend(pieces(&mut outbox, usize::MAX));
    assert!(sent.len() < 8);
    let arrived = messages(events(&mut Inbox::new(1 << 30, Arc::default()), &sent).unwrap());
    assert_eq!(arrived, [(0, Err(Refusal::Aborted)), (1, Err(Refusal::Aborted))]);
}

#[test]
fn notes_arrive_as_they_were_sent() {
    let hop = Hop { caller: 1, callee: 2, by_handler: true, function: "f".repeat(256), site: "é".repeat(128) };
    let (hops, least_age) = (vec![hop; MAX_HOPS], Duration::from_millis(500));
    for note in [
        Note::Trace(Trace { origin: 1, call: 2, id: 3, least_age, hops: hops.clone() }),
        Note::Traced { call: 2, chain: Chain { hops, end: ChainEnd::Queued } },
        Note::WaitsFor(vec![4]),
        Note::WhoIsLate,
        Note::HeldUp(vec![5, 6]),
        Note::Cancel { id: u64::MAX },
        Note::Report { wave: 2, activity: 99 },
        Note::Probe { wave: 3, last: true },
        Note::GiveUp,
        Note::ShutdownResult(ShutdownResult::Quiet { lost: vec![] }),
        Note::ShutdownResult(ShutdownResult::Late { late: vec![1, 70_000] }),
    ] {
        let mut outbox = Outbox::new(PIECE);
        outbox.push_note(&note);
        let arrived = events(&mut Inbox::new(0, Arc::default()), &pieces(&mut outbox, 1)).unwrap();
        assert!(matches!(&arrived[..], [Event::Note(same)] if *same == note));
    }
}

#[test]
fn a_large_request_reuses_the_memory_of_the_last() {
    let (mut outbox, spare, memory) = (Outbox::new(PIECE), Arc::new(Spare::default()), vec![9; 300_000]);
    let address = memory.as_ptr();
    spare.put(memory);
    outbox.push(&Head::Request(request(0)), payload(200_000, &[(1, 10)]));
    let arrived = messages(events(&mut Inbox::new(1 << 20, spare), &pieces(&mut outbox, usize::MAX)).unwrap());
    assert!(arrived == [(0, Ok(payload(200_000, &[(1, 10)]).into_payload()))]);
    assert_eq!(arrived[0].1.as_ref().unwrap().body.as_ptr(), address);
}
