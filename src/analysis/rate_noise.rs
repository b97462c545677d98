//! How far chance alone could move a run's rate of steps or items, by the method of batch means.
//!
//! Neighbouring steps are not independent: a loader falls behind for a while, or a card warms up. Sums
//! over stretches of many steps nearly are, so the standard error is taken from how those differ.

use serde::{Deserialize, Serialize};

use super::totals::Stretch;

const MOST_STRETCHES: usize = 32;

/// The steps after the warm-up, in order, added up in stretches of about equal length.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Stretches(Vec<Stretch>);

/// The standard errors of the time for a step and for an item, as fractions of those times.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct RateNoise {
    pub step: f64,
    pub item: f64,
    /// How many independent measurements they rest on.
    pub samples: u64,
}

impl Stretches {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn seconds(&self) -> impl Iterator<Item = f64> {
        self.0.iter().map(|stretch| stretch.seconds)
    }

    pub fn add(&mut self, steps: Stretch) {
        if let [first, .., last] = &mut self.0[..]
            && last.steps < first.steps
        {
            *last = last.and(steps);
            return;
        }
        if self.0.len() >= MOST_STRETCHES {
            self.0 = self.0.chunks(2).map(sum).collect();
        }
        self.0.push(steps);
    }

    pub fn append(&mut self, later: &Self) {
        later.0.iter().for_each(|&stretch| self.add(stretch));
    }

    /// It is `None` unless they cover `all_steps`, which they do not after a state of an older format.
    pub fn noise(&self, all_steps: u64) -> Option<RateNoise> {
        let (whole, count) = (sum(&self.0), self.0.len() as f64);
        let error = |work: fn(&Stretch) -> u64| {
            let seconds_each = whole.seconds / work(&whole).max(1) as f64;
            let residuals = self.0.iter().map(|own| own.seconds - seconds_each * work(own) as f64);
            let squares: f64 = residuals.map(|residual| residual.powi(2)).sum();
            (squares * count / (count - 1.0)).sqrt() / whole.seconds
        };
        (whole.steps == all_steps && whole.seconds > 0.0 && count > 1.0).then(|| RateNoise {
            step: error(|stretch| stretch.steps),
            item: error(|stretch| stretch.items),
            samples: self.0.len() as u64,
        })
    }
}

fn sum(stretches: &[Stretch]) -> Stretch {
    stretches.iter().copied().fold(Stretch::default(), Stretch::and)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn noise_of(steps: impl Iterator<Item = (u64, f64)>) -> RateNoise {
        let mut stretches = Stretches::default();
        steps.for_each(|(items, seconds)| stretches.add(Stretch { steps: 1, items, seconds }));
        assert!(stretches.0.len() <= MOST_STRETCHES);
        stretches.noise(sum(&stretches.0).steps).unwrap()
    }

    #[test]
    fn steps_that_vary_with_their_items_are_noisy_only_by_the_step() {
        let noise = noise_of((1..=4).map(|items| (items, items as f64)));
        let standard_error = (5.0f64 / 3.0 / 4.0).sqrt();
        assert!((noise.step - standard_error / 2.5).abs() < 1e-12, "{noise:?}");
        assert_eq!((noise.item, noise.samples), (0.0, 4));
    }

    #[test]
    fn a_slow_spell_is_noisier_than_as_many_slow_steps_spread_out() {
        let with_slow = |is_slow: fn(u32) -> bool| {
            noise_of((0..10_000).map(|step| (1, if is_slow(step) { 2.0 } else { 1.0 }))).step
        };
        let (spell, spread) = (with_slow(|step| step < 1000), with_slow(|step| step % 10 == 0));
        assert!(spell > 0.05, "{spell}");
        assert!(spread < 0.001, "{spread}");
    }
}
