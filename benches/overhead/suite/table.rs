//! Figures as rows of a Markdown table.

pub struct Spread {
    pub median: f64,
    least: f64,
    most: f64,
}

impl Spread {
    /// There must be at least one.
    pub fn of(values: impl IntoIterator<Item = f64>) -> Self {
        let mut values: Vec<f64> = values.into_iter().collect();
        values.sort_by(f64::total_cmp);
        Self { median: values[values.len() / 2], least: values[0], most: values[values.len() - 1] }
    }

    fn with_range(&self, show: impl Fn(f64) -> String) -> String {
        format!("{} ({}–{})", show(self.median), show(self.least), show(self.most))
    }
}

fn number(value: f64) -> String {
    let decimals = [99.5, 9.95, 0.995].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

pub fn print_heading() {
    println!("| Work | Measured | Beside | Ratio (range) | Guard |\n|---|---|---|---|---|");
}

/// Each round has our figure and the other's. The ratio is the median of the rounds' own ratios.
pub fn print_row(title: &str, unit: &str, other: &str, rounds: &[[f64; 2]], guard: &str) {
    let [ours, theirs] =
        [0, 1].map(|at| number(Spread::of(rounds.iter().map(|pair| pair[at])).median));
    let ratio = Spread::of(rounds.iter().map(|[ours, theirs]| ours / theirs));
    let ratio = ratio.with_range(|ratio| format!("{ratio:.3}"));
    println!("| {title} | {ours}{unit} | {other}: {theirs}{unit} | {ratio} | {guard} |");
}

pub fn print_figure(title: &str, unit: &str, rounds: impl IntoIterator<Item = f64>, guard: &str) {
    println!(
        "| {title} | {} | | | {guard} |",
        Spread::of(rounds).with_range(number).replacen(' ', &format!("{unit} "), 1)
    );
}
