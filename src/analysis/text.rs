//! Figures, as people read them.

use super::samples::Distribution;

fn three_digits(value: f64) -> String {
    let decimals = [99.95, 9.995].iter().filter(|&&limit| value < limit).count();
    format!("{value:.decimals$}")
}

/// In the first of `units` that needs no more than three digits. Each is given with its size.
fn scaled(value: f64, units: &[(f64, &str)]) -> String {
    let fitting = units.iter().find(|(size, _)| value / size < 999.5);
    let (size, unit) = fitting.or(units.last()).unwrap_or(&(1.0, ""));
    three_digits(value / size) + unit
}

/// At most six columns wide.
pub fn duration(seconds: f64) -> String {
    scaled(seconds, &[(1e-6, "µs"), (1e-3, "ms"), (1.0, "s"), (3600.0, "h"), (86_400.0, "d")])
}

pub fn bytes(count: f64) -> String {
    let units = [(0, " B"), (10, " KiB"), (20, " MiB"), (30, " GiB"), (40, " TiB"), (50, " PiB")];
    if count < 1000.0 {
        return format!("{count:.0} B");
    }
    scaled(count, &units.map(|(power, unit)| (2f64.powi(power), unit)))
}

pub fn rate(per_second: f64) -> String {
    let is_small = 0.0 < per_second && per_second < 0.1;
    if is_small { format!("{per_second:.4}") } else { three_digits(per_second) }
}

pub fn temperatures(celsius: Distribution) -> String {
    format!("{:.0} °C on average, {:.0} at most", celsius.mean, celsius.max)
}

pub fn percent(fraction: f64) -> String {
    match fraction * 100.0 {
        small if 0.0 < small && small < 0.5 => "<1%".into(),
        percent => format!("{:.0}%", percent.abs()),
    }
}
