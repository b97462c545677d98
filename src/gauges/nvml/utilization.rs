//! Reads NVML's buffer of utilisation samples for one card, and places each on the run's clock.
//!
//! A sample has only a stamp, from the wall clock. NVML tells neither its period nor whether one
//! before it is missing, so both are inferred from the spacing of the stamps.

use std::collections::VecDeque;
use std::time::{Instant, UNIX_EPOCH};

use nvml_wrapper::Device;

use super::processes::Processes;
use crate::analysis::{Interval, Utilization};
use crate::device::Moment;
use crate::stats::Statistics;
use crate::sys::nvml::utilization_samples;

/// NVML documents periods of up to a second. Stamps that are further apart have a gap between them.
const LONGEST_PERIOD: f64 = 1.25;
/// So have stamps that are more than this many usual periods apart.
const GAP_FROM: f64 = 1.5;
/// NVML documents no period below 1/6 s, so stamps that are closer than this have none between them.
const SURELY_ADJOINING: f64 = 0.3;
const SPACINGS_KEPT: usize = 32;
/// A new sample whose stamp is this much older than the previous reading is not believed.
const LONGEST_LAG: f64 = 5.0;
/// The two clocks are read one after the other, so a smaller change between them is no step.
const SMALLEST_STEP: f64 = 0.05;
/// After this long, the driver's buffer is taken to hold no stamps from before a step.
const BUFFER_LIFE: f64 = 120.0;

/// The samples of one card.
pub struct Samples {
    periods: Periods,
    processes: Processes,
    /// CUDA's number for the card, and when it last had a stream of ours.
    last_used: Option<(usize, f64)>,
}

impl Samples {
    pub fn new(can_list_processes: bool) -> Self {
        let processes = Processes::new(can_list_processes);
        Self { periods: Periods::default(), processes, last_used: None }
    }

    /// Passes on the new samples. `ordinal` is there while the card has a stream of ours.
    pub fn read(
        &mut self,
        device: &Device<'_>,
        ordinal: Option<usize>,
        memory_used: Option<f64>,
        statistics: &Statistics,
    ) {
        let (has_stream, time) = (ordinal.is_some(), statistics.clock.wall_time());
        self.last_used = ordinal.map(|ordinal| (ordinal, time)).or(self.last_used);
        // The samples of a stream's last work come after the stream has gone.
        let Some((ordinal, _)) = self.last_used.filter(|(_, at)| time - at < LONGEST_LAG) else {
            return;
        };
        let Some(stamped) = utilization_samples(device, self.periods.last_seen) else { return };
        let Some(now) = Now::read(statistics) else { return };
        let placed = self.periods.place(stamped, now);
        let first_busy = placed.iter().find(|(_, percent)| *percent > 0);
        let is_shared = first_busy.is_some_and(|(period, _)| {
            let since = self.periods.stamp_at(period.start);
            self.processes.may_have_others(device, since, has_stream, memory_used)
        });
        for (period, percent) in placed {
            let (fraction, has_other_process) =
                (f64::from(percent) / 100.0, is_shared && percent > 0);
            statistics.add_utilization(Utilization {
                ordinal,
                period,
                fraction,
                has_other_process,
            });
        }
    }
}

/// One moment on both clocks, in seconds.
#[derive(Clone, Copy)]
struct Now {
    run: f64,
    unix: f64,
}

impl Now {
    fn read(statistics: &Statistics) -> Option<Self> {
        let Moment { instant, wall } = Moment::at(Instant::now())?;
        let unix = wall.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64();
        Some(Self { run: statistics.clock.wall_time_at(instant), unix })
    }
}

/// Turns stamps into periods that are in order and do not overlap.
#[derive(Default)]
struct Periods {
    /// NVML is asked for the samples after this stamp.
    last_seen: u64,
    /// The run's time at the previous reading.
    last_read: Option<f64>,
    /// The Unix time at which the run's clock started. It changes only when the wall clock steps.
    origin: f64,
    last_end: Option<f64>,
    spacings: VecDeque<f64>,
    /// Some cards keep no samples of idle time. The spacing of their stamps is then that of the bursts
    /// of work, and taking it for the period would multiply each burst. These two tell such a card.
    has_had_idle_sample: bool,
    has_had_gap: bool,
    /// The stamps in the buffer that lay in the future when they appeared, in order.
    premature: Vec<u64>,
}

