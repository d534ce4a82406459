//! The Neural Engine behind one small interface, and a strict simulator of it.
//!
//! A [`Device`] loads MIL text as a [`Program`] and allocates [`Surface`]s, which are bound to the program's
//! [`Port`]s for each evaluation. A Mac and the simulator get the same text and the same bytes.

mod cache;
mod device;
pub mod driver;
mod error;
#[cfg(test)]
mod noise;
mod port;
mod program;
mod sim;
mod surface;

pub use anetrain_mil::Chip;
pub use cache::{Cache, Usage as CacheUsage};
pub use device::{Counters, Device, DeviceInfo};
pub use error::{Error, Result};
pub use port::{Element, Port, ROW_ALIGN_BYTES};
pub use program::{Pending, Program};
pub use sim::{Fault, Profile, Rounding, SimProgram, Simulator};
pub use surface::{ReadGuard, Surface, WriteGuard};
