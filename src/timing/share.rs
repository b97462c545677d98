//! A batch's GPU time, and the part of it that a request is waiting for.

use std::sync::{Arc, Mutex};

use crate::base::lock;

/// What a batch shares out. It knows nothing of its requests, so batches may serve each other.
#[derive(Default)]
pub struct Pot(Mutex<Contents>);

#[derive(Default)]
struct Contents {
    requests: u64,
    weight: f64,
    /// Set when the batch has closed and been resolved, with or without a GPU time.
    seconds: Option<Option<f64>>,
}

impl Pot {
    pub fn add_request(&self, weight: u64) {
        let mut contents = lock(&self.0);
        contents.requests += 1;
        contents.weight += weight as f64;
    }

    pub fn requests(&self) -> u64 {
        lock(&self.0).requests
    }

    pub fn fill(&self, seconds: Option<f64>) {
        lock(&self.0).seconds = Some(seconds);
    }

    /// `None` until it is filled.
    fn part(&self, weight: u64) -> Option<Option<f64>> {
        let contents = lock(&self.0);
        let fraction = match contents.weight {
            0.0 => 1.0 / contents.requests as f64,
            total => weight as f64 / total,
        };
        Some(contents.seconds?.map(|seconds| seconds * fraction))
    }
}

/// A request's parts of its batches.
#[derive(Clone)]
pub struct Share {
    awaited: Vec<(Arc<Pot>, u64)>,
    /// `None` once a part is known to be missing: the rest would look like the whole.
    seconds: Option<f64>,
}

impl Default for Share {
    fn default() -> Self {
        Self { awaited: Vec::new(), seconds: Some(0.0) }
    }
}

impl Share {
    pub fn join(&mut self, pot: Arc<Pot>, weight: u64) {
        // A request that generates tokens is in thousands of batches.
        self.collect();
        self.awaited.push((pot, weight));
    }

    /// Adds the parts that have become known. Returns whether there is nothing left to wait for.
    pub fn collect(&mut self) -> bool {
        self.awaited.retain(|(pot, weight)| {
            let Some(part) = pot.part(*weight) else { return true };
            self.seconds = self.seconds.zip(part).map(|(sum, part)| sum + part);
            false
        });
        if self.seconds.is_none() {
            self.awaited.clear();
        }
        self.awaited.is_empty()
    }

    pub fn give_up(&mut self) {
        if !self.collect() {
            *self = Self { awaited: Vec::new(), seconds: None };
        }
    }

    pub fn seconds(&self) -> Option<f64> {
        self.seconds.filter(|_| self.awaited.is_empty())
    }
}