impl Periods {
    fn stamp_at(&self, time: f64) -> u64 {
        ((self.origin + time) * 1e6) as u64
    }

    /// The period and percentage of each sample that can be believed.
    fn place(&mut self, mut samples: Vec<(u64, u32)>, now: Now) -> Vec<(Interval, u32)> {
        let last_read = self.last_read.replace(now.run);
        let step = now.unix - now.run - self.origin;
        if last_read.is_none() {
            self.origin += step;
        } else if step.abs() > SMALLEST_STEP {
            // No stamp in the buffer tells on which side of the step it was made, so all are
            // skipped. After a step back, some of them lie in the future.
            self.origin += step;
            self.last_seen = self.stamp_at(now.run + (-step).clamp(0.0, BUFFER_LIFE));
            return Vec::new();
        }

        samples.sort_unstable();
        samples.dedup_by_key(|(stamp, _)| *stamp);
        let origin = self.origin;
        let time_of = |stamp: u64| stamp as f64 / 1e6 - origin;
        let (premature, mut samples): (Vec<_>, Vec<_>) =
            samples.into_iter().partition(|(stamp, _)| {
                time_of(*stamp) > now.run + SMALLEST_STEP
                    || self.premature.binary_search(stamp).is_ok()
            });
        self.premature = premature.into_iter().map(|(stamp, _)| stamp).collect();
        samples.retain(|&(stamp, _)| stamp > self.last_seen);
        self.has_had_idle_sample |= samples.iter().any(|&(_, percent)| percent == 0);
        self.has_had_gap |= last_read.is_none() && samples.is_empty();
        let ends: Vec<f64> = samples.iter().map(|&(stamp, _)| time_of(stamp)).collect();
        // Until the period is known, the samples stay in NVML's buffer for the next reading.
        let Some(usual) = self.learn_period(&ends) else { return Vec::new() };

        let oldest = (last_read.unwrap_or(now.run) - LONGEST_LAG).max(0.0);
        let mut placed = Vec::new();
        for ((stamp, percent), end) in samples.into_iter().zip(ends) {
            self.last_seen = stamp;
            if self.last_end.is_some_and(|last| end <= last) {
                continue;
            }
            let longest = (GAP_FROM * usual).min(LONGEST_PERIOD);
            let adjoining = self.last_end.replace(end).filter(|last| end - last <= longest);
            if end > oldest && percent <= 100 {
                placed.push((adjoining.unwrap_or(end - usual)..end, percent));
            }
        }
        placed
    }

