//! For how much of the time a GPU had work, from its kernels alone. Nothing here uses tracing-gpu.

use std::collections::BTreeMap;
use std::ops::Range;

/// A kernel or a copy, in a recording or in its replay.
pub struct Work {
    pub stream: u64,
    pub is_copy: bool,
    /// When its launch returned, or it started if that was earlier.
    pub queued: f64,
    pub run: Range<f64>,
}

/// The stream that ran things for longest, which is the one that a user would time.
pub fn busiest_stream(works: &[Work]) -> u64 {
    let mut totals = BTreeMap::<u64, f64>::new();
    for work in works {
        *totals.entry(work.stream).or_default() += work.run.end - work.run.start;
    }
    totals.into_iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap().0
}

/// The share of the time from 0 to `end` in which any of these ran or was queued. The time lasts
/// until they have all finished, if that is later.
pub fn share_with_work<'a>(works: impl IntoIterator<Item = &'a Work>, end: f64) -> f64 {
    let mut times = Vec::from_iter(works.into_iter().map(|work| work.queued..work.run.end));
    times.sort_by(|a, b| a.start.total_cmp(&b.start));
    let (mut seconds, mut counted_until) = (0.0, 0.0);
    for time in times {
        seconds += (time.end - time.start.max(counted_until)).max(0.0);
        counted_until = time.end.max(counted_until);
    }
    seconds / end.max(counted_until)
}

#[test]
fn overlaps_count_once_and_queued_work_counts() {
    let work = |stream, queued, run| Work { stream, is_copy: false, queued, run };
    let works = [work(7, 1.0, 2.0..4.0), work(8, 2.0, 2.0..3.0), work(7, 6.0, 6.0..8.0)];
    assert_eq!(busiest_stream(&works), 7);
    assert_eq!(share_with_work(&works, 10.0), 0.5);
    assert_eq!(share_with_work(&works, 5.0), 0.625);
}
