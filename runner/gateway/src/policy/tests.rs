use proptest::prelude::*;

use super::*;

fn policy(allow: &[&str], deny: &[&str]) -> Policy {
    let rules = |texts: &[&str]| texts.iter().map(|text| text.parse().unwrap()).collect();
    Policy { allow: rules(allow), deny: rules(deny), ..Policy::default() }
}

fn ip(text: &str) -> IpAddr {
    text.parse().unwrap()
}

#[test]
fn rules_mean_what_the_user_meant() {
    for (typed, meant) in [
        (" Example.ORG. ", "example.org"),
        ("Bücher.example:8080", "xn--bcher-kva.example:8080"),
        ("https://user:pw@example.org/a/b?c", "example.org:443"),
        ("HTTP://example.org:8080", "example.org:8080"),
        ("example.org/team", "example.org"),
        ("git@example.org:team/project.git", "example.org:22"),
        ("http://192.0.2.1/8", "192.0.2.1:80"),
        (".example.org", "*.example.org"),
        ("example.org:*", "example.org:*"),
        ("192.0.2.77/24:53", "192.0.2.0/24:53"),
        ("2001:db8::1", "2001:db8::1"),
        ("[2001:DB8::1]:22", "[2001:db8::1]:22"),
        ("2001:db8::/32:22", "[2001:db8::/32]:22"),
        ("::ffff:192.0.2.1", "192.0.2.1"),
        ("LocalHost:3000", "localhost:3000"),
    ] {
        assert_eq!(
            typed.parse::<Rule>().map(|rule| rule.to_string()).as_deref(),
            Ok(meant),
            "{typed}"
        );
    }
}

#[test]
fn bad_rules_are_refused() {
    for text in [
        "",
        "a b",
        "a..b",
        "a.*.b",
        "*a.b",
        "a:0",
        "a:70000",
        "a:",
        "10.0.0.0/33",
        "0x7f.1",
        "1.2.3",
        "a,b",
    ] {
        assert!(text.parse::<Rule>().is_err(), "{text}");
    }
}

#[test]
fn names_have_the_web_ports_and_addresses_have_all() {
    let policy = policy(&["a.test", "*.b.test:22", "192.0.2.0/24"], &["x.b.test", "192.0.2.9:25"]);
    let name = |name, port| policy.check_name(name, port).is_ok();
    assert!(name("a.test", Some(80)) && name("a.test", Some(443)) && !name("a.test", Some(22)));
    assert!(name("y.z.b.test", Some(22)) && name("y.b.test", None));
    assert!(!name("b.test", None) && !name("xb.test", None) && !name("y.a.test", None));
    assert_eq!(policy.check_name("x.b.test", None), Err(Reason::Denied("x.b.test".into())));
    let address = |address, port| policy.check_address(ip(address), Some(port)).is_ok();
    assert!(address("192.0.2.9", 26) && !address("192.0.2.9", 25) && !address("192.0.3.9", 80));
}

#[test]
fn a_name_does_not_lead_inward_in_any_spelling() {
    let policy = policy(&["a.test"], &[]);
    for address in [
        "127.0.0.1",
        "127.9.9.9",
        "0.0.0.0",
        "10.1.2.3",
        "172.31.0.1",
        "192.168.1.1",
        "100.64.0.1",
        "169.254.169.254",
        "168.63.129.16",
        "224.0.0.1",
        "255.255.255.255",
        "::",
        "::1",
        "fe80::1",
        "fd00:ec2::254",
        "fc00::1",
        "fec0::1",
        "ff02::1",
        "::ffff:127.0.0.1",
        "::10.0.0.1",
        "::ffff:0:10.0.0.1",
        "64:ff9b::169.254.169.254",
        "64:ff9b:1::1",
        "2002:7f00:1::",
        "2001:0:1:2:3:4:80ff:fffe",
    ] {
        let verdict = policy.check_resolved("a.test", ip(address), Some(80));
        assert_eq!(verdict, Err(Reason::PrivateAddress(ip(address))));
    }
    for address in ["192.0.2.1", "2001:db8::1", "64:ff9b::192.0.2.1"] {
        assert_eq!(policy.check_resolved("a.test", ip(address), Some(80)), Ok(()));
    }
}

