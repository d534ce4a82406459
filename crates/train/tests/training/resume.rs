//! A run that is stopped and resumed ends as an unbroken one does.

use std::fs;
use std::time::Duration;

use anetrain_train::{Backend, Event, Lora, Schedule, Settings};
use serde_json::json;

use crate::common::{Lab, assert_close, fixture, sim, step, train, train_until};

fn same_bits_after_stops(backend: impl Fn() -> Backend, lora: bool) {
    let lab = Lab::new();
    let data = lab.rows((0..15).map(|n| json!({"text": format!("row {n}{}", " and on".repeat(n % 5))})));
    let settings = |out: &str| {
        let mut settings = lab.settings(out);
        (settings.data, settings.shape.seq_len, settings.shape.lora) =
            (data.clone(), None, lora.then(Lora::default));
        (settings.shape.grad_accum, settings.valid_fraction, settings.eval_every) =
            (Some(2), Some(0.1), Some(3));
        settings
    };
    train(settings("whole"), &backend()).ok();
    let first = train_until(settings("broken"), &backend(), step(5)).result.unwrap();
    assert_eq!((first.interrupted, first.steps), (true, 5));
    // This stop comes in the validation after step 6. Samples, too, must change nothing.
    let mut sampling = lab.resume("broken");
    (sampling.samples, sampling.sample_tokens) = (vec!["row".into()], Some(2));
    train_until(sampling, &backend(), step(6)).ok();
    assert!(!train(lab.resume("broken"), &backend()).result.unwrap().interrupted);
    lab.assert_same("broken", "whole");
    assert_eq!(
        lab.logged("broken", "valid_loss").iter().map(|line| line.0).collect::<Vec<_>>(),
        [0, 3, 6, 9, 10]
    );
    assert_eq!(fs::read_to_string(lab.path("broken/samples.jsonl")).unwrap().lines().count(), 3);
}

#[test]
fn on_the_cpu() {
    same_bits_after_stops(Backend::cpu, false);
    same_bits_after_stops(Backend::cpu, true);
}

#[test]
fn on_the_simulator() {
    same_bits_after_stops(sim, false);
    same_bits_after_stops(sim, true);
}

#[test]
fn a_damaged_checkpoint_gives_way_to_the_one_before() {
    let lab = Lab::new();
    for out in ["whole", "damaged"] {
        let mut settings = lab.settings(out);
        (settings.save_every, settings.eval_every) = (Some(2), Some(4));
        train(settings, &sim()).ok();
    }
    assert_eq!(lab.checkpoints("damaged"), [6, 8, 10]);
    let harm = |step: u64, harm: &dyn Fn(&mut Vec<u8>)| {
        let path = lab.path(&format!("damaged/state/step-{step:08}.ckpt"));
        let mut bytes = fs::read(&path).unwrap();
        harm(&mut bytes);
        fs::write(path, bytes).unwrap();
    };
    harm(10, &|bytes| bytes.truncate(bytes.len() - 1));
    harm(8, &|bytes| *bytes.iter_mut().nth_back(99).unwrap() ^= 4);
    let ran =
        train(lab.resume("damaged"), &sim()).ok().says("10.ckpt is damaged").says("fail their checksum");
    assert_eq!(ran.updates[0].step, 7);
    lab.assert_same("damaged", "whole");

    [6, 8, 10].into_iter().for_each(|step| harm(step, &Vec::clear));
    train(lab.resume("damaged"), &sim()).fails("every checkpoint is damaged");
    lab.assert_same("damaged", "whole");
}

