//! The simulator: a driver that runs MIL text on raw bytes as a Neural Engine is reported to.

mod fault;
mod memory;
mod profile;

use std::sync::Arc;

pub use fault::Fault;
pub use profile::{Profile, Rounding};

use crate::driver::{Driver, Executable, Memory};
use crate::{DeviceInfo, Error, Port, Result};

/// The simulated device. Most callers want [`crate::Device::simulator`]; this is for those with their own bytes.
#[derive(Clone)]
pub struct Simulator(Arc<(Profile, Vec<Fault>)>);

impl Simulator {
    /// A device that behaves as `profile` says and rehearses `faults`. Clones share it.
    pub fn new(profile: Profile, faults: Vec<Fault>) -> Self {
        Self(Arc::new((profile, faults)))
    }

    /// Compiles a program, which counts as loaded until it is dropped.
    pub fn compile(&self, _text: &str, _weights: Option<&[u8]>) -> Result<SimProgram> {
        Err(Error::Compile("the simulator has no interpreter yet".into()))
    }
}

impl Driver for Simulator {
    fn info(&self) -> DeviceInfo {
        let chip = self.0.0.chip;
        DeviceInfo {
            simulated: true,
            chip,
            chip_name: format!("simulated {chip:?}"),
            os_build: "no macOS".into(),
            route: "simulator".into(),
            identity: format!("simulator {:?}", self.0),
        }
    }

    fn load(&self, text: &str, weights: Option<&[u8]>) -> Result<Box<dyn Executable>> {
        self.compile(text, weights)?;
        unreachable!()
    }

    fn allocate(&self, bytes: usize) -> Result<Arc<dyn Memory>> {
        let memory = memory::HeapMemory::new(bytes)?;
        Ok(Arc::new(memory))
    }
}

/// A program loaded in the simulator.
pub struct SimProgram(Vec<Port>);

impl SimProgram {
    /// The input ports, in binding order.
    pub fn inputs(&self) -> &[Port] {
        &self.0
    }

    /// The output ports, in binding order.
    pub fn outputs(&self) -> &[Port] {
        &self.0
    }

    /// Evaluates the program on one slice of bytes for each port. A failure leaves the outputs as they were.
    pub fn evaluate(&self, _inputs: &[&[u8]], _outputs: &mut [&mut [u8]]) -> Result<()> {
        Err(Error::Evaluate("the simulator has no interpreter yet".into()))
    }
}
