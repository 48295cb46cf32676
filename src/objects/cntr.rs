//! A counter's contents, as fi_cntr(3) describes.

#[derive(Clone, Copy)]
pub enum Change {
    Add(u64),
    Set(u64),
    AddErrors(u64),
    SetErrors(u64),
}

#[derive(Default)]
pub struct Cntr {
    value: u64,
    errors: u64,
    /// `errors` when the application last learnt of it.
    errors_shown: u64,
    /// It has changed since a wait last looked.
    news_for_wait: bool,
    /// It has changed since a poll set last looked, or the application wrote it.
    news_for_poll: bool,
    /// The lowest threshold that a triggered operation waits for.
    threshold: Option<u64>,
}

impl Cntr {
    pub fn value(&self) -> u64 {
        self.value
    }

    /// What thresholds are compared with.
    pub fn level(&self) -> u64 {
        self.value.saturating_add(self.errors)
    }

    pub fn show_errors(&mut self) -> u64 {
        self.errors_shown = self.errors;
        self.errors
    }

    pub fn errors_shown(&self) -> u64 {
        self.errors_shown
    }

    pub fn threshold(&self) -> Option<u64> {
        self.threshold
    }

    pub fn set_threshold(&mut self, threshold: Option<u64>) {
        self.threshold = threshold;
    }

    #[inline]
    pub(super) fn apply(&mut self, change: Change) {
        let before = (self.value, self.errors);
        match change {
            Change::Add(count) => self.value = self.value.wrapping_add(count),
            Change::Set(value) => self.value = value,
            Change::AddErrors(count) => self.errors = self.errors.wrapping_add(count),
            Change::SetErrors(errors) => {
                self.errors = errors;
                self.errors_shown = errors;
            }
        }
        if before != (self.value, self.errors) {
            self.news_for_wait = true;
            self.news_for_poll = true;
        }
    }

    pub(super) fn take_news_for_wait(&mut self) -> bool {
        std::mem::take(&mut self.news_for_wait)
    }

    pub fn take_news_for_poll(&mut self) -> bool {
        std::mem::take(&mut self.news_for_poll)
    }
}
