//! Trains a LoRA adapter, with a callback for progress.
//!
//! `cargo run --release --example finetune -- HuggingFaceTB/SmolLM2-135M-Instruct examples/chat.jsonl tuned`
//!
//! With no arguments it needs no network: it pretrains a toy model first, and tunes that.

use std::error::Error;
use std::path::Path;

use anetrain::device::{self, Choice};
use anetrain::engine::Options;
use anetrain::train::{Backend, Event, Lora, Outcome, Settings, Trainer};

fn finetune(model: &str, data: &Path, out: &Path) -> Result<Outcome, Box<dyn Error>> {
    let opened = device::open(Choice::Auto)?;
    opened.fallback.iter().for_each(|why| eprintln!("training on the CPU: {why}"));
    let mut settings = Settings::new(model, data, out);
    settings.shape.lora = Some(Lora::default());
    settings.steps = Some(20);

    Ok(Trainer::new(settings).on(Backend::new(opened.device, Options::default())).run(
        |event| match event {
            Event::Update(update) => println!("step {}: loss {:.3}", update.step, update.loss),
            Event::Notice(text) | Event::Warning(text) => eprintln!("{text}"),
            _ => {}
        },
    )?)
}

fn main() -> Result<(), Box<dyn Error>> {
    anetrain::apple::serve_first_contact();
    let outcome = match &Vec::from_iter(std::env::args().skip(1))[..] {
        [model, data, out] => finetune(model, data.as_ref(), out.as_ref())?,
        [] => {
            let folder = tempfile::tempdir()?;
            let [text, base, rows, out] =
                ["text.txt", "base", "rows.jsonl", "tuned"].map(|name| folder.path().join(name));
            std::fs::write(&text, "The tide comes in, and the tide goes out. ".repeat(60))?;
            std::fs::write(&rows, "{\"text\": \"The tide waits for nobody.\"}\n".repeat(8))?;
            let mut pretraining = Settings::new("tiny", text, &base);
            (pretraining.steps, pretraining.shape.seq_len) = (Some(10), Some(32));
            Trainer::new(pretraining).run(drop)?;
            finetune(&base.to_string_lossy(), &rows, &out)?
        }
        _ => return Err("usage: finetune [MODEL DATA OUT]".into()),
    };
    println!("trained for {} steps", outcome.steps);
    Ok(())
}
