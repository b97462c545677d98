//! The layers of an adopted model: their names, and which are slower than their like.
//!
//! Their `totals` are saved, and `tree` prints them.

mod totals;
mod tree;

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

pub use totals::{LayerTimes, LayerTotals, MAX_LAYER_DEPTH, MAX_LAYERS};
pub use tree::tree;

/// A layer stands out if its mean is this many times that of its peers.
const SLOWER_MEAN: f64 = 1.5;
/// Its shortest call must be slower too, which a busy host or a warm-up does not cause.
const SLOWER_MIN: f64 = 1.25;
/// It must cost this part of the model's time.
const WORTH_TELLING: f64 = 0.01;
const FEWEST_PEERS: usize = 3;
const FEWEST_CALLS: u64 = 3;

/// One [adopted](crate::Builder::adopt) span, in its place in the model.
///
/// Its figures are those of the calls that were timed. It also counts in the timer of its span's name.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct LayerSummary {
    /// Its timer's name. Spans of one name inside one parent are numbered from 0, in the order in which
    /// they were made, as in `block.17`. One that has never been timed has no number.
    pub name: String,
    /// The name of that timer.
    pub timer: String,
    /// Whether its times are the GPU's. They are the host's if it has none of those.
    pub is_gpu_time: bool,
    /// How many of its calls have such a time.
    pub count: u64,
    /// Their sum.
    pub total: f64,
    /// Their mean, without the longest call, which is often the one that loaded the kernels.
    pub mean: f64,
    /// The part of that mean which is in no timer inside it.
    pub self_time: f64,
    /// If it stands out, how many times as long it takes as the median of its peers: the same part of
    /// each repeated block, with about as many calls. That takes 1.5 times their mean, 1.25 times their
    /// shortest call and 1% of the model's time, with at least three calls and three such layers.
    pub slowdown: Option<f64>,
    /// The adopted spans inside it.
    pub layers: Vec<LayerSummary>,
}

/// A layer's name, with its number if it shares that name with a sibling.
type Step<'a> = (&'a str, Option<usize>);

/// The times of the layers whose paths differ only in their first number.
type Peers<'a> = BTreeMap<Vec<Step<'a>>, Vec<LayerTimes>>;

/// Each of `layers` with its own step, and with its path among [`Peers`], which goes on from `outer`.
fn steps<'a>(
    layers: &'a [LayerTotals],
    outer: &[Step<'a>],
) -> impl Iterator<Item = (&'a LayerTotals, Step<'a>, Vec<Step<'a>>)> {
    let has_number = outer.iter().any(|(_, number)| number.is_some());
    layers.iter().enumerate().map(move |(at, layer)| {
        let alike =
            |among: &[LayerTotals]| among.iter().filter(|own| own.name == layer.name).count();
        let step = (&*layer.name, (alike(layers) > 1).then(|| alike(&layers[..at])));
        let among_peers = if has_number { step } else { (step.0, step.1.and(Some(0))) };
        (layer, step, [outer, &[among_peers]].concat())
    })
}

fn find_peers<'a>(layers: &'a [LayerTotals], outer: &[Step<'a>], peers: &mut Peers<'a>) {
    for (layer, _, path) in steps(layers, outer) {
        find_peers(&layer.layers, &path, peers);
        peers.entry(path).or_default().push(*layer.times());
    }
}

fn slowdown(own: &LayerTimes, peers: &[LayerTimes], model_seconds: f64) -> Option<f64> {
    // Layers that are called at another rate belong to another model, or get other inputs.
    let is_alike = |other: &&LayerTimes| other.count.abs_diff(own.count) <= 1 + own.count / 10;
    let median = |figure: fn(&LayerTimes) -> f64| {
        let mut all = Vec::from_iter(peers.iter().filter(is_alike).map(figure));
        all.sort_by(f64::total_cmp);
        (all.len() >= FEWEST_PEERS).then(|| all[all.len() / 2])
    };
    let (mean, usual) = (own.means()[0], median(|times| times.means()[0])?);
    let stands_out = own.count >= FEWEST_CALLS
        && mean >= SLOWER_MEAN * usual
        && own.min >= SLOWER_MIN * median(|times| times.min)?
        && (mean - usual) * own.count as f64 >= WORTH_TELLING * model_seconds;
    Some(mean / usual).filter(|ratio| stands_out && ratio.is_finite())
}

impl LayerSummary {
    pub(crate) fn of_model(layers: &[LayerTotals]) -> Vec<Self> {
        let mut peers = Peers::new();
        find_peers(layers, &[], &mut peers);
        let seconds = layers.iter().map(|own| own.times().means()[0] * own.times().count as f64);
        Self::of_siblings(layers, &[], &peers, seconds.sum())
    }

    fn of_siblings<'a>(
        layers: &'a [LayerTotals],
        outer: &[Step<'a>],
        peers: &Peers<'a>,
        model_seconds: f64,
    ) -> Vec<Self> {
        let summary = |(layer, (timer, number), path): (&'a LayerTotals, Step<'a>, Vec<_>)| {
            let (times, [mean, self_time]) = (layer.times(), layer.times().means());
            Self {
                name: number.map_or_else(|| timer.to_owned(), |number| format!("{timer}.{number}")),
                timer: timer.to_owned(),
                is_gpu_time: !layer.gpu.is_empty(),
                count: times.count,
                total: times.total,
                mean,
                self_time,
                slowdown: slowdown(times, &peers[&path], model_seconds),
                layers: Self::of_siblings(&layer.layers, &path, peers, model_seconds),
            }
        };
        let all = steps(layers, outer).map(summary);
        all.filter(|own| own.count > 0 || !own.layers.is_empty()).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn layer(name: &str, calls: &[f64], layers: Vec<LayerTotals>) -> LayerTotals {
        let mut own = LayerTotals { name: name.into(), layers, ..LayerTotals::default() };
        calls.iter().for_each(|&seconds| own.gpu.add(seconds, 0.0));
        own
    }

    fn odd(layers: &[LayerSummary]) -> Vec<String> {
        let own = |layer: &LayerSummary| {
            let inside =
                odd(&layer.layers).into_iter().map(|name| format!("{}/{name}", layer.name));
            Vec::from_iter(layer.slowdown.map(|_| layer.name.clone()).into_iter().chain(inside))
        };
        layers.iter().flat_map(own).collect()
    }

    #[test]
    fn a_layer_is_compared_with_the_same_part_of_other_blocks_and_not_with_its_siblings() {
        let block = |n| {
            let sizes = [8.0, if n == 4 { 3.0 } else { 1.0 }, 1.0];
            let linears = sizes.map(|size| layer("linear", &[size; 5], Vec::new()));
            layer("block", &[sizes.iter().sum(); 5], linears.into())
        };
        let model = LayerSummary::of_model(&Vec::from_iter((0..6).map(block)));
        assert_eq!(odd(&model), ["block.4/linear.1"]);
    }

    #[test]
    fn a_warm_up_a_busy_host_or_another_models_blocks_do_not_stand_out() {
        let blocks = |first: &[f64]| {
            let calls = [first].into_iter().chain([&[1.0; 5][..]; 5]);
            let all = Vec::from_iter(calls.map(|calls| layer("block", calls, Vec::new())));
            odd(&LayerSummary::of_model(&all))
        };
        assert_eq!(blocks(&[2.0; 5]), ["block.0"]);
        for first in [&[900.0, 1.0, 1.0, 1.0, 1.0][..], &[9.0, 1.0, 7.0, 1.0, 8.0], &[5.0; 20]] {
            assert_eq!(blocks(first), [""; 0], "{first:?}");
        }
    }
}
