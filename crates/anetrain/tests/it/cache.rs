//! `anetrain cache`.

use std::fs;

use anetrain_ane::Cache;

use crate::common::{Finished, command};

#[test]
fn the_cache_is_shown_and_cleared() {
    let dir = tempfile::tempdir().unwrap();
    let folder = dir.path().join("my cache");
    let cache = |args: &[&str]| {
        Finished::from(command(&dir, &["cache"]).args(args).env("ANETRAIN_CACHE", &folder).output().unwrap())
    };
    assert_eq!(cache(&["clear", "--json"]).json()["verdicts"], 0);
    assert!(!folder.exists());

    for key in ["a", "b"] {
        Cache::at(&folder).put(key, b"passed").unwrap();
    }
    fs::write(folder.join("notes.txt"), "mine").unwrap();
    assert!(cache(&[]).ok().stdout.contains("my cache\nverdicts  2 "));
    assert_eq!(cache(&["clear", "--json"]).json()["verdicts"], 2);
    assert_eq!(cache(&["show", "--json"]).json()["verdicts"]["entries"], 0);
    assert!(folder.join("notes.txt").exists());
    cache(&["empty"]).fails(2, "clear");
}
