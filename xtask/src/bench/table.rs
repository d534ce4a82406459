//! The results, as Markdown.

/// One trainer's turn.
#[derive(Clone, Copy)]
pub struct Figures {
    pub tokens_per_s: f64,
    pub peak_bytes: f64,
}

/// One workload, with each trainer's turns.
#[derive(Default)]
pub struct Row {
    pub name: String,
    pub ours: Vec<Figures>,
    pub eager: Vec<Figures>,
    /// Empty if `torch.compile` was left out.
    pub compiled: Vec<Figures>,
    pub flops_per_token: f64,
    pub roof_flops_per_s: f64,
}

impl Row {
    pub fn last_round(&self) -> String {
        let trainers = [("anetrain", &self.ours), ("eager", &self.eager), ("compiled", &self.compiled)];
        let rates =
            trainers.map(|(name, turns)| turns.last().map(|t| format!("{name} {:.0}", t.tokens_per_s)));
        rates.into_iter().flatten().collect::<Vec<_>>().join(", ") + " tokens/s"
    }

    /// Over the faster of PyTorch's modes.
    fn speedup(&self) -> f64 {
        median(&self.ours) / median(&self.eager).max(median(&self.compiled))
    }
}

fn sorted_rates(turns: &[Figures]) -> Vec<f64> {
    let mut rates: Vec<f64> = turns.iter().map(|turn| turn.tokens_per_s).collect();
    rates.sort_by(f64::total_cmp);
    rates
}

/// Zero if there were no turns.
fn median(turns: &[Figures]) -> f64 {
    let rates = sorted_rates(turns);
    if rates.is_empty() { 0.0 } else { rates[(rates.len() - 1) / 2].midpoint(rates[rates.len() / 2]) }
}

fn rate(turns: &[Figures]) -> String {
    match sorted_rates(turns)[..] {
        [] => "not run".into(),
        [only] => format!("{only:.0}"),
        [low, .., high] => format!("{:.0} ({low:.0} to {high:.0})", median(turns)),
    }
}

fn peak(turns: &[Figures]) -> f64 {
    turns.iter().map(|turn| turn.peak_bytes).fold(0.0, f64::max)
}

/// Speed, and then memory.
pub fn comparison(rows: &[Row]) -> String {
    let roof = rows.iter().map(|row| row.roof_flops_per_s).fold(0.0, f64::max);
    let mut text = String::from(
        "| Tokens/s: median (range) | anetrain | Eager | `torch.compile` | Over the faster mode | GEMM roof |\n\
         |---|---|---|---|---|---|\n",
    );
    for row in rows {
        let rates = [&row.ours, &row.eager, &row.compiled].map(|turns| rate(turns)).join(" | ");
        text += &format!(
            "| {} | {rates} | {:.2}× | {:.0} |\n",
            row.name,
            row.speedup(),
            roof / row.flops_per_token
        );
    }
    let mean = (rows.iter().map(|row| row.speedup().ln()).sum::<f64>() / rows.len() as f64).exp();
    text += &format!("\nThe geometric mean is {mean:.2}×. The roof is {:.0} GFLOP/s.\n\n", roof / 1e9);
    text += "| Peak memory | anetrain | Eager | Share |\n|---|---|---|---|\n";
    for row in rows {
        let (ours, eager) = (peak(&row.ours) / 1e9, peak(&row.eager) / 1e9);
        text += &format!("| {} | {ours:.2} GB | {eager:.2} GB | {:.0} % |\n", row.name, 100.0 * ours / eager);
    }
    text
}

/// Peak memory at each length, in rising order.
pub fn growth(peaks: &[(usize, f64)]) -> String {
    let mut text =
        String::from("\n| `stories15m`, 1 × length | Peak memory | For each added token |\n|---|---|---|\n");
    for (index, &(length, bytes)) in peaks.iter().enumerate() {
        let slope = peaks[..index].last().map(|&(shorter, less)| (bytes - less) / (length - shorter) as f64);
        let slope = slope.map_or(String::new(), |slope| format!("{:.0} kB", slope / 1e3));
        text += &format!("| {length} | {:.0} MB | {slope} |\n", bytes / 1e6);
    }
    text
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_workload_is_held_against_its_faster_mode() {
        let turns = |rates: &[f64], peak_bytes| {
            rates.iter().map(|&tokens_per_s| Figures { tokens_per_s, peak_bytes }).collect()
        };
        let row = |ours: &[f64], eager: &[f64], compiled: &[f64]| Row {
            name: "w".into(),
            ours: turns(ours, 1e9),
            eager: turns(eager, 4e9),
            compiled: turns(compiled, 9e9),
            flops_per_token: 1e8,
            roof_flops_per_s: 1e11,
        };
        let text =
            comparison(&[row(&[900.0, 100.0, 800.0], &[50.0], &[90.0, 110.0]), row(&[60.0], &[30.0], &[])]);
        for expected in [
            "| w | 800 (100 to 900) | 50 | 100 (90 to 110) | 8.00× | 1000 |",
            "| w | 60 | 30 | not run | 2.00× | 1000 |",
            "geometric mean is 4.00×",
            "| w | 1.00 GB | 4.00 GB | 25 % |",
        ] {
            assert!(text.contains(expected), "{text}");
        }
        assert!(growth(&[(1, 2e6), (3, 3e6)]).ends_with("| 1 | 2 MB |  |\n| 3 | 3 MB | 500 kB |\n"));
    }
}
