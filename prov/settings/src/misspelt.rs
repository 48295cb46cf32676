//! Variables that look like settings and are none.

const PREFIX: &str = "FI_WEFT_";

/// A variable that has no effect. Its value is left out, since it may be a key.
#[derive(Debug, PartialEq, Eq)]
pub struct Misspelt {
    pub name: String,
    pub nearest: String,
}

impl Misspelt {
    /// `known` has the settings' names after `FI_WEFT_`.
    pub(crate) fn check(name: &str, known: &[&str]) -> Option<Misspelt> {
        let upper = name.to_uppercase();
        let typed = upper.strip_prefix(PREFIX)?.to_lowercase();
        // A name with words left off, as in KEY, is near although it shares no start.
        let likeness = |setting: &str| {
            let is_part = setting.split('_').any(|word| word == typed);
            strsim::jaro_winkler(setting, &typed).max(if is_part { 0.95 } else { 0.0 })
        };
        let nearest = known
            .iter()
            .max_by(|a, b| likeness(a).total_cmp(&likeness(b)))?;
        let nearest = format!("{PREFIX}{}", nearest.to_uppercase());
        (name != nearest).then(|| Misspelt {
            name: name.escape_debug().to_string(),
            nearest,
        })
    }
}
