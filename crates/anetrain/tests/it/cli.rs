//! What all commands share.

use crate::common::{Finished, anetrain, command, words};

#[test]
fn bad_usage_exits_with_2() {
    anetrain(".", &[]).fails(2, "Usage:");
    anetrain(".", &["completion", "zsh"]).fails(2, "completions");
}

#[test]
fn completions_name_the_commands() {
    for shell in ["bash", "zsh", "fish"] {
        assert!(anetrain(".", &["completions", shell]).ok().stdout.contains("completions"));
    }
}

#[test]
fn a_closed_pipe_is_no_error() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let output = command(".", &["completions", "zsh"]).stdout(writer).output().unwrap();
    assert_eq!(Finished::from(output).ok().stderr, "");
}

#[test]
fn a_run_outlives_the_readers_of_its_output() {
    let dir = text_folder();
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let mut train =
        command(&dir, &words("train --model tiny --data text.txt --out run --steps 2 --batch-size 1"));
    assert!(train.stderr(writer.try_clone().unwrap()).stdout(writer).status().unwrap().success());
    assert!(dir.path().join("run/model.safetensors").exists());
}

#[test]
fn a_file_of_settings_gives_the_run_that_its_flags_do() {
    let dir = text_folder();
    let settings = "model = 'tiny'\ndata = 'text.txt'\nsteps = 9\nbatch_size = 2\nseq-len = 24\nlr = 1e-2\n\
                    no-shuffle = true\nlora-targets = ['q_proj', 'v_proj']\ndevice = 'cpu'\n";
    std::fs::write(dir.path().join("job.toml"), settings).unwrap();
    let flags = "--model tiny --data text.txt --batch-size 2 --seq-len 24 --lr 1e-2 --no-shuffle \
                 --lora-targets q_proj,v_proj --device cpu";
    let [filed, flagged] = ["--config job.toml", flags].map(|job| {
        anetrain(&dir, &words(&format!("train {job} --steps 2 --out run --overwrite"))).ok();
        std::fs::read(dir.path().join("run/adapter_model.safetensors")).unwrap()
    });
    assert!(filed == flagged);
}

fn text_folder() -> tempfile::TempDir {
    let dir = tempfile::tempdir().unwrap();
    std::fs::write(dir.path().join("text.txt"), "one fish, two fish. ".repeat(100)).unwrap();
    dir
}

#[test]
#[cfg(target_os = "linux")]
fn a_full_disk_is_an_error() {
    let full = std::fs::File::create("/dev/full").unwrap();
    let output = command(".", &["completions", "zsh"]).stdout(full).output().unwrap();
    Finished::from(output).fails(1, "cannot write to standard output");
}
