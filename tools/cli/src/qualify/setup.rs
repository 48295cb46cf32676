//! Judges each host's set-up, and whether the hosts agree.

use std::collections::{BTreeMap, BTreeSet};

use weft_settings::Transport;

use super::finding::Severity::{self, Failed, Warning};
use super::finding::{Finding, some_of};
use super::survey::{Host, Rail};
use crate::text::plural;

const RAISE_MEMLOCK: &str = "raise the limit that jobs get: \"* - memlock unlimited\" in /etc/security/limits.conf, and under Slurm LimitMEMLOCK=infinity for slurmd and srun --propagate=NONE";
const SAME_VARIABLES: &str = "give every rank the same value, with mpirun -x or srun --export";
/// Settings that name something on a host, and so may differ.
const LOCAL_SETTINGS: [&str; 5] = ["DEVICES", "IFACE", "SHM_DIR", "STATS", "TRACE"];

/// What is a warning to `weft doctor` is a failure here if it costs the host a link.
fn own_findings(host: &Host, all: &[&Host]) -> Vec<Finding> {
    let lacks_verbs = host.expects_verbs && !host.has(Transport::Verbs);
    let mut findings = Vec::new();
    for check in host.checks.iter().filter(|check| check.status != "ok") {
        let costs_a_link = match check.check.as_str() {
            "rdma" | "memory" => lacks_verbs,
            name => name == "message",
        };
        let severity = if check.status == "failed" || costs_a_link {
            Failed
        } else {
            Warning
        };
        let remedy = match check.detail.contains("RLIMIT_MEMLOCK") {
            true => RAISE_MEMLOCK,
            false => check.fix.as_deref().unwrap_or("run weft doctor there"),
        };
        findings.push(Finding::new(severity, &check.check, &check.detail, remedy));
    }
    if lacks_verbs && findings.iter().all(|one| one.severity != Failed) {
        let remedy = "load the device's driver, or leave verbs out of FI_WEFT_LINKS";
        findings.push(Finding::new(
            Failed,
            "rdma",
            "no RDMA port can be used",
            remedy,
        ));
    }
    for port in host.ports_down.iter().filter(|_| !lacks_verbs) {
        let uses_it = |other: &&&Host| other.rails.iter().any(|rail| rail.name() == *port);
        if let Some(other) = all.iter().find(uses_it) {
            let cause = format!("port {port} is down, though it is a rail on {}", other.name);
            let remedy = "check its cable, its switch port and that its interface is up, or leave it out of FI_WEFT_DEVICES on every host";
            findings.push(Finding::new(Failed, "cable", cause, remedy));
        }
    }
    if host.cpus == 1 {
        let cause = "the rank may use only one core, so shm, which needs two, will look slow";
        let remedy = "use srun --cpus-per-task=4, or mpirun --bind-to none";
        findings.push(Finding::new(Warning, "cores", cause, remedy));
    }
    findings
        .into_iter()
        .map(|one| one.on([&host.name]))
        .collect()
}

struct Comparison<'a> {
    hosts: Vec<&'a Host>,
    findings: Vec<Finding>,
}

