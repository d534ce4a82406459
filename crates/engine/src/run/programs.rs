//! The programs that are loaded on the device.

use std::collections::HashMap;

use anetrain_ane::{Device, Error, Pending, Port, Program, Result, Surface};

use crate::Notice;
use crate::kernel::Kernel;

/// A process can load fewer than a hundred (R44).
const MAX_LOADED: usize = 90;

/// The surfaces of one dispatch, in the order of the kernel's ports.
#[derive(Default)]
pub(super) struct Bound {
    pub inputs: Vec<Surface>,
    pub outputs: Vec<Surface>,
}

pub(crate) struct Programs {
    device: Device,
    /// By digest, with the time of their last use.
    loaded: HashMap<String, (Program, u64)>,
    clock: u64,
}

impl Programs {
    pub fn new(device: Device) -> Self {
        Self { device, loaded: HashMap::new(), clock: 0 }
    }

    pub(super) fn load(&mut self, kernel: &Kernel) -> Result<&Program> {
        self.clock += 1;
        if !self.loaded.contains_key(&kernel.digest) {
            if self.loaded.len() >= MAX_LOADED {
                let oldest = self.loaded.values().map(|&(_, used)| used).min();
                self.loaded.retain(|_, (_, used)| Some(*used) != oldest);
            }
            let program = match self.device.load(&kernel.text, None) {
                // The device's limit may be lower than ours.
                Err(Error::Load(_)) if !self.loaded.is_empty() => {
                    self.loaded.clear();
                    self.device.load(&kernel.text, None)
                }
                outcome => outcome,
            }?;
            check_ports('i', program.inputs(), kernel.inputs.iter().map(|port| port.shape))?;
            check_ports('o', program.outputs(), kernel.outputs.iter().map(|port| port.shape))?;
            self.loaded.insert(kernel.digest.clone(), (program, 0));
        }
        let (program, used) = self.loaded.get_mut(&kernel.digest).expect("it was just loaded");
        *used = self.clock;
        Ok(program)
    }

    pub fn unload(&mut self, kernel: &Kernel) {
        self.loaded.remove(&kernel.digest);
    }

    /// Starts a dispatch. Its outcome, whatever it is, goes to [`Programs::finish`].
    pub(super) fn start(&mut self, kernel: &Kernel, bound: &Bound) -> Result<Pending> {
        let program = self.load(kernel)?;
        program.submit(
            &in_binding_order(program.inputs(), &bound.inputs),
            &in_binding_order(program.outputs(), &bound.outputs),
        )
    }

    /// Waits for a dispatch. One that fails is done once more, by a freshly loaded program.
    pub(super) fn finish(
        &mut self,
        started: Result<Pending>,
        kernel: &Kernel,
        bound: &Bound,
        what: &str,
        notices: &mut Vec<Notice>,
    ) -> Result<()> {
        match started.and_then(Pending::wait) {
            Err(error @ Error::Evaluate(_)) => {
                notices.push(Notice::Retried { what: what.to_owned(), reason: error.to_string() });
                self.unload(kernel);
                self.start(kernel, bound)?.wait()
            }
            outcome => outcome,
        }
    }
}

/// The number in a port's name.
fn number(port: &Port) -> Option<usize> {
    port.name.get(1..)?.parse().ok()
}

/// The device chooses the order (R3), so surfaces are matched to ports by name.
fn in_binding_order<'a>(ports: &[Port], surfaces: &'a [Surface]) -> Vec<&'a Surface> {
    ports.iter().filter_map(|port| surfaces.get(number(port)?)).collect()
}

/// Holds what the device reports against what the packing code assumes (R5).
fn check_ports(
    prefix: char,
    ports: &[Port],
    shapes: impl ExactSizeIterator<Item = [usize; 4]>,
) -> Result<()> {
    if ports.len() != shapes.len() {
        return Err(Error::Load(format!(
            "the device reports {} ports named `{prefix}...`, not {}",
            ports.len(),
            shapes.len()
        )));
    }
    for (index, shape) in shapes.enumerate() {
        let name = format!("{prefix}{index:03}");
        match ports.iter().find(|port| port.name == name) {
            Some(port) if port.elements() == shape.iter().product::<usize>() && port.is_dense() => {}
            Some(Port { shape: found, strides, .. }) => {
                return Err(Error::Load(format!(
                    "the port `{name}` should be a dense {shape:?}, but is {found:?} with strides {strides:?}"
                )));
            }
            None => return Err(Error::Load(format!("the device reports no port `{name}`"))),
        }
    }
    Ok(())
}
