//! A thread that reads one source every second.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::metrics::{Metric, Point};
use crate::base::{Alarm, Deadline, Error, Worker, lock};
use crate::device::{on_new_context, unless_exiting};

const INTERVAL: Duration = Duration::from_secs(1);
/// How often the costly fields are read.
const THOROUGH_EVERY: Duration = Duration::from_secs(10);
/// An older reading means that the source hangs or has stopped, and is not reported.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Readings {
    latest: Mutex<Option<(Instant, Vec<Point>)>>,
    stopping: AtomicBool,
}

impl Readings {
    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }
}

pub struct Sampler {
    readings: Arc<Readings>,
    alarm: Arc<Alarm>,
    worker: Worker,
}

impl Sampler {
    /// `read` leaves out whatever it cannot find out. It is told when to be thorough: at first,
    /// for a new device, now and then, and at the end.
    pub fn start(
        name: &str,
        mut read: impl FnMut(bool) -> Vec<Point> + Send + 'static,
    ) -> Result<Self, Error> {
        let (readings, alarm) = (Arc::<Readings>::default(), Arc::<Alarm>::default());
        on_new_context(&alarm);
        let shared = (readings.clone(), alarm.clone());
        let worker = Worker::spawn(name, move || {
            let (readings, alarm) = shared;
            let (mut is_thorough, mut last_thorough) = (true, Instant::now());
            loop {
                // A source's destructor may call its driver too.
                let Some(before_exit) = unless_exiting() else { return std::mem::forget(read) };
                let is_last = readings.is_stopping();
                let points = read(is_thorough || is_last);
                *lock(&readings.latest) = Some((Instant::now(), points));
                if is_last {
                    return drop(read);
                }
                drop(before_exit);
                if is_thorough {
                    last_thorough = Instant::now();
                }
                is_thorough = alarm.sleep(INTERVAL) || last_thorough.elapsed() >= THOROUGH_EVERY;
            }
        });
        Ok(Self { readings, alarm, worker: worker.map_err(Error::Thread)? })
    }

    pub fn readings(&self) -> Arc<Readings> {
        self.readings.clone()
    }

    /// Asks for one last reading.
    pub fn stop(&self) {
        self.readings.stopping.store(true, Ordering::Relaxed);
        self.alarm.ring();
    }

    pub fn join(&self, deadline: Deadline) {
        self.worker.join(deadline);
    }
}

impl Drop for Sampler {
    fn drop(&mut self) {
        self.stop();
    }
}

/// The fresh points of `metric`, each series from the first source that has it.
pub fn latest(sources: &[Arc<Readings>], metric: &Metric) -> Vec<Point> {
    let mut found: Vec<Point> = Vec::new();
    for source in sources {
        let latest = lock(&source.latest);
        let fresh = latest.iter().filter(|(taken, _)| taken.elapsed() < STALE_AFTER);
        for point in fresh.flat_map(|(_, points)| points).filter(|p| p.is(metric)) {
            if found.iter().all(|other| other.labels != point.labels) {
                found.push(point.clone());
            }
        }
    }
    found
}
