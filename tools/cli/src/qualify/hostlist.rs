//! Lists of hosts, as people and Slurm write them: `a,b`, `node[01-04,09]`, or one to a line.

use anyhow::{Context, Result, ensure};

pub const MOST_HOSTS: usize = 4096;

fn numbers(ranges: &str) -> Option<Vec<String>> {
    let mut all = Vec::new();
    for range in ranges.split(',') {
        let (low, high) = range.split_once('-').unwrap_or((range, range));
        let (low, high) = (low.trim(), high.trim());
        let range = low.parse::<u64>().ok()?..=high.parse().ok()?;
        if range.is_empty() {
            return None;
        }
        let room = (MOST_HOSTS + 1).saturating_sub(all.len());
        all.extend(
            range
                .take(room)
                .map(|number| format!("{number:00$}", low.len())),
        );
    }
    Some(all)
}

fn expand(item: &str, hosts: &mut Vec<String>) -> Result<()> {
    let Some((before, rest)) = item.split_once('[') else {
        ensure!(
            !item.starts_with('-'),
            "{item:?} is not a host; put options in --remote-shell"
        );
        ensure!(
            hosts.len() < MOST_HOSTS,
            "there are over {MOST_HOSTS} hosts; test them in parts"
        );
        hosts.push(item.into());
        return Ok(());
    };
    let (numbers, after) = (rest.split_once(']'))
        .and_then(|(ranges, after)| Some((numbers(ranges)?, after)))
        .with_context(|| format!("{item:?} has a bad range; write it as node[01-04,09]"))?;
    for number in numbers {
        expand(&format!("{before}{number}{after}"), hosts)?;
    }
    Ok(())
}

/// Each host once. Comments, and the `slots=4` of an MPI host file, are skipped.
pub fn parse(text: &str) -> Result<Vec<String>> {
    let mut hosts = Vec::new();
    for line in text.trim_start_matches('\u{feff}').split(['\n', '\r']) {
        let mut is_in_range = false;
        let is_separator = |one: char| {
            is_in_range = one == '[' || is_in_range && one != ']';
            !is_in_range && (one == ',' || one == ';' || one.is_whitespace())
        };
        let items = line
            .split('#')
            .next()
            .unwrap_or_default()
            .split(is_separator);
        for item in items.filter(|item| !item.is_empty() && !item.contains('=')) {
            expand(item, &mut hosts)?;
        }
    }
    let mut seen = std::collections::HashSet::new();
    hosts.retain(|host| seen.insert(host.to_lowercase()));
    ensure!(
        !hosts.is_empty(),
        "it names no host; write a list such as a,b or node[01-04]"
    );
    Ok(hosts)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_keep_their_width_and_multiply() {
        let hosts = parse("n[08-10, 3],r[1-2]c[1,4].x").unwrap();
        assert_eq!(
            hosts.join(" "),
            "n08 n09 n10 n3 r1c1.x r1c4.x r2c1.x r2c4.x"
        );
    }

    #[test]
    fn untidy_files_read_like_clean_ones() {
        let hosts = parse("\u{feff}# rack 1\r\na slots=4\r\n\r\n b , c;A # spare\n").unwrap();
        assert_eq!(hosts, ["a", "b", "c"]);
    }

    #[test]
    fn nonsense_names_the_way_out() {
        for (text, way) in [
            ("n[4-1]", "bad range"),
            ("n[1-2", "bad range"),
            ("n[1-99999999999]", "in parts"),
            ("a,-v", "--remote-shell"),
            (" ,\n", "names no host"),
        ] {
            assert!(parse(text).unwrap_err().to_string().contains(way), "{text}");
        }
    }
}
