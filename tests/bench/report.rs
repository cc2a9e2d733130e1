//! The table of results, in Markdown.

use crate::meter::Sample;

#[derive(Default)]
pub struct Report {
    rows: Vec<Row>,
}

struct Row {
    workload: String,
    broker: String,
    idle_mib: f64,
    samples: Vec<Sample>,
}

impl Report {
    pub fn add(&mut self, workload: String, broker: String, idle_mib: f64, sample: Sample) {
        match self.rows.iter_mut().find(|row| row.workload == workload && row.broker == broker) {
            Some(row) => row.samples.push(sample),
            None => self.rows.push(Row { workload, broker, idle_mib, samples: vec![sample] }),
        }
    }

    pub fn print(mut self) {
        self.rows.sort_by(|a, b| a.workload.cmp(&b.workload));
        println!("\nMedians, with half the range of the rounds after the ±.\n");
        println!(
            "| Workload | Broker | Records/s | CPU µs a record | Median ms | p99 ms | Slowest ms | Idle MiB | Peak MiB \
             | Stored bytes a record | Device bytes a record | Generator CPU % |"
        );
        println!("|---|---|--:|--:|--:|--:|--:|--:|--:|--:|--:|--:|");
        for row in &self.rows {
            let cells = [
                row.workload.clone(),
                row.broker.clone(),
                row.with_spread(|sample| sample.records_per_second),
                row.with_spread(|sample| sample.cpu_us_per_record),
                row.median(|sample| Some(sample.median_ms)),
                row.with_spread(|sample| sample.p99_ms),
                rounded(row.samples.iter().map(|sample| sample.slowest_ms).fold(0.0, f64::max)),
                rounded(row.idle_mib),
                row.median(|sample| Some(sample.peak_mib)),
                row.median(|sample| Some(sample.stored_bytes_per_record)),
                row.median(|sample| sample.device_bytes_per_record),
                row.median(|sample| Some(sample.generator_cpu_percent)),
            ];
            println!("| {} |", cells.join(" | "));
        }
    }
}

impl Row {
    /// The lowest, the median and the highest, if the rounds have this figure.
    fn range(&self, figure: impl Fn(&Sample) -> Option<f64>) -> Option<[f64; 3]> {
        let mut values: Vec<f64> = self.samples.iter().map(figure).collect::<Option<_>>()?;
        values.sort_by(f64::total_cmp);
        let last = values.len() - 1;
        Some([values[0], values[last / 2].midpoint(values[last.div_ceil(2)]), values[last]])
    }

    fn median(&self, figure: impl Fn(&Sample) -> Option<f64>) -> String {
        self.range(figure).map_or_else(String::new, |[_, median, _]| rounded(median))
    }

    fn with_spread(&self, figure: impl Fn(&Sample) -> f64) -> String {
        let cell = |[lowest, median, highest]: [f64; 3]| {
            format!("{} ±{:.0}%", rounded(median), (highest - lowest) / median * 50.0)
        };
        self.range(|sample| Some(figure(sample))).map_or_else(String::new, cell)
    }
}

/// At least three significant digits, and at most three decimals.
fn rounded(value: f64) -> String {
    let decimals = (2.0 - value.log10().floor()).clamp(0.0, 3.0) as usize;
    format!("{value:.decimals$}")
}
