use proptest::prelude::*;

use super::*;

fn place(slots: u32, sets: &str) -> Place {
    let capacity = Capacity { cores: slots.into(), pace: 1.0, limit: 99 };
    Place::new(capacity, sets.split_whitespace().map(Into::into).collect())
}

fn started(places: Vec<Place>, shares: &[u32]) -> Plan {
    let mut plan = Plan::new(places, shares, Needs::default());
    assert_eq!(plan.mend(true), Ok(Vec::new()));
    plan
}

fn without(plan: &mut Plan, index: usize) -> Vec<Vec<Rank>> {
    plan.remove(index);
    mended(plan)
}

fn mended(plan: &mut Plan) -> Vec<Vec<Rank>> {
    plan.mend(false).unwrap();
    (0..plan.places.len()).map(|index| plan.ranks(index)).collect()
}

#[test]
fn spares_come_first_then_survivors_and_a_newcomer_relieves_them() {
    let mut plan = started(vec![place(2, ""); 4], &[2, 2, 2]);
    assert_eq!(without(&mut plan, 1), [&[0, 1][..], &[], &[4, 5], &[2, 3]]);
    assert_eq!(without(&mut plan, 0), [&[][..], &[], &[0, 4, 5], &[1, 2, 3]]);
    plan.add(place(2, ""));
    assert_eq!(mended(&mut plan), [&[][..], &[], &[4, 5], &[2, 3], &[0, 1]]);
}

#[test]
fn ranks_that_share_memory_move_only_together() {
    let mut plan = Plan::new(vec![place(2, ""); 4], &[2, 2, 2], Needs::default());
    plan.keep_together();
    plan.mend(true).unwrap();
    assert_eq!(without(&mut plan, 1), [&[0, 1][..], &[], &[4, 5], &[2, 3]]);
    assert_eq!(without(&mut plan, 0), [&[][..], &[], &[0, 1, 4, 5], &[2, 3]]);
    plan.add(place(2, ""));
    assert_eq!(mended(&mut plan), [&[][..], &[], &[0, 1], &[2, 3], &[4, 5]]);

    let mut resumed = Plan::new(vec![place(3, ""); 2], &[3, 3], plan.needs().clone());
    assert_eq!(mended(&mut resumed), [&[0, 1, 2, 3][..], &[4, 5]]);
    let mut small = place(1, "");
    small.capacity.limit = 1;
    let mut resumed = Plan::new(vec![small; 6], &[1; 6], plan.needs().clone());
    assert_eq!(resumed.mend(false), Err(Stranded { rank: 0, missing: vec![], group: Some(2) }));
    assert_eq!(resumed.mend(true), Ok(Vec::new()));
}

#[test]
fn a_spare_takes_an_oversubscribed_node_whole_and_stays_idle_otherwise() {
    let mut plan = started(vec![place(1, ""); 3], &[3, 3]);
    assert_eq!(mended(&mut plan)[2], []);
    assert_eq!(without(&mut plan, 0)[2], [0, 1, 2]);
}

#[test]
fn a_lesser_processor_is_passed_over_until_the_job_starts_afresh() {
    let places = vec![place(1, "avx avx2"), place(1, "avx avx2"), place(1, "avx")];
    let mut plan = started(places, &[1, 1]);
    assert_eq!(without(&mut plan, 0), [&[][..], &[0, 1], &[]]);
    plan.remove(1);
    assert_eq!(
        plan.mend(false),
        Err(Stranded { rank: 1, missing: vec!["avx2".into()], group: None })
    );
    assert_eq!(plan.mend(true), Ok(vec![Move { from: 1, to: 2, ranks: vec![0, 1] }]));
}

#[test]
fn a_resumed_job_finds_the_processors_that_its_ranks_need() {
    let (new, old) = (place(2, "avx avx2"), place(2, "avx"));
    let needs = started(vec![new.clone(), old.clone()], &[2, 2]).needs;
    assert_eq!(mended(&mut Plan::new(vec![old, new], &[2, 2], needs)), [[2, 3], [0, 1]]);
}

proptest! {
    #[test]
    fn every_rank_always_has_one_place_that_suits_it(
        nodes in prop::collection::vec((1_u32..5, 0_u32..5, 0_usize..4), 2..7),
        changes in prop::collection::vec((any::<bool>(), 0_usize..7), 1..12),
    ) {
        let make = |&(slots, _, sets): &(u32, u32, usize)| place(slots, ["", "a", "b", "a b"][sets]);
        let shares: Vec<_> = nodes.iter().map(|node| node.1).collect();
        let mut plan = started(nodes.iter().map(make).collect(), &shares);
        let first = plan.clone();
        let needed = |rank| &first.places.iter().find(|it| it.ranks.contains(&rank)).unwrap().instruction_sets;
        for (is_loss, which) in changes {
            match is_loss {
                true => plan.remove(which % plan.places.len()),
                false => plan.add(make(&nodes[which % nodes.len()])),
            }
            let before = plan.clone();
            match plan.mend(false) {
                Err(Stranded { rank, .. }) => {
                    prop_assert!(plan.places.iter().all(|it| !it.suits(needed(rank))));
                    continue;
                }
                Ok(moves) => for Move { from, to, .. } in moves {
                    let old = &before.places[from];
                    let relieved = old.ranks.len() > old.due && before.places[to].is_spare();
                    prop_assert!(old.is_gone || relieved);
                },
            }
            let mut seated = Vec::<Rank>::new();
            for place in &plan.places {
                prop_assert!(place.ranks.iter().all(|&rank| place.suits(needed(rank))));
                seated.extend(&place.ranks);
            }
            seated.sort_unstable();
            prop_assert_eq!(seated, Vec::<Rank>::from_iter(0..shares.iter().sum()));
        }
    }
}