    /// The lower quartile of the recent spacings, which neither gaps nor a few early stamps move.
    fn learn_period(&mut self, ends: &[f64]) -> Option<f64> {
        let ends: Vec<f64> = self.last_end.iter().chain(ends).copied().collect();
        let spacings = ends.windows(2).map(|pair| pair[1] - pair[0]);
        self.spacings.extend(spacings.filter(|&spacing| spacing > 0.0));
        let mut sorted = Vec::from(self.spacings.clone());
        sorted.sort_by(f64::total_cmp);
        if let Some((&shortest, &longest)) = sorted.first().zip(sorted.last()) {
            self.has_had_gap |= longest > (GAP_FROM * shortest).min(LONGEST_PERIOD);
        }
        let skips_idle_time = self.has_had_gap && !self.has_had_idle_sample;
        let longest = if skips_idle_time { SURELY_ADJOINING } else { LONGEST_PERIOD };
        sorted.retain(|&spacing| spacing <= longest);
        self.spacings.retain(|&spacing| spacing <= longest);
        self.spacings.drain(..self.spacings.len().saturating_sub(SPACINGS_KEPT));
        sorted.get(sorted.len() / 4).copied()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ORIGIN: f64 = 1.8e9;

    /// Those of a card that is known to keep samples of idle time.
    fn gapless() -> Periods {
        Periods { has_had_idle_sample: true, ..Periods::default() }
    }

    /// Reads at `run`, with the wall clock `step` ahead. All times are in milliseconds.
    fn read(periods: &mut Periods, run: i64, step: i64, stamps: &[i64]) -> Vec<[i64; 2]> {
        let stamp = |at: &i64| ((ORIGIN as i64 * 1000 + at) as u64 * 1000, 50);
        let now = Now { run: run as f64 / 1e3, unix: ORIGIN + (run + step) as f64 / 1e3 };
        let placed = periods.place(stamps.iter().map(stamp).collect(), now);
        placed.iter().map(|(p, _)| [p.start, p.end].map(|at| (at * 1e3).round() as i64)).collect()
    }

    #[test]
    fn periods_adjoin_across_readings_whatever_the_order_and_jitter_of_the_stamps() {
        let periods = &mut Periods::default();
        assert_eq!(read(periods, 500, 0, &[300, -300, -100, 100, 300]), [[-100, 100], [100, 300]]);
        assert_eq!(read(periods, 900, 0, &[300, 540, 700]), [[300, 540], [540, 700]]);
    }

    #[test]
    fn a_sample_is_not_stretched_over_a_gap() {
        let periods = &mut Periods::default();
        read(periods, 700, 0, &[200, 400, 600]);
        assert_eq!(read(periods, 1700, 0, &[1000, 1600]), [[800, 1000], [1400, 1600]]);
    }

    #[test]
    fn a_sample_waits_until_the_period_is_known() {
        let periods = &mut gapless();
        assert!(read(periods, 1500, 0, &[-9000, 1000]).is_empty());
        assert_eq!(read(periods, 2500, 0, &[-9000, 1000, 2000]), [[0, 1000], [1000, 2000]]);
    }

    #[test]
    fn the_spacing_of_bursts_is_not_taken_for_the_period_of_a_card_that_skips_idle_time() {
        let periods = &mut Periods::default();
        assert!(read(periods, 100, 0, &[]).is_empty());
        assert!(read(periods, 2100, 0, &[1000, 2000]).is_empty());
        let placed = read(periods, 3300, 0, &[1000, 2000, 3000, 3200]);
        assert_eq!(placed, [[800, 1000], [1800, 2000], [2800, 3000], [3000, 3200]]);

        let with_an_earlier_programs_samples = &mut Periods::default();
        assert!(read(with_an_earlier_programs_samples, 2100, 0, &[-9000, 1000, 2000]).is_empty());
    }

    #[test]
    fn a_card_that_has_never_been_idle_has_the_period_of_its_even_stamps() {
        assert_eq!(
            read(&mut Periods::default(), 1500, 0, &[-900, 100, 1100]),
            [[-900, 100], [100, 1100]]
        );
    }

    #[test]
    fn an_absurd_stamp_is_dropped_and_hides_no_later_one() {
        let periods = &mut gapless();
        let stamps = [-1_000_000_000, 10_000, 11_000, 60_000, 9_000_000];
        assert_eq!(read(periods, 60_500, 0, &stamps), [[59_000, 60_000]]);
        assert_eq!(read(periods, 61_500, 0, &[61_000, 9_000_000]), [[60_000, 61_000]]);
    }

    #[test]
    fn a_stamp_from_the_future_is_not_believed_when_its_time_comes() {
        let periods = &mut gapless();
        assert!(read(periods, 500, 0, &[2000, 3000]).is_empty());
        assert!(read(periods, 3500, 0, &[2000, 3000, 4000, 5000, 6000]).is_empty());
    }

    #[test]
    fn a_step_of_the_wall_clock_costs_samples_and_misplaces_none() {
        for step in [3_600_000, 700, -2000, -3_600_000] {
            let (periods, mut buffer, mut placed) = (&mut gapless(), vec![0], Vec::new());
            for second in 1..200 {
                let step = if second > 10 { step } else { 0 };
                buffer.push(second * 1000 + step);
                let kept = &buffer[buffer.len().saturating_sub(100)..];
                for period in read(periods, second * 1000 + 100, step, kept) {
                    assert_eq!(period, [second * 1000 - 1000, second * 1000], "step {step}");
                    placed.push(second);
                }
            }
            let lost = 199 - placed.len() as i64;
            assert!(lost <= 1 + (-step / 1000).clamp(0, 120), "step {step} lost {lost}");
        }
    }
}
