//! Surfaces, the GPU's view of them, and the power assertion.

use anetrain_ane::{Error, Profile};
use anetrain_apple::{Awake, Gpu};
use anetrain_standin::Config;

use super::*;

#[test]
fn order_and_strides_are_the_models_own() {
    let mut config = Config::default();
    config.profile.alphabetical_ports = false;
    config.profile.row_align_bytes = 256;
    let mac = Mac::boot(config);
    for (route, _) in ROUTES {
        let program = open(&mac, Some(route)).load(&product("y"), None).unwrap();
        let ports = Vec::from_iter(program.inputs().iter().map(|port| (port.name.as_str(), port.strides[2])));
        assert_eq!(ports, [("x", 256), ("w", 256)]);
        check(&program).unwrap();
    }
    mac.assert_clean();
}

#[test]
fn a_surface_is_zeroed_and_may_be_wider_than_a_row_can_be() {
    let mac = Mac::boot(Config { max_surface_width: 1 << 16, ..Config::default() });
    let device = open(&mac, None);
    for bytes in [1, 1 << 20] {
        assert_eq!(*device.surface(bytes).unwrap().read().unwrap(), *vec![0; bytes]);
    }
    assert!(matches!(device.surface(usize::MAX), Err(Error::Surface(_))));
    drop(device);
    mac.assert_clean();
}

#[test]
fn the_neural_engine_reads_what_the_gpu_wrote() {
    let mac = Mac::boot(Config::default());
    let (device, gpu) = (open(&mac, None), Gpu::open().unwrap());
    let program = device.load(&product("y"), None).unwrap();
    let inputs = program.input_surfaces(&[("x", &ramp()), ("w", &diagonal(2.0))]).unwrap();
    let outputs = program.output_surfaces().unwrap();
    for (seed, fill) in (1..).zip([Gpu::fill, Gpu::fill_by_copy]) {
        fill(&gpu, &inputs[1], SIDE * SIDE, seed).unwrap();
        program.submit(&[&inputs[0], &inputs[1]], &[&outputs[0]]).unwrap().wait().unwrap();
        let expected = Vec::from_iter((0..SIDE * SIDE).map(|index| 2.0 * Gpu::value(index, seed)));
        assert_eq!(program.outputs()[0].unpack(&outputs[0].read().unwrap()), expected);
        assert!(matches!(fill(&gpu, &inputs[1], SIDE * SIDE + 1, seed), Err(Error::Usage(_))));
    }

    let view = gpu.view(&inputs[1]).unwrap();
    assert!(program.submit(&[&inputs[0], &inputs[1]], &[&outputs[0]]).is_err());
    let foreign = Device::simulator(Profile::default(), Vec::new()).surface(64).unwrap();
    assert!(matches!(gpu.fill(&foreign, 1, 0), Err(Error::Usage(_))));
    drop((view, gpu, inputs, outputs, program, device));
    mac.assert_clean();
}

#[test]
fn the_system_is_kept_awake_until_the_guard_drops() {
    let mac = Mac::boot(Config::default());
    let awake = Awake::new("training").unwrap();
    assert_eq!(mac.census().objects["power assertion"], 1);
    drop(awake);
    mac.assert_clean();
}