impl Comparison<'_> {
    /// Names the hosts whose `value` is not the commonest. Those that fail are compared no further.
    fn agree(
        &mut self,
        severity: Severity,
        check: &str,
        remedy: &str,
        value: impl Fn(&Host) -> String,
    ) {
        let mut groups: Vec<(String, Vec<String>)> = Vec::new();
        for host in &self.hosts {
            let value = value(host);
            match groups.iter_mut().find(|(known, _)| *known == value) {
                Some((_, names)) => names.push(host.name.clone()),
                None => groups.push((value, vec![host.name.clone()])),
            }
        }
        groups.sort_by_key(|(_, names)| std::cmp::Reverse(names.len()));
        let Some(((usual, most), odd)) = groups.split_first().filter(|(_, odd)| !odd.is_empty())
        else {
            return;
        };
        let mut cases: Vec<_> = odd
            .iter()
            .map(|(value, names)| format!("{value} on {}", some_of(names)))
            .collect();
        cases = vec![some_of(&cases), format!("{usual} on {}", some_of(most))];
        let cause = format!("the hosts differ: {}", cases.join(", but "));
        let names = odd.iter().flat_map(|(_, names)| names);
        self.findings
            .push(Finding::new(severity, check, cause, remedy).on(names));
        if severity == Failed {
            self.hosts.retain(|host| most.contains(&host.name));
        }
    }

    /// By the values that a host's rails have, however many rails have each.
    fn rails_agree(
        &mut self,
        severity: Severity,
        check: &str,
        remedy: &str,
        value: fn(&Rail) -> String,
    ) {
        self.agree(severity, check, remedy, |host| {
            let values: BTreeSet<_> = host.rails.iter().map(value).collect();
            Vec::from_iter(values).join(" and ")
        });
    }

    fn must_agree(&mut self) {
        let remedy = "give every rank the same FI_WEFT_JOB_KEY, with mpirun -x or srun --export, and check that no prolog or profile sets its own on each host";
        self.agree(Failed, "job key", remedy, |host| match host.job_key_group {
            Some(group) => format!("job key number {group}"),
            None => "no job key".into(),
        });
        let remedy = "load the RDMA driver on every host, and give each the same FI_WEFT_LINKS";
        self.agree(Failed, "links", remedy, |host| {
            format!("links {}", host.links.join("+"))
        });
        self.agree(Failed, "FI_WEFT_RDMA_CM", SAME_VARIABLES, |host| {
            if host.uses_rdma_cm { "yes" } else { "no" }.into()
        });
        let remedy =
            "name ports of one kind in FI_WEFT_DEVICES, or test each kind of host by itself";
        self.rails_agree(Failed, "fabric", remedy, |rail| rail.fabric.clone());
        let remedy = "give every RDMA interface the same MTU, with ip link set INTERFACE mtu BYTES, and let the switches carry it";
        self.rails_agree(Failed, "MTU", remedy, |rail| match rail.mtu {
            Some(mtu) => format!("MTU {mtu}"),
            None => "the fabric's own MTU".into(),
        });
    }

    fn should_agree(&mut self) {
        let remedy = "check the cards and cables, and FI_WEFT_DEVICES";
        self.agree(Warning, "rails", remedy, |host| {
            plural(host.rails.len(), "rail", "rails")
        });
        let remedy =
            "check the cable and the switch port, since a link that trains badly comes up slower";
        self.rails_agree(Warning, "port speed", remedy, |rail| {
            format!("{} Gb/s", f64::from(rail.megabits) / 1e3)
        });
        let remedy = "install the same on every host";
        self.rails_agree(Warning, "firmware", remedy, |rail| {
            format!("{} {}", rail.driver, rail.firmware)
        });
        self.agree(Warning, "libfabric", remedy, |host| host.libfabric.clone());
        self.agree(Warning, "kernel", remedy, |host| {
            format!("{} {}", host.kernel, host.architecture)
        });
        let settings: BTreeMap<_, _> = self
            .hosts
            .iter()
            .flat_map(|host| host.settings.clone())
            .collect();
        for name in settings.keys() {
            if !LOCAL_SETTINGS.contains(&name.trim_start_matches("FI_WEFT_")) {
                self.agree(Warning, name, SAME_VARIABLES, |host| {
                    host.settings
                        .get(name)
                        .map_or("unset".into(), |value| value.to_lowercase())
                });
            }
        }
    }
}

/// Returns the findings, and the hosts that are fit for experiments.
pub fn judge<'a>(hosts: &[&'a Host]) -> (Vec<Finding>, Vec<&'a Host>) {
    let mut comparison = Comparison {
        hosts: Vec::new(),
        findings: Vec::new(),
    };
    for host in hosts {
        let own = own_findings(host, hosts);
        if own.iter().all(|one| one.severity != Failed) {
            comparison.hosts.push(host);
        }
        comparison.findings.extend(own);
    }
    comparison.must_agree();
    comparison.should_agree();
    let Comparison {
        hosts,
        mut findings,
    } = comparison;
    if let [first, _, ..] = hosts[..]
        && !first.has(Transport::Verbs)
    {
        let remedy = "if the hosts have RDMA, load its driver and allow verbs in FI_WEFT_LINKS";
        findings.push(match first.has(Transport::Tcp) {
            true => Finding::new(
                Warning,
                "links",
                "no host uses RDMA, so jobs will use tcp",
                remedy,
            ),
            false => Finding::new(
                Failed,
                "links",
                "no link leads to another host",
                "allow verbs or tcp in FI_WEFT_LINKS",
            ),
        });
    }
    (findings, hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn cluster(change: fn(&mut Host)) -> Vec<Host> {
        let host = |index| Host {
            name: format!("n{index}"),
            links: vec!["verbs".into()],
            rails: vec![Rail {
                device: "mlx5_0".into(),
                port: 1,
                mtu: Some(9000),
                ..Rail::default()
            }],
            ports_down: vec!["mlx5_9:1".into()],
            ..Host::default()
        };
        let mut hosts: Vec<_> = (0..5).map(host).collect();
        change(&mut hosts[0]);
        hosts
    }

    /// The findings' titles, and how many hosts are fit.
    fn verdict(change: fn(&mut Host)) -> (String, usize) {
        let hosts = cluster(change);
        let (findings, fit) = judge(&Vec::from_iter(&hosts));
        (findings.iter().map(Finding::title).collect(), fit.len())
    }

    #[test]
    fn a_port_that_no_host_uses_may_be_down() {
        assert_eq!(verdict(|_| {}), (String::new(), 5));
    }

    #[test]
    fn the_odd_host_is_named_once_and_left_out_even_if_it_is_the_first() {
        assert_eq!(
            verdict(|host| host.rails[0].mtu = Some(1500)),
            ("MTU, on n0".into(), 4)
        );
        assert_eq!(
            verdict(|host| host.job_key_group = Some(1)),
            ("job key, on n0".into(), 4)
        );
        let without_rdma = |host: &mut Host| {
            host.links = vec!["tcp".into()];
            host.rails.clear();
        };
        assert_eq!(verdict(without_rdma), ("links, on n0".into(), 4));
    }

    #[test]
    fn a_slower_port_is_a_warning() {
        assert_eq!(
            verdict(|host| host.rails[0].megabits = 50_000),
            ("port speed, on n0".into(), 5)
        );
    }
}
