//! A step's loss is the mean over its targets, however they are batched, padded or packed.

use anetrain_train::{Backend, Evaluation, Event, Source, Trainer};
use serde_json::json;

use crate::common::{Lab, Ran, assert_close, sim, train, train_until};

/// A text row of `n` bytes has `n` targets: all but its first byte, and the end token.
fn texts(lengths: &[usize]) -> impl Iterator<Item = serde_json::Value> {
    lengths.iter().map(|&n| json!({"text": "the quick brown fox jumps over the lazy dog".chars().cycle().skip(n).take(n).collect::<String>()}))
}

#[test]
fn accumulation_weighs_each_target_alike() {
    let lab = Lab::new();
    let data = lab.rows(texts(&[2, 20, 20, 2]));
    let run = |out: &str, batch_size, grad_accum, lr| {
        let mut settings = lab.in_order(out, &data);
        (settings.shape.batch_size, settings.shape.grad_accum, settings.lr) =
            (Some(batch_size), Some(grad_accum), Some(lr));
        train(settings, &Backend::cpu()).ok().updates
    };
    let (together, accumulated, singly) = (run("2", 2, 1, 1e-2), run("1x2", 1, 2, 1e-2), run("1", 1, 1, 0.0));
    assert_close(&together, &accumulated, 1e-5);
    assert_eq!([singly[0].targets, singly[1].targets, together[0].targets], [2, 20, 22]);
    assert!((together[0].loss - (2.0 * singly[0].loss + 20.0 * singly[1].loss) / 22.0).abs() < 1e-5);
}

#[test]
fn the_last_rows_of_each_pass_get_an_update_of_their_own() {
    let lab = Lab::new();
    let mut settings = lab.in_order("run", &lab.rows(texts(&[2, 4, 8, 16, 32])));
    (settings.shape.batch_size, settings.shape.grad_accum, settings.epochs) = (Some(1), Some(4), Some(2.0));
    let updates = train(settings, &Backend::cpu()).ok().updates;
    assert_eq!(
        updates.iter().map(|u| (u.targets, u.epoch)).collect::<Vec<_>>(),
        [(30, 0.8), (32, 1.0), (30, 1.8), (32, 2.0)]
    );
    assert!(updates.iter().all(|u| u.tokens == u.targets && u.tokens_per_s == u.tokens as f64 / u.seconds));
}

#[test]
fn padding_and_neighbours_change_no_loss() {
    let lab = Lab::new();
    let data = lab.rows([
        json!({"prompt": "Which?", "completion": "no"}),
        json!({"prompt": "Why is that so?", "completion": "so"}),
    ]);
    let score = |backend: &Backend, seq_len, batch_size| {
        let mut request = Evaluation::new(Source::new(lab.path("model").to_str().unwrap()), &data);
        (request.seq_len, request.batch_size) = (Some(seq_len), Some(batch_size));
        request.run(backend, |_| {}).unwrap()
    };
    let (alone, packed, padded) =
        (score(&Backend::cpu(), 32, 1), score(&Backend::cpu(), 200, 8), score(&sim(), 200, 8));
    assert_eq!([alone.tokens, packed.tokens, padded.tokens], [6; 3], "two bytes and an end token each");
    assert!((alone.loss - packed.loss).abs() < 1e-5 && (alone.loss - padded.loss).abs() < 1e-2);
    let first = train(lab.in_order("run", &data), &Backend::cpu()).ok().updates.remove(0);
    assert!(first.targets == 6 && (first.loss - alone.loss).abs() < 1e-5);
}

#[test]
fn a_row_whose_answer_is_cut_off_is_reported_and_skipped() {
    let lab = Lab::new();
    let (long, good) =
        (json!({"prompt": "x".repeat(100), "completion": "y"}), json!({"prompt": "a", "completion": "b"}));
    let run = |out: &str, rows: &[&serde_json::Value]| {
        let mut settings = lab.in_order(out, &lab.rows(rows.iter().copied().cloned()));
        (settings.shape.seq_len, settings.shape.batch_size) = (Some(32), Some(1));
        train(settings, &Backend::cpu())
    };
    let ran = run("some", &[&good, &long, &good]).ok().says("rows.jsonl:2");
    assert!(ran.updates.len() == 2 && ran.updates.iter().all(|update| update.loss.is_finite()));
    assert!(run("all", &[&long, &long]).fails("rows.jsonl").updates.is_empty());
    assert!(!lab.path("all").exists());
}

#[test]
fn rows_of_many_lengths_need_few_programs() {
    let (lab, backend) = (Lab::new(), sim());
    let lengths: Vec<_> = (0..60).map(|n| 2 + n * 37 % 150).collect();
    let mut settings = lab.in_order("run", &lab.rows(texts(&lengths)));
    settings.shape.batch_size = Some(4);
    let (device, mut compiles) = (backend.device.clone().unwrap(), Vec::new());
    let ran = train_until(settings.clone(), &backend, |event| {
        if let Event::Update(_) = event {
            compiles.push(device.counters().compiles);
        }
        false
    });
    assert!(compiles[0] <= 30 && compiles.iter().all(|&count| count == compiles[0]), "{compiles:?}");
    settings.out = lab.path("cpu");
    assert_close(&ran.ok().updates, &train(settings, &Backend::cpu()).ok().updates, 2e-2);
}

#[test]
fn the_last_validation_is_what_eval_gives_for_the_run_folder() {
    let lab = Lab::new();
    let mut settings = lab.settings("run");
    settings.valid = Some(lab.write("valid.txt", &"100 and 2 is 102. ".repeat(5)));
    let outcome = train(settings, &Backend::cpu()).result.unwrap();
    for (folder, expected) in [("run", outcome.valid_loss), ("run/best", outcome.best_valid_loss)] {
        let mut request =
            Evaluation::new(Source::new(lab.path(folder).to_str().unwrap()), lab.path("valid.txt"));
        request.seq_len = (folder != "run").then_some(16);
        let score = request.run(&Backend::cpu(), |_| {}).unwrap();
        assert!(
            score.tokens == 80 && (score.loss - expected.unwrap()).abs() < 1e-5,
            "{score:?} {expected:?}"
        );
    }
}

#[test]
fn a_row_ends_in_a_trained_end_token_so_samples_learn_to_stop() {
    let lab = Lab::new();
    let mut settings = lab.in_order("run", &lab.rows([json!({"text": "abc"})]));
    (settings.epochs, settings.lr, settings.samples) = (Some(40.0), Some(2e-2), vec!["a".into()]);
    let mut samples = Vec::new();
    Ran::of(Trainer::new(settings), |event| {
        if let Event::Sample(sample) = event {
            samples.push((sample.step, sample.text.clone()));
        }
    })
    .ok();
    assert!(samples[0].0 == 0 && samples[0].1 != "bc", "{samples:?}");
    assert_eq!(samples.last().unwrap(), &(40, "bc".into()));
}
