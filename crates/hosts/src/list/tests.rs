use proptest::prelude::*;

use super::*;

fn summary(list: &HostList) -> String {
    let host = |Host { name, user, slots, max_slots, .. }: &Host| {
        let user = user.as_ref().map_or(String::new(), |user| format!("{user}@"));
        let slots = slots.or(list.bare_is_one.then_some(1));
        let slots = slots.map_or(String::new(), |slots| format!(":{slots}"));
        let most = max_slots.map_or(String::new(), |most| format!("<={most}"));
        format!("{user}{name}{slots}{most}")
    };
    list.hosts.iter().map(host).collect::<Vec<_>>().join(" ")
}

fn file(text: &str) -> String {
    HostList::from_file(text, "f").map_or_else(|problem| problem.cause, |list| summary(&list))
}

#[test]
fn the_flag_takes_counts_ranges_users_and_addresses() {
    let flag = |text| summary(&HostList::from_flag(text).unwrap());
    assert_eq!(flag("a:4, b:2,c"), "a:4 b:2 c:1");
    assert_eq!(flag("me@n[1-2,5]:8"), "me@n1:8 me@n2:8 me@n5:8");
    assert_eq!(flag("a,b"), "a b");
    assert_eq!(flag("a,b,a"), "a:2 b:1");
    assert_eq!(flag("[fd00::1]:2,fd00::2,10.0.0.1:3"), "fd00::1:2 fd00::2:1 10.0.0.1:3");
    for bad in ["", "a:", "a:x", "a:-1", "a:0", ":4", "a:4:4", "-oProxyCommand=x", "-l@a", "a:9999"]
    {
        assert!(HostList::from_flag(bad).is_err(), "{bad}");
    }
}

#[test]
fn pbs_names_a_host_once_for_each_rank() {
    assert_eq!(file("a.site\nb.site\na.site\nb.site\nc.site\n"), "a.site:2 b.site:2 c.site:1");
}

#[test]
fn open_mpi_has_slots_limits_users_and_exclusions() {
    let text = "# ours\na slots=2 max_slots=4\n\nme@b\tslots = 3 // new\nc max-slots=8\nd\n\
                e slots=0\nf username=you port=2222\ng\n^g\n";
    assert_eq!(file(text), "a:2<=4 me@b:3 c:8<=8 d you@f");
}

#[test]
fn mpich_has_counts_and_options() {
    let text = "\u{feff}a:2 binding=user:0,2 ifhn=a-ib # first\r\nb user=me\r\nc:4\r\n";
    assert_eq!(file(text), "a:2 me@b:1 c:4");
}

#[test]
fn a_mistake_is_named_with_its_line() {
    assert_eq!(file("a\nb slost=4"), "f, line 2: `slost` is not an option of a host");
    assert_eq!(file("a 4"), "f, line 1: the count 4 is not joined to its host");
    assert_eq!(file("a slots=4 max_slots=2"), "f, line 1: a has more slots than its max_slots");
    assert_eq!(file("# none\n"), "f: no host is named");
}

proptest! {
    #[test]
    fn the_three_formats_agree(slots in prop::collection::vec(2_usize..9, 1..9)) {
        let write = |line: fn(usize, usize) -> String| {
            file(&slots.iter().enumerate().map(|(host, &it)| line(host, it)).collect::<String>())
        };
        let mpich = write(|host, slots| format!("n{host}:{slots}\n"));
        prop_assert!(mpich.starts_with(&format!("n0:{}", slots[0])), "{mpich}");
        prop_assert_eq!(&write(|host, slots| format!("n{host} slots={slots}\n")), &mpich);
        prop_assert_eq!(&write(|host, slots| format!("n{host}\n").repeat(slots)), &mpich);
    }

    #[test]
    fn whatever_is_accepted_is_safe_on_a_command_line(text in "[-a1:@,=#^ \n\\[\\]$é]{0,12}") {
        for host in HostList::from_file(&text, "f").unwrap_or_default().hosts {
            for word in [Some(host.name), host.user].into_iter().flatten() {
                prop_assert!(!word.starts_with('-') && !word.contains([' ', '$', '[', '@']));
            }
        }
    }
}
