//! The times of an adopted model's layers, as they are added up and saved.

use serde::{Deserialize, Serialize};

/// A dense model of 126 blocks has about 1,800.
pub const MAX_LAYERS: usize = 2000;
pub const MAX_LAYER_DEPTH: usize = 16;

/// Layers of one name under one parent are told apart by their order.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct LayerTotals {
    pub name: String,
    pub host: LayerTimes,
    #[serde(default, skip_serializing_if = "LayerTimes::is_empty")]
    pub gpu: LayerTimes,
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub layers: Vec<LayerTotals>,
}

/// A layer's calls on one clock.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct LayerTimes {
    pub count: u64,
    pub total: f64,
    pub self_time: f64,
    pub min: f64,
    /// The longest call, and its self time.
    pub max: f64,
    pub self_time_of_max: f64,
}

impl LayerTimes {
    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn add(&mut self, seconds: f64, self_time: f64) {
        let (total, min, max) = (seconds, seconds, seconds);
        self.merge(&Self { count: 1, total, self_time, min, max, self_time_of_max: self_time });
    }

    fn merge(&mut self, other: &Self) {
        if self.is_empty() {
            *self = *other;
        } else if !other.is_empty() {
            self.count = self.count.saturating_add(other.count);
            self.total += other.total;
            self.self_time += other.self_time;
            self.min = self.min.min(other.min);
            if other.max > self.max {
                (self.max, self.self_time_of_max) = (other.max, other.self_time_of_max);
            }
        }
    }

    /// The mean time and self time of a call. The longest is left out, since the first loads kernels.
    pub fn means(&self) -> [f64; 2] {
        let rest = [self.total - self.max, self.self_time - self.self_time_of_max];
        match self.count {
            0 | 1 => [self.total, self.self_time],
            count => rest.map(|seconds| seconds.max(0.0) / (count - 1) as f64),
        }
    }
}

impl LayerTotals {
    /// The GPU's times if it has any, and otherwise the host's.
    pub fn times(&self) -> &LayerTimes {
        if self.gpu.is_empty() { &self.host } else { &self.gpu }
    }

    /// Every layer of the trees, each before those inside it.
    pub fn all(layers: &[Self]) -> Vec<&Self> {
        layers.iter().flat_map(|own| [own].into_iter().chain(Self::all(&own.layers))).collect()
    }

    pub fn are_sound(layers: &[Self]) -> bool {
        let all = Self::all(layers);
        let clocks = all.iter().flat_map(|own| [own.host, own.gpu]);
        let mut times =
            clocks.flat_map(|t| [t.total, t.self_time, t.min, t.max, t.self_time_of_max]);
        all.len() <= MAX_LAYERS && times.all(|time| (0.0..1e100).contains(&time))
    }

    pub fn merge_trees(ours: &mut Vec<Self>, theirs: &[Self]) {
        let mut room = MAX_LAYERS.saturating_sub(Self::all(ours).len());
        Self::merge_within(ours, theirs, &mut room);
    }

    fn merge_within(ours: &mut Vec<Self>, theirs: &[Self], room: &mut usize) {
        for (at, other) in theirs.iter().enumerate() {
            let number = theirs[..at].iter().filter(|own| own.name == other.name).count();
            let known = (0..ours.len()).filter(|&at| ours[at].name == other.name).nth(number);
            let at = match known {
                Some(at) => at,
                None if *room == 0 => continue,
                None => {
                    *room -= 1;
                    ours.push(Self { name: other.name.clone(), ..Self::default() });
                    ours.len() - 1
                }
            };
            ours[at].host.merge(&other.host);
            ours[at].gpu.merge(&other.gpu);
            Self::merge_within(&mut ours[at].layers, &other.layers, room);
        }
    }
}
