//! The driver on stand-in classes, and on a Mac on the hardware.

#[cfg(target_vendor = "apple")]
mod hardware;
#[cfg(not(target_vendor = "apple"))]
mod standin;
#[path = "../../../ane/tests/it/suite.rs"]
mod suite;

use std::path::Path;

use anetrain_apple::{Launcher, Options, Route};

/// This test is also the driver's child process, in which it does not return.
#[test]
fn a_program_that_serves_first_contact_can_be_its_own_child() {
    #[cfg(not(target_vendor = "apple"))]
    anetrain_standin::Mac::join_parent();
    anetrain_apple::serve_first_contact();
    assert_eq!(Options::default().launcher.unwrap().program, std::env::current_exe().unwrap());
}

/// Options whose child process is the test above.
fn options(route: Option<Route>, cache: &Path) -> Options {
    let arguments = ["--exact", "a_program_that_serves_first_contact_can_be_its_own_child", "--nocapture"];
    let mut options = Options::default();
    options.route = route;
    options.cache = cache.into();
    options.launcher = Some(Launcher {
        program: std::env::current_exe().unwrap(),
        arguments: arguments.map(Into::into).into(),
        variables: Vec::new(),
    });
    options
}
