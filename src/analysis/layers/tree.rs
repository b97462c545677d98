//! A model as a short tree, in which repeated layers are one row.

use super::LayerSummary;
use crate::analysis::text::{duration, percent};
use crate::base::printable;

/// The repeated blocks of a model that has at most this many are each listed.
const MAX_LISTED: usize = 8;
/// Of the others, only so many are listed: those that stand out most.
const MAX_MARKED: usize = 4;
const MAX_ROWS: usize = 60;

const HEADINGS: [&str; 6] = ["clock", "calls", "mean", "self", "share", ""];

type Row = (String, [String; HEADINGS.len()]);

/// The headings and rows of the table.
pub fn tree(model: &[LayerSummary]) -> ([&'static str; HEADINGS.len()], Vec<Row>) {
    let mut tree = Tree { seconds: model.iter().map(seconds).sum(), rows: Vec::new() };
    tree.add(&Vec::from_iter(model), 1, 0);
    if tree.rows.len() > MAX_ROWS {
        // A layer that is marked is the one that must not be cut off.
        let rest = tree.rows.split_off(MAX_ROWS);
        let (marked, cut): (Vec<_>, Vec<_>) =
            rest.into_iter().partition(|row| !row.1[5].is_empty());
        tree.rows.extend(marked);
        tree.rows.push((format!("and {} more", cut.len()), Default::default()));
    }
    (HEADINGS, tree.rows)
}

fn seconds(layer: &LayerSummary) -> f64 {
    layer.mean * layer.count as f64
}

/// The time that it, or the worst layer inside it, loses by standing out.
fn excess(layer: &LayerSummary) -> f64 {
    let own = layer.slowdown.map_or(0.0, |slowdown| seconds(layer) * (1.0 - 1.0 / slowdown));
    layer.layers.iter().map(excess).fold(own, f64::max)
}

struct Tree {
    seconds: f64,
    rows: Vec<Row>,
}

impl Tree {
    /// Adds a row for each timer among `layers`, which are all that is inside so many `parents`.
    fn add(&mut self, layers: &[&LayerSummary], parents: usize, depth: usize) {
        for (at, first) in layers.iter().enumerate() {
            if layers[..at].iter().any(|other| other.timer == first.timer) {
                continue;
            }
            let alike = layers.iter().copied().filter(|other| other.timer == first.timer);
            let alike = Vec::from_iter(alike);
            let name = match alike.len().div_ceil(parents) {
                1 => first.timer.clone(),
                copies => format!("{} ×{copies}", first.timer),
            };
            self.add_row(&name, &alike, depth, None);
            let inside = Vec::from_iter(alike.iter().flat_map(|own| &own.layers));
            self.add(&inside, alike.len(), depth + 1);
            if parents == 1 && alike.len() > 1 {
                self.add_members(alike, depth);
            }
        }
    }

    fn add_members(&mut self, mut members: Vec<&LayerSummary>, depth: usize) {
        if members.len() > MAX_LISTED {
            members.retain(|member| excess(member) > 0.0);
            members.sort_by(|a, b| excess(b).total_cmp(&excess(a)));
            members.truncate(MAX_MARKED);
        }
        members.into_iter().for_each(|member| self.add_member(member, depth));
    }

    /// Adds its own row, and the way down to the worst layer inside it that stands out.
    fn add_member(&mut self, layer: &LayerSummary, depth: usize) {
        self.add_row(&layer.name, &[layer], depth, layer.slowdown);
        let marked = layer.layers.iter().filter(|inner| excess(inner) > 0.0);
        if let Some(worst) = marked.max_by(|a, b| excess(a).total_cmp(&excess(b))) {
            self.add_member(worst, depth + 1);
        }
    }

    fn add_row(&mut self, name: &str, layers: &[&LayerSummary], depth: usize, mark: Option<f64>) {
        let sum = |figure: fn(&LayerSummary) -> f64| {
            layers.iter().map(|own| figure(own) * own.count as f64).sum::<f64>()
        };
        let (calls, seconds) = (sum(|_| 1.0), sum(|own| own.mean));
        let mut cells = [
            if layers.iter().any(|own| own.is_gpu_time) { "gpu" } else { "host" }.into(),
            format!("{calls:.0}"),
            duration(seconds / calls),
            duration(sum(|own| own.self_time) / calls),
            if self.seconds > 0.0 { percent(seconds / self.seconds) } else { "-".into() },
            mark.map(|times| format!("← {times:.1} times its peers")).unwrap_or_default(),
        ];
        if calls == 0.0 {
            cells = Default::default();
        }
        self.rows.push(("  ".repeat(depth) + &printable(name), cells));
    }
}