#[test]
fn an_address_rule_or_an_added_host_vouches_for_a_private_address() {
    let mut policy = policy(&["a.test", "10.0.0.0/8:80"], &["192.0.2.1", "192.168.0.2"]);
    policy.hosts =
        vec!["a.test:192.168.0.1".parse().unwrap(), "a.test:192.168.0.2".parse().unwrap()];
    let leads = |name, address, port| policy.check_resolved(name, ip(address), Some(port)).is_ok();
    assert!(leads("a.test", "10.0.0.1", 80) && !leads("a.test", "10.0.0.1", 443));
    assert!(leads("a.test", "192.168.0.1", 443) && !leads("b.test", "192.168.0.1", 443));
    assert!(!leads("a.test", "192.168.0.2", 80) && !leads("a.test", "64:ff9b::192.0.2.1", 80));
    assert!(policy.check_address(ip("192.168.0.1"), Some(80)).is_err());
}

#[test]
fn a_wide_block_leaves_out_the_host_and_its_metadata() {
    let halves = ["0.0.0.0/1", "128.0.0.0/1", "::/1", "8000::/1", "64:ff9b::/97"];
    for wide in [policy(&["0.0.0.0/0", "::/0"], &[]), policy(&halves, &[])] {
        assert!(wide.check_address(ip("10.0.0.1"), Some(80)).is_ok());
        for address in [
            "127.0.0.1",
            "169.254.169.254",
            "100.100.100.200",
            "::1",
            "64:ff9b::127.0.0.1",
            "fd00:ec2::254",
        ] {
            assert!(wide.check_address(ip(address), Some(80)).is_err(), "{address}");
        }
    }
    assert!(
        policy(&["169.254.0.0/16"], &[]).check_address(ip("169.254.169.254"), Some(80)).is_ok()
    );
}

#[test]
fn wide_rules_and_powerful_sockets_draw_a_warning() {
    for rule in [
        "*",
        "*.com",
        "*.co.uk",
        "*.github.io",
        "*.amazonaws.com",
        "*.core.windows.net",
        "https://example.org/only/this",
    ] {
        assert_eq!(policy(&[rule], &[]).warnings().len(), 1, "{rule}");
    }
    let mut quiet = policy(&["*.example.org", "me.github.io", "*.me.github.io", "*.internal"], &[]);
    quiet.host_sockets.push("/run/postgresql/.s.PGSQL.5432".into());
    assert_eq!(quiet.warnings(), [""; 0]);
    quiet.host_sockets.push("/var/run/docker.sock".into());
    assert_eq!(quiet.warnings().len(), 1);
}

#[test]
fn publications_default_to_the_loopback() {
    let parsed =
        |text: &str| text.parse::<Publication>().map(|p| (p.host.to_string(), p.port)).ok();
    assert_eq!(parsed("8080:80"), Some(("127.0.0.1:8080".into(), 80)));
    assert_eq!(parsed("[::]:1:2"), Some(("[::]:1".into(), 2)));
    assert_eq!(parsed("3000"), Some(("127.0.0.1:3000".into(), 3000)));
    assert_eq!(parsed("here:1:2"), None);
}

proptest! {
    #![proptest_config(crate::seeded())]

    #[test]
    fn a_rule_reads_back_as_it_prints(text in "([a-c]{1,3}://)?[a-cÄ0-2*.:/@\\[\\]]{0,14}|\\PC*") {
        if let Ok(rule) = text.parse::<Rule>() {
            let printed = rule.to_string();
            prop_assert_eq!(printed.parse::<Rule>().map(|rule| rule.to_string()), Ok(printed));
        }
    }

    #[test]
    fn a_denial_wins(name in "[a-z]{1,8}\\.[a-z]{2,4}", port in 1_u16..) {
        let rule = format!("{name}:{port}");
        prop_assert!(policy(&[&rule], &[]).check_name(&name, Some(port)).is_ok());
        prop_assert!(policy(&[&rule, "*:*"], &[&name]).check_name(&name, Some(port)).is_err());
    }
}
