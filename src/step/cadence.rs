//! Chooses one step in so many, for a reclaim or a log line.

/// While steps are numbered consecutively it chooses the multiples of `every`, so that ranks and
/// resumed runs pause at the same steps. Numbers that start again in each epoch, or that count
/// samples, may never be a multiple or always be one. Once they jump, it counts the steps instead.
pub struct Cadence {
    /// With 0 it chooses none.
    every: u64,
    last_number: Option<u64>,
    has_jumped: bool,
    /// How many steps have begun since the last that it chose.
    since_chosen: u64,
}

impl Cadence {
    pub fn new(every: u64) -> Self {
        Self { every, last_number: None, has_jumped: false, since_chosen: 0 }
    }

    /// Call this as each step begins.
    pub fn chooses(&mut self, number: u64) -> bool {
        let last = self.last_number.replace(number);
        self.has_jumped |= last.is_some_and(|last| last.checked_add(1) != Some(number));
        self.since_chosen += 1;
        let is_chosen = match self.has_jumped {
            true => self.every > 0 && self.since_chosen >= self.every,
            false => number > 0 && number.is_multiple_of(self.every),
        };
        if is_chosen {
            self.since_chosen = 0;
        }
        is_chosen
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn chosen(every: u64, numbers: impl Iterator<Item = u64>) -> Vec<u64> {
        let mut cadence = Cadence::new(every);
        numbers.filter(|&number| cadence.chooses(number)).collect()
    }

    #[test]
    fn consecutive_numbers_give_their_multiples_wherever_they_start() {
        for first in [0, 1, 140, 150] {
            assert_eq!(chosen(150, first..500), [150, 300, 450], "from {first}");
        }
    }

    #[test]
    fn any_other_numbering_gives_one_step_in_so_many() {
        for seed in 0..200 {
            let mut random = fastrand::Rng::with_seed(seed);
            let (epoch, stride) = (random.u64(1..400), random.u64(1..700));
            let count = chosen(150, (0..3000).map(|n| (n % epoch + 1) * stride)).len();
            assert!((19..=21).contains(&count), "{count} in epochs of {epoch}, by {stride}");
        }
    }

    #[test]
    fn zero_chooses_none() {
        assert_eq!(chosen(0, [0, 1, 2, 0, 7].into_iter()), [0; 0]);
    }
}