#[test]
fn changed_data_settings_or_base_are_refused_and_nothing_is_lost() {
    let (lab, cpu) = (Lab::new(), Backend::cpu());
    let mut settings = lab.settings("run");
    settings.shape.lora = Some(Lora::default());
    train_until(settings, &cpu, step(4)).ok();

    let mut faster = lab.resume("run");
    faster.lr = Some(0.5);
    train(faster, &cpu).fails("--lr has changed from 0.003 to 0.5");

    let text = fs::read_to_string(lab.path("text.txt")).unwrap();
    lab.write("text.txt", &text.replacen("and", "end", 1));
    train(lab.resume("run"), &cpu).fails("the training data has changed");
    lab.write("text.txt", &text);

    let config = fs::read_to_string(lab.path("model/config.json")).unwrap();
    lab.write("model/config.json", &config.replacen('{', r#"{"rope_theta": 500.0,"#, 1));
    train(lab.resume("run"), &cpu).fails("RoPE or norm setting has changed");

    lab.write_model(|_, values| values[0] += 0.5);
    train(lab.resume("run"), &cpu).fails("the base model has changed");
    lab.write_model(|_, _| {});
    assert_eq!(train(lab.resume("run"), &cpu).ok().updates.len(), 6);
}

#[test]
fn a_complete_run_stays_so_until_it_is_given_more_steps() {
    let (lab, cpu) = (Lab::new(), Backend::cpu());
    for (out, steps) in [("whole", 10), ("extended", 5)] {
        let mut settings = lab.settings(out);
        (settings.steps, settings.schedule, settings.eval_every) =
            (Some(steps), Some(Schedule::Constant), Some(5));
        train(settings, &cpu).ok();
    }
    assert!(train(lab.resume("extended"), &cpu).ok().says("the run is complete").updates.is_empty());
    let mut longer = lab.resume("extended");
    longer.steps = Some(10);
    train(longer, &cpu).ok();
    lab.assert_same("extended", "whole");
}

#[test]
fn a_run_stopped_before_its_first_step_starts_again() {
    let (lab, cpu) = (Lab::new(), Backend::cpu());
    train(lab.settings("whole"), &cpu).ok();
    train_until(lab.settings("early"), &cpu, |event| matches!(event, Event::Progress(_)))
        .fails("interrupted");
    train(lab.resume("early"), &cpu).ok().says("starts again");
    lab.assert_same("early", "whole");
}

#[test]
fn the_timer_saves_and_a_time_budget_ends_the_run() {
    let lab = Lab::new();
    let mut settings = lab.settings("timer");
    (settings.save_interval, settings.keep) = (Some(Duration::ZERO), Some(4));
    train(settings, &Backend::cpu()).ok();
    assert_eq!(lab.checkpoints("timer"), [7, 8, 9, 10]);

    let mut settings = lab.settings("budget");
    (settings.steps, settings.time) = (None, Some(Duration::from_nanos(1)));
    assert_eq!(train(settings, &Backend::cpu()).ok().updates.len(), 1);
    assert_eq!(lab.logged("budget", "valid_loss").last().unwrap().0, 1);
}

/// The fixture is a shuffled run on the simulator, stopped after step 3 of 6. It is never written again.
#[test]
fn a_run_in_format_1_resumes() {
    let (lab, saved) = (Lab::new(), fixture("run-format-1"));
    fs::create_dir_all(lab.path("old/state")).unwrap();
    for name in ["metrics.jsonl", "state/run.json", "state/step-00000003.ckpt"] {
        fs::copy(saved.join(name), lab.path("old").join(name)).unwrap();
    }
    let mut settings: Settings = lab.resume("old");
    (settings.source.model, settings.data) =
        (saved.join("model").to_str().unwrap().into(), saved.join("tokens.bin"));
    let mut fresh = settings.clone();
    (fresh.resume, fresh.out) = (false, lab.path("fresh"));
    let (resumed, fresh) = (train(settings, &sim()).ok(), train(fresh, &sim()).ok());
    assert_eq!(resumed.said, "");
    // Another machine, or a later version, rounds otherwise in fp16.
    assert_close(&resumed.updates, &fresh.updates[3..], 5e-3);
    assert_eq!(lab.logged("old", "loss").len(), 6);
}
