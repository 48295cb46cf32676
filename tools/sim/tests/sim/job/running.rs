//! Running a job: step by step, until something has happened, and to its end.

use super::*;

impl Job {
    /// Runs one endpoint, with the case's fault if this is its step. Returns false if none was due by `limit`.
    pub fn step(&mut self, limit: Instant) -> bool {
        let fault = self
            .fault
            .take_if(|(step, _)| *step == self.steps)
            .map(|(_, fault)| fault);
        let mut before = None;
        match fault {
            Some(Fault::Break) => {
                for endpoint in &self.living {
                    self.world.break_connections(*endpoint);
                }
            }
            Some(Fault::Silence(route)) => {
                for endpoint in &self.living {
                    self.world.set_route(*endpoint, route, Condition::Silent);
                    self.world.cut_route(*endpoint, route);
                }
            }
            Some(fault) => self.world.adjust(|profile| {
                before = Some(*profile);
                *match fault {
                    Fault::Lose => &mut profile.loss,
                    Fault::Repeat => &mut profile.duplication,
                    _ => &mut profile.reordering,
                } = 1.0;
            }),
            None => {}
        }
        let endpoint = self.world.step(limit);
        if let Some(before) = before {
            self.world.adjust(|profile| *profile = before);
        }
        if let Some(endpoint) = endpoint {
            self.steps += 1;
            self.harvest(endpoint);
        }
        endpoint.is_some()
    }

    pub fn run_for(&mut self, time: Duration) {
        let limit = self.world.now() + time;
        while self.step(limit) {}
    }

    pub fn run_until(&mut self, time: Duration, mut done: impl FnMut(&mut Job) -> bool) {
        let limit = self.world.now() + time;
        while !done(self) {
            assert!(
                self.step(limit),
                "past the deadline, with {}",
                self.describe()
            );
        }
    }

    fn describe(&self) -> String {
        let mut text = format!(
            "operations {:?} pending",
            self.pending.iter().take(20).collect::<Vec<_>>()
        );
        for endpoint in self.living.iter().take(8) {
            for peer in self
                .world
                .engine(*endpoint)
                .report()
                .peers
                .iter()
                .filter(|peer| !peer.waiting.is_empty())
                .take(8)
            {
                text += &format!(
                    "\n  {endpoint} to {} [{}]: {}",
                    peer.name, peer.link, peer.waiting
                );
            }
        }
        text
    }

    /// Runs until the operation has completed, and returns its error.
    pub fn wait(&mut self, id: usize, time: Duration) -> Option<Error> {
        self.run_until(time, |job| job.outcome(id).is_some());
        self.outcome(id).flatten()
    }

    /// Posts the missing receives, and runs until every operation has completed.
    pub fn settle(&mut self) {
        while let Some(pair) = self.unposted.keys().next().copied() {
            self.receive(pair);
        }
        self.run_until(DEADLINE, |job| job.pending.is_empty());
    }

    /// Settles, waits until every peer is idle, and compares what is left with the model.
    pub fn finish(&mut self) {
        for pair in std::mem::take(&mut self.unflushed) {
            if !self.lenient && self.survives(pair) {
                self.send(
                    pair,
                    0,
                    Style {
                        fence: true,
                        ..DELIVERED
                    },
                );
            }
        }
        self.settle();
        // A duplicate may still be on its way.
        self.run_for(30 * MILLISECOND);
        self.wait_until_idle();
        if !self.lenient {
            self.check_remains();
        }
    }

    /// Runs until no living endpoint has a peer with anything in flight.
    pub fn wait_until_idle(&mut self) {
        let start = self.world.now();
        while let Some(busy) = self.busy_peer() {
            let waited = self.world.now() - start;
            assert!(waited < IDLE_DEADLINE, "{busy}, with {}", self.describe());
            self.run_for(waited.clamp(10 * MILLISECOND, 700 * MILLISECOND));
        }
    }

    fn busy_peer(&self) -> Option<String> {
        self.living.iter().find_map(|endpoint| {
            let (name, reason) = self.world.engine(*endpoint).busy_peers().next()?;
            Some(format!(
                "endpoint {endpoint}'s peer {name} is not idle: it has {reason}"
            ))
        })
    }
}
