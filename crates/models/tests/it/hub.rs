//! Downloads from a mock of the hub.

use std::fs;
use std::path::Path;
use std::sync::mpsc::channel;
use std::time::Duration;

use anetrain_models::{Download, Dtype, Hub, Model, Result, Tuning};
use tempfile::TempDir;

use crate::common::*;
use crate::mock::{COMMIT, Fault, Mock};

const ID: &str = "owner/model";

fn setup(model: &str) -> (Mock, Hub, TempDir) {
    let (mock, home) = (Mock::serve(fixture(model)), tempfile::tempdir().unwrap());
    let mut hub = from(&[("HF_HOME", home.path().to_str().unwrap()), ("HF_ENDPOINT", &mock.endpoint)]);
    hub.retry_delay = Duration::ZERO;
    (mock, hub, home)
}

fn from(variables: &[(&str, &str)]) -> Hub {
    Hub::from_vars(|name| variables.iter().find(|(n, _)| *n == name).map(|(_, value)| (*value).into()))
}

fn fetch(hub: &Hub) -> Result<Model> {
    let model = Model::open(ID, None, hub)?;
    model.fetch_weights().map(|()| model)
}

#[track_caller]
fn assert_is(model: Result<Model>, expected: &str) {
    assert_eq!(logits(&model.unwrap()), logits(&open(fixture(expected)).unwrap()));
}

#[test]
fn a_model_comes_once_with_progress_into_the_standard_cache() {
    let ((mock, hub, home), (sender, events)) = (setup(LLAMA3), channel());
    let hub = hub.on_download(move |event| {
        if let Download::Progress { file, done_bytes, total_bytes } = event {
            sender.send((file.to_owned(), done_bytes, total_bytes)).unwrap();
        }
    });
    Model::open(ID, None, &hub).unwrap();
    assert!(mock.downloads().is_empty(), "opening needs no weights");
    assert_is(fetch(&hub), LLAMA3);
    assert_is(fetch(&hub), LLAMA3);
    assert_eq!(mock.downloads().len(), 3);

    let (repository, events) =
        (home.path().join("hub/models--owner--model"), events.try_iter().collect::<Vec<_>>());
    assert_eq!(fs::read_to_string(repository.join("refs/main")).unwrap(), COMMIT);
    for entry in fs::read_dir(fixture(LLAMA3)).unwrap().map(Result::unwrap) {
        let (name, size) = (entry.file_name().into_string().unwrap(), entry.metadata().unwrap().len());
        assert!(
            fs::read_link(repository.join("snapshots").join(COMMIT).join(&name))
                .unwrap()
                .starts_with("../../blobs")
        );
        assert!(events.contains(&(name, size, size)));
    }
}

#[test]
fn failures_are_retried_from_where_they_stopped() {
    let (mock, hub, _home) = setup(GQA);
    mock.state().faults =
        [Fault::Status(503), Fault::Cut(1000), Fault::Status(429), Fault::Cut(500), Fault::IgnoreRange]
            .into();
    assert_is(fetch(&hub), GQA);
    assert_eq!(mock.downloads(), ["", "", "bytes=1000-", "bytes=1000-", "bytes=1500-"]);
}

#[test]
fn a_silent_connection_is_given_up() {
    let (mock, mut hub, _home) = setup(GQA);
    hub.timeout = Duration::from_millis(500);
    mock.state().faults = [Fault::Stall(1000)].into();
    assert_is(fetch(&hub), GQA);
    assert!(mock.downloads().len() > 1);
}

#[test]
fn a_later_run_resumes_a_download_that_failed() {
    let (mock, hub, _home) = setup(GQA);
    mock.state().faults = [Fault::Cut(1000)].into_iter().chain([Fault::Status(500); 4]).collect();
    assert_refused(fetch(&hub), "after 5 attempts at model.safetensors");
    assert_is(fetch(&hub), GQA);
    assert_eq!(mock.downloads().last().unwrap(), "bytes=1000-");
}

#[test]
fn weights_that_fail_the_checksum_are_never_used() {
    let (mock, hub, _home) = setup(GQA);
    mock.state().faults = [Fault::FlipByte; 6].into();
    assert_refused(fetch(&hub), "checksum");
    assert_is(fetch(&hub), GQA);
}

