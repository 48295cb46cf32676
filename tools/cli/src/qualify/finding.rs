//! Something that is wrong, where, and what to do about it.

use serde::Serialize;

const HOSTS_NAMED: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Severity {
    Failed,
    Warning,
}

#[derive(Clone, Debug, Serialize)]
pub struct Finding {
    pub severity: Severity,
    pub check: String,
    pub hosts: Vec<String>,
    pub cause: String,
    pub remedy: String,
}

/// A few of the names, and how many more there are.
pub fn some_of(names: &[String]) -> String {
    match names.split_at_checked(HOSTS_NAMED) {
        Some((named, rest)) if rest.len() > 1 => {
            format!("{} and {} more", named.join(", "), rest.len())
        }
        _ => names.join(", "),
    }
}

impl Finding {
    pub fn new(severity: Severity, check: &str, cause: impl Into<String>, remedy: &str) -> Finding {
        Finding {
            severity,
            check: check.into(),
            hosts: Vec::new(),
            cause: cause.into(),
            remedy: remedy.into(),
        }
    }

    pub fn on<'a>(mut self, hosts: impl IntoIterator<Item = &'a String>) -> Finding {
        for host in hosts {
            if !self.hosts.contains(host) {
                self.hosts.push(host.clone());
            }
        }
        self
    }

    /// The check, and the hosts if there are any.
    pub fn title(&self) -> String {
        match self.hosts.as_slice() {
            [] => self.check.clone(),
            hosts => format!("{}, on {}", self.check, some_of(hosts)),
        }
    }
}

/// Failures first, and what many hosts have in common once.
pub fn merge(all: Vec<Finding>) -> Vec<Finding> {
    let mut merged: Vec<Finding> = Vec::new();
    for one in all {
        let is_same = |other: &Finding| {
            (&other.check, &other.cause, other.severity) == (&one.check, &one.cause, one.severity)
        };
        match merged.iter().position(is_same) {
            Some(at) => merged[at] = merged[at].clone().on(&one.hosts),
            None => merged.push(one),
        }
    }
    merged.sort_by_key(|one| one.severity);
    merged
}
