//! A thread that reads one source every second.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::metrics::{Metric, Point};
use crate::base::{Alarm, Deadline, Error, Worker, lock};
use crate::sys::on_new_context;

const INTERVAL: Duration = Duration::from_secs(1);
/// An older reading means that the source hangs or has stopped, and is not reported.
const STALE_AFTER: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Readings {
    latest: Mutex<Option<(Instant, Vec<Point>)>>,
    stopping: AtomicBool,
}

pub struct Sampler {
    readings: Arc<Readings>,
    alarm: Arc<Alarm>,
    worker: Option<Worker>,
}

impl Sampler {
    /// `read` leaves out whatever it cannot find out.
    pub fn start(
        name: &str,
        mut read: impl FnMut() -> Vec<Point> + Send + 'static,
    ) -> Result<Self, Error> {
        let mut sampler = Self { readings: Arc::default(), alarm: Arc::default(), worker: None };
        on_new_context(&sampler.alarm);
        let (readings, alarm) = (sampler.readings(), sampler.alarm.clone());
        sampler.worker = Some(Worker::spawn(name, move || {
            loop {
                let is_last = readings.stopping.load(Ordering::Relaxed);
                let points = read();
                *lock(&readings.latest) = Some((Instant::now(), points));
                if is_last {
                    return;
                }
                alarm.sleep(INTERVAL);
            }
        })?);
        Ok(sampler)
    }

    pub fn readings(&self) -> Arc<Readings> {
        self.readings.clone()
    }

    /// Asks for one last reading.
    pub fn stop(&self) {
        self.readings.stopping.store(true, Ordering::Relaxed);
        self.alarm.ring();
    }

    pub fn join(&mut self, deadline: Deadline) {
        self.worker.take().and_then(|worker| worker.join(deadline));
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
        for point in fresh.flat_map(|(_, points)| points).filter(|p| p.metric.name == metric.name) {
            if found.iter().all(|other| other.attributes != point.attributes) {
                found.push(point.clone());
            }
        }
    }
    found
}