#[test]
fn the_token_opens_a_gated_model_and_goes_to_the_hub_alone() {
    let ((mock, mut hub, _home), storage) = (setup(GQA), Mock::serve(fixture(GQA)));
    mock.state().token = Some("open-sesame");
    mock.state().storage = Some(storage.endpoint.clone());
    assert_refused(fetch(&hub), "gated: accept its terms on its hub page, and set HF_TOKEN");
    hub.token = Some("stale".into());
    assert_refused(fetch(&hub), "check that HF_TOKEN is valid");
    hub.token = Some("open-sesame".into());
    assert_is(fetch(&hub), GQA);
    assert_eq!(storage.downloads().len(), 1);
    assert!(storage.state().requests.iter().all(|request| !request.headers.contains_key("authorization")));
    assert!(!format!("{:?}", fetch(&hub)).contains("sesame"));
}

#[test]
fn a_missing_model_or_revision_says_so_without_retries() {
    let (mock, hub, _home) = setup(GQA);
    assert_refused(Model::open("owner/modle", None, &hub), "owner/modle: not found");
    assert_refused(Model::open("owner/model@v2", None, &hub), "no such revision");
    assert_eq!(mock.state().requests.len(), 2);
}

#[test]
fn offline_only_the_cache_is_used() {
    let (mock, hub, _home) = setup(GQA);
    let mut offline = hub.clone();
    offline.offline = true;
    assert_refused(fetch(&offline), "HF_HUB_OFFLINE is set");
    assert!(mock.state().requests.is_empty());
    Model::open(ID, None, &hub).unwrap();
    assert_refused(fetch(&offline), "model.safetensors is not in the cache");
    fetch(&hub).unwrap();
    mock.state().requests.clear();
    assert_is(fetch(&offline), GQA);
    assert!(mock.state().requests.is_empty());
}

#[test]
fn with_the_hub_down_the_cached_copy_is_used_and_announced() {
    let ((mock, hub, _home), (sender, warnings)) = (setup(GQA), channel());
    fetch(&hub).unwrap();
    mock.state().down = true;
    assert_is(fetch(&hub.on_download(move |event| sender.send(format!("{event:?}")).unwrap())), GQA);
    assert!(warnings.try_recv().unwrap().contains("using the copy in the cache"));
}

#[test]
fn two_downloads_at_once_share_the_work() {
    let (mock, hub, _home) = setup(LLAMA3);
    std::thread::scope(|scope| drop([(); 2].map(|()| scope.spawn(|| assert_is(fetch(&hub), LLAMA3)))));
    assert_eq!(mock.downloads().len(), 3);
}

#[test]
fn an_adapter_names_its_base_by_hub_id() {
    let (_mock, hub, home) = setup(GQA);
    let (mut model, out) = (fetch(&hub).unwrap(), home.path().join("adapter"));
    model.add_lora(2, 4.0, &[]).unwrap();
    model.save(&model.load(Tuning::Lora, 0).unwrap(), &out, Dtype::F32).unwrap();
    assert_eq!(read_json(out.join("adapter_config.json"))["base_model_name_or_path"], ID);
    assert_is(Model::open(out.to_str().unwrap(), None, &hub), GQA);
}

#[test]
fn the_environment_is_read_as_huggingface_hub_reads_it() {
    let home = tempfile::tempdir().unwrap();
    let user = ("HOME", home.path().to_str().unwrap());
    assert_eq!(from(&[user]).cache, home.path().join(".cache/huggingface/hub"));
    assert_eq!(from(&[user, ("XDG_CACHE_HOME", "~/x")]).cache, home.path().join("x/huggingface/hub"));
    assert_eq!(from(&[user, ("HF_HOME", "~/h"), ("HF_HUB_CACHE", "/c")]).cache, Path::new("/c"));
    assert_eq!(
        ["1", "TRUE", "0", ""].map(|value| from(&[user, ("HF_HUB_OFFLINE", value)]).offline),
        [true, true, false, false]
    );
    fs::write(home.path().join("token"), "saved\n").unwrap();
    assert_eq!(from(&[("HF_HOME", user.1)]).token.unwrap(), "saved");
    assert_eq!(from(&[("HF_HOME", user.1), ("HF_TOKEN", "given")]).token.unwrap(), "given");
}
