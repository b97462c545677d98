//! The live times of each adopted span, by its *place* in the model: under the span around it.
//!
//! A place is not a timer: it does not count against the limit on names, and is in no metric.

use std::sync::{Arc, Mutex, Weak};

use crate::analysis::{LayerTimes, LayerTotals, MAX_LAYER_DEPTH, MAX_LAYERS};
use crate::base::{UniqueId, lock};

/// The parts of repeated layers get only this many, which leaves room for the last layers themselves.
const MAX_PARTS: usize = MAX_LAYERS * 3 / 4;

/// The stored span in a place.
#[derive(Clone)]
pub struct Occupant {
    /// It gives the order in which the model was loaded.
    pub id: UniqueId,
    /// Once this is dead, the place goes to the next span of that name, as of a model that is loaded again.
    pub life: Weak<()>,
}

pub struct Place {
    index: usize,
    depth: usize,
    parent: Option<Arc<Place>>,
    name: Arc<str>,
    /// Its times on the host and on the GPU.
    times: Mutex<[LayerTimes; 2]>,
}

impl Place {
    /// Takes a span's duration and its self time, on each clock.
    pub fn add(&self, host: (f64, f64), gpu: Option<(f64, f64)>) {
        let [on_host, on_gpu] = &mut *lock(&self.times);
        on_host.add(host.0, host.1);
        gpu.inspect(|&(seconds, own)| on_gpu.add(seconds, own));
    }
}

struct Child {
    place: Arc<Place>,
    order: UniqueId,
    /// Spans that are made for one entry have none, and share the place of their name.
    occupant: Option<Occupant>,
}

/// The children of the place with each index, in order. The first list has the outermost places.
pub struct Layers(Mutex<Vec<Vec<Child>>>);

impl Default for Layers {
    fn default() -> Self {
        Self(Mutex::new(vec![Vec::new()]))
    }
}

fn list_of(parent: Option<&Place>) -> usize {
    parent.map_or(0, |parent| parent.index)
}

impl Layers {
    /// Finds or makes a span's place, if there is room.
    pub fn place(
        &self,
        parent: Option<&Arc<Place>>,
        name: &Arc<str>,
        occupant: Option<Occupant>,
    ) -> Option<Arc<Place>> {
        let (mut lists, list) = (lock(&self.0), list_of(parent.map(Arc::as_ref)));
        let id = |occupant: &Option<Occupant>| occupant.as_ref().map(|own| own.id);
        let is_own = |child: &Child| id(&child.occupant) == id(&occupant);
        let is_vacant = |child: &Child| {
            occupant.is_some()
                && child.occupant.as_ref().is_some_and(|o| o.life.strong_count() == 0)
        };
        let find = |fits: &dyn Fn(&Child) -> bool| {
            lists[list].iter().position(|child| fits(child) && child.place.name == *name)
        };
        if let Some(at) = find(&is_own).or_else(|| find(&is_vacant)) {
            lists[list][at].occupant = occupant;
            return Some(lists[list][at].place.clone());
        }

        let (index, depth) = (lists.len(), parent.map_or(1, |parent| parent.depth + 1));
        let is_repeated = |place: &Arc<Place>| {
            let siblings = &lists[list_of(place.parent.as_deref())];
            siblings.iter().filter(|child| child.place.name == place.name).count() > 1
        };
        let is_a_part =
            || std::iter::successors(parent, |own| own.parent.as_ref()).any(is_repeated);
        if depth > MAX_LAYER_DEPTH || index > MAX_LAYERS || index > MAX_PARTS && is_a_part() {
            return None;
        }
        let (parent, name, times) = (parent.cloned(), name.clone(), Mutex::default());
        let place = Arc::new(Place { index, depth, parent, name, times });
        let order = id(&occupant).unwrap_or_else(UniqueId::next);
        let at = lists[list].partition_point(|child| child.order < order);
        lists[list].insert(at, Child { place: place.clone(), order, occupant });
        lists.push(Vec::new());
        Some(place)
    }

    pub fn totals(&self) -> Vec<LayerTotals> {
        fn of_list(lists: &[Vec<Child>], list: usize) -> Vec<LayerTotals> {
            let totals = |Child { place, .. }: &Child| {
                let ([host, gpu], name) = (*lock(&place.times), place.name.to_string());
                LayerTotals { name, host, gpu, layers: of_list(lists, place.index) }
            };
            lists[list].iter().map(totals).collect()
        }
        of_list(&lock(&self.0), 0)
    }

    pub(super) fn reset(&self) {
        for child in lock(&self.0).iter().flatten() {
            *lock(&child.place.times) = Default::default();
        }
    }
}

#[test]
fn every_block_of_a_model_too_large_keeps_its_place_and_a_reload_takes_the_same_ones() {
    let (layers, names) = (Layers::default(), ["block", "expert"].map(Arc::<str>::from));
    for _load in 0..2 {
        let life = Arc::new(());
        let place = |parent: Option<&Arc<Place>>, name| {
            let occupant = Occupant { id: UniqueId::next(), life: Arc::downgrade(&life) };
            layers.place(parent, name, Some(occupant))
        };
        for _ in 0..48 {
            let block = place(None, &names[0]).unwrap();
            (0..128).for_each(|_| drop(place(Some(&block), &names[1])));
        }
        let all = layers.totals();
        assert_eq!((all.len(), all[0].layers.len(), all[47].layers.len()), (48, 128, 0));
        assert!(all.iter().map(|block| 1 + block.layers.len()).sum::<usize>() <= MAX_LAYERS);
    }
}
