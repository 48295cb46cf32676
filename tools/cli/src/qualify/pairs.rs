//! Which hosts meet which. A host is in one pair of a round, and the number of rounds does not grow with the hosts.

use std::collections::{BTreeMap, BTreeSet};

/// The near host and the far one, as places among all hosts.
pub type Pair = [usize; 2];

/// Each host with the next, and then with the one that is furthest away in the list. One host is its own pair.
pub fn candidates(hosts: &[usize]) -> Vec<Pair> {
    let count = hosts.len();
    let ring = (0..count).map(|at| [hosts[at], hosts[(at + 1) % count]]);
    let across = (0..count / 2).map(|at| [hosts[at], hosts[at + count / 2]]);
    let mut seen = BTreeSet::new();
    ring.chain(across)
        .filter(|[a, b]| seen.insert([*a.min(b), *a.max(b)]))
        .collect()
}

/// All the pairs, each in the first round in which both its hosts are free.
pub fn rounds(pairs: &[Pair]) -> Vec<Vec<Pair>> {
    let mut rounds: Vec<(BTreeSet<usize>, Vec<Pair>)> = Vec::new();
    for pair in pairs {
        let is_free =
            |(busy, _): &(BTreeSet<usize>, _)| !pair.iter().any(|host| busy.contains(host));
        let at = rounds.iter().position(is_free).unwrap_or(rounds.len());
        rounds.resize_with(rounds.len().max(at + 1), Default::default);
        rounds[at].0.extend(pair);
        rounds[at].1.push(*pair);
    }
    rounds.into_iter().map(|(_, round)| round).collect()
}

/// Few of the pairs, but every host that is in any.
pub fn cover(pairs: &[Pair]) -> Vec<Pair> {
    let (mut covered, mut chosen) = (BTreeSet::<usize>::new(), Vec::new());
    for most_covered in [0, 1] {
        for pair in pairs {
            if pair.iter().filter(|host| covered.contains(host)).count() <= most_covered {
                covered.extend(pair);
                chosen.push(*pair);
            }
        }
    }
    chosen
}

/// The hosts that are bad with several others and good with none, if any pair is good.
pub fn suspects(bad: &[Pair], good: &[Pair]) -> Vec<usize> {
    let mut counts = BTreeMap::new();
    for [near, far] in bad.iter().filter(|[near, far]| near != far) {
        *counts.entry(*near).or_insert(0) += 1;
        *counts.entry(*far).or_insert(0) += 1;
    }
    for host in good.iter().flatten() {
        counts.remove(host);
    }
    counts.retain(|_, count| *count > 1 && !good.is_empty());
    counts.into_keys().collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_hosts_takes_a_few_rounds_with_no_host_twice_in_one() {
        for count in (2..40).chain([511, 512, 4095]) {
            let hosts = Vec::from_iter(0..count);
            let all = candidates(&hosts);
            for (pairs, most) in [(cover(&all), 2), (all, 5)] {
                let rounds = rounds(&pairs);
                assert!(rounds.len() <= most, "{count}: {}", rounds.len());
                for round in &rounds {
                    assert_eq!(BTreeSet::from_iter(round.concat()).len(), 2 * round.len());
                }
                assert_eq!(BTreeSet::from_iter(rounds.concat().concat()).len(), count);
            }
        }
        assert_eq!(rounds(&cover(&candidates(&[7]))), [[[7, 7]]]);
    }

    #[test]
    fn a_host_is_suspected_only_if_all_its_pairs_are_bad() {
        let all = candidates(&[0, 1, 2, 3, 4, 5]);
        let (bad, good): (Vec<_>, Vec<_>) = all.iter().partition(|pair| pair.contains(&4));
        assert_eq!(suspects(&bad, &good), [4]);
        assert!(suspects(&all[..1], &all[1..]).is_empty());
        assert!(suspects(&all, &[]).is_empty());
    }
}
